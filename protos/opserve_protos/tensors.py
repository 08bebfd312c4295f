"""The tensor codec: NumPy arrays in memory, to and from `Tensor` messages on the wire.

A message is written as a list of buffers, so that a tensor is not copied until they are joined. Protobuf would copy
it to set it, to nest it and to write it. Serialized fields can simply follow one another:
https://protobuf.dev/programming-guides/encoding/#last-one-wins
"""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from google.protobuf.message import Message

from opserve_protos import dtypes, limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.wording import shown

WireBuffers: TypeAlias = list[bytes | memoryview]

_LENGTH = struct.Struct("<I")
_LENGTH_DELIMITED = 2


def nested(number: int, buffers: WireBuffers) -> WireBuffers:
    """`buffers` as the value of the bytes or message field with that number."""
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(size_of(buffers)), *buffers]


def extended(message: Message, number: int, buffers: WireBuffers) -> WireBuffers:
    """`message`, with `buffers` as one more field."""
    return [message.SerializeToString(), *nested(number, buffers)]


def size_of(buffers: WireBuffers) -> int:
    return sum(map(len, buffers))


def _varint(value: int) -> bytes:
    digits = []
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])


def encode_tensors(arrays: Mapping[str, Array], number: int) -> WireBuffers:
    """As the repeated field with that number."""
    buffers = []
    for name, array in arrays.items():
        buffers += nested(
            number, extended(tensor_header(name, array), pb.Tensor.DATA_FIELD_NUMBER, [array_data(array)])
        )
    return buffers


def tensor_header(name: str, array: Array) -> pb.Tensor:
    """The message without its data."""
    return pb.Tensor(name=name, dtype=dtypes.TO_WIRE[dtypes.FROM_NUMPY[array.dtype]], shape=array.shape)


def array_data(array: Array) -> bytes | memoryview:
    """Numbers that are already in row-major order are not copied."""
    return _encode_strings(array) if array.dtype.hasobject else array.ravel().view(np.uint8).data


def read_headers(tensors: Iterable[pb.Tensor]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each tensor's type and shape. Raises InvalidArgument for what would take long to decode, or could not be."""
    headers, strings = {}, 0
    for tensor in tensors:
        name, dtype = tensor.name, dtypes.FROM_WIRE.get(tensor.dtype, "")
        if fault := "is given twice" if name in headers else _fault_in(dtype, tensor.shape):
            raise InvalidArgument(f"tensor {shown(name)} {fault}")
        headers[name] = dtype, tuple(tensor.shape)
        strings += math.prod(tensor.shape) if dtype == "string" else 0
    if strings > limits.MAX_STRINGS:
        raise InvalidArgument(f"the request holds {strings} strings; the limit is {limits.MAX_STRINGS}")
    return headers


def _fault_in(dtype: str, shape: Sequence[int]) -> str:
    if not dtype:
        return "has no known dtype"
    if len(shape) > limits.MAX_NESTING:
        return f"has {len(shape)} axes; the limit is {limits.MAX_NESTING}"
    if min(shape := shape[:], default=0) < 0:
        return f"has shape {shape}; a size cannot be negative"
    # An empty tensor can still have axes whose product overflows.
    if math.prod(shape) > limits.MAX_ELEMENTS or math.prod(filter(None, shape)) > limits.MAX_MESSAGE_BYTES:
        return f"has shape {shape}; the limit is {limits.MAX_ELEMENTS} elements"
    return ""


def take_data(tensors: Iterable[pb.Tensor]) -> WireBuffers:
    """Moves each tensor's bytes out of its message, so that they can be passed on without being copied again."""
    data: WireBuffers = []
    for tensor in tensors:
        data.append(tensor.data)
        tensor.ClearField("data")
    return data


def decode_tensors(tensors: Sequence[pb.Tensor], data: WireBuffers) -> dict[str, Array]:
    """Numeric arrays are views of `data`. Raises InvalidArgument."""
    arrays = {}
    for tensor, own in zip(tensors, data, strict=True):
        try:
            arrays[tensor.name] = array_from_bytes(dtypes.FROM_WIRE[tensor.dtype], tensor.shape[:], own)
        except ValueError as fault:
            raise InvalidArgument(f"tensor {shown(tensor.name)} {fault}") from None
    return arrays


def byte_size(array: Array) -> int:
    """About how many bytes `array` takes in a message."""
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)


def array_from_bytes(dtype: str, shape: list[int], data: bytes | memoryview) -> Array:
    """For a shape that has been checked. Raises ValueError, whose text follows the tensor's name."""
    count = math.prod(shape)
    if dtype == "string":
        return np.array(decode_strings(bytes(data), count), object).reshape(shape)
    size = count * dtypes.TO_NUMPY[dtype].itemsize
    if len(data) != size:
        raise ValueError(f"has {len(data)} bytes; {dtype} of shape {shape} takes {size}")
    if dtype == "bool" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise ValueError("is bool, but holds a byte that is not 0 or 1")
    return np.frombuffer(data, dtypes.TO_NUMPY[dtype]).reshape(shape)


def text_or_bytes(data: bytes) -> str | bytes:
    """One element of a string tensor. It stays bytes only if it is not UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _encode_strings(array: Array) -> bytes:
    encoded = (item if type(item) is bytes else str.encode(item) for item in array.flat)
    return b"".join(_LENGTH.pack(len(data)) + data for data in encoded)


def decode_strings(data: bytes, count: int | None = None) -> list[str | bytes]:
    """With no `count`, as many as there are. Raises ValueError, whose text follows the tensor's name."""
    texts, end = list[str | bytes](), 0
    while end < len(data) if count is None else len(texts) < count:
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise ValueError(f"ends inside string {len(texts)} of {count}; each is a uint32 length, then its bytes")
        texts.append(text_or_bytes(data[start:end]))
    if end != len(data):
        raise ValueError(f"has {len(data) - end} bytes left over after its {count} strings")
    return texts

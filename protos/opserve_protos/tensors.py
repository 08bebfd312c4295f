"""The tensor codec: NumPy arrays to and from `Tensor` messages."""

import math
import struct
from collections.abc import Iterable, Mapping

import numpy as np

from opserve_protos import dtypes, limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.wire_buffers import WireBuffers, extended, nested
from opserve_protos.wording import shown

_LENGTH = struct.Struct("<I")


def encode_tensors(arrays: Mapping[str, Array], number: int) -> WireBuffers:
    """As the repeated field with that number."""
    pieces = []
    for name, array in arrays.items():
        head = pb.Tensor(name=name, dtype=dtypes.TO_WIRE[dtypes.FROM_NUMPY[array.dtype]], shape=array.shape)
        pieces += nested(number, extended(head, pb.Tensor.DATA_FIELD_NUMBER, [array_data(array)]))
    return pieces


def array_data(array: Array) -> bytes | memoryview:
    """Numbers that are already in row-major order are not copied."""
    return _encode_strings(array) if array.dtype.hasobject else array.ravel().view(np.uint8).data


def decode_tensors(tensors: Iterable[pb.Tensor]) -> dict[str, Array]:
    """Numeric arrays are read-only views of the message's bytes. Raises InvalidArgument."""
    arrays = {}
    for tensor in tensors:
        try:
            if tensor.name in arrays:
                raise ValueError("is given twice")
            arrays[tensor.name] = _decode(tensor)
        except ValueError as fault:
            raise InvalidArgument(f"tensor {shown(tensor.name)} {fault}") from None
    return arrays


def byte_size(array: Array) -> int:
    """About how many bytes `array` takes in a message."""
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)


def _decode(tensor: pb.Tensor) -> Array:
    dtype = dtypes.FROM_WIRE.get(tensor.dtype)
    if dtype is None:
        raise ValueError("has no known dtype")
    if len(tensor.shape) > limits.MAX_NESTING:
        raise ValueError(f"has {len(tensor.shape)} axes; the limit is {limits.MAX_NESTING}")
    return array_from_bytes(dtype, tensor.shape[:], tensor.data)


def array_from_bytes(dtype: str, shape: list[int], data: bytes | memoryview) -> Array:
    """Raises ValueError, whose text follows the tensor's name."""
    if min(shape, default=0) < 0:
        raise ValueError(f"has shape {shape}; a size cannot be negative")
    # An empty tensor can still have axes whose product overflows.
    if math.prod(filter(None, shape)) > limits.MAX_MESSAGE_BYTES:
        raise ValueError(f"has shape {shape}; the limit is {limits.MAX_ELEMENTS} elements")
    count = math.prod(shape)
    if dtype == "string":
        return np.array(_decode_strings(bytes(data), count), object).reshape(shape)
    size = count * dtypes.TO_NUMPY[dtype].itemsize
    if len(data) != size:
        raise ValueError(f"has {len(data)} bytes; {dtype} of shape {shape} takes {size}")
    if dtype == "bool" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise ValueError("is bool, but holds a byte that is not 0 or 1")
    return np.frombuffer(data, dtypes.TO_NUMPY[dtype]).reshape(shape)


def _encode_strings(array: Array) -> bytes:
    return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, array.flat))


def _decode_strings(data: bytes, count: int) -> list[str]:
    texts, end = [], 0
    for index in range(count):
        start = end + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            raise ValueError(f"ends inside string {index} of {count}; each is a uint32 length, then UTF-8")
        try:
            texts.append(data[start:end].decode())
        except UnicodeDecodeError:
            raise ValueError(f"has bytes that are not UTF-8 in string {index}") from None
    if end != len(data):
        raise ValueError(f"has {len(data) - end} bytes left over after its {count} strings")
    return texts

"""Finds a call's parts in an HTTP body, and frames its outputs: JSON, then the bytes of any binary tensors."""

import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
from flask import Response

from opserve_common.json_text import json_tensor
from opserve_common.open_inference.calls import Call, Input, Parts, reply_parameters, switch
from opserve_common.open_inference.datatypes import NUMPY_TO_DATATYPE, TO_DATATYPE
from opserve_protos import dtypes, messages
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_protos.tensors import array_data
from opserve_protos.validation import check_tensor_counts, what_it_takes
from opserve_protos.values import to_array
from opserve_protos.wording import counted, shown, suggestion
from opserve_proxy.bodies import parse_object

_JSON_LENGTH = "Inference-Header-Content-Length"
_EXAMPLE = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}'
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
ENCODINGS = tuple(_WINDOW_BITS)
_SMALLEST_COMPRESSED_BYTES = 1024

_Parameters = dict[str, bool | int | float | str | None] | None


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[list[int], msgspec.Meta(max_length=1024)]
    parameters: _Parameters = None
    data: Any = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters = None


class _Body(msgspec.Struct):
    """Clients add keys of their own, such as model_name."""

    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters = None


@dataclass(frozen=True)
class Framing:
    """How the caller wants its reply."""

    id: str | None
    binary: dict[str, bool]
    binary_by_default: bool


def json_length(header: str | None, body: bytes) -> int | None:
    if header is None:
        return None
    if not (header.isascii() and header.isdigit() and len(header) < 20):
        raise InvalidArgument(f"{_JSON_LENGTH} is {shown(header)}; expected the size in bytes of the body's JSON")
    if int(header) > len(body):
        raise InvalidArgument(f"{_JSON_LENGTH} is {int(header)}, but the body has only {counted(len(body), 'byte')}")
    return int(header)


def read_parts(body: bytes, length: int | None) -> tuple[Parts, Framing]:
    """`length` is the size of the JSON, if the caller gave it."""
    document = _read_json(body[:length])
    check_tensor_counts(document.inputs, document.outputs or ())
    inputs, rest = [], memoryview(body)[len(body) if length is None else length :]
    for tensor in document.inputs:
        parameters = tensor.parameters or {}
        given = Input(tensor.name, tensor.datatype, tensor.shape, parameters, None)
        if (size := parameters.get("binary_data_size")) is not None:
            size = _checked_size(tensor, size, len(rest), length)
            given.data, rest = rest[:size], rest[size:]
        elif tensor.data is not None:
            given.data = functools.partial(_values, tensor)
        inputs.append(given)
    outputs = [(output.name, output.parameters or {}) for output in document.outputs or ()]
    if rest:
        raise InvalidArgument(f"the body has {counted(len(rest), 'byte')} after its last binary_data_size")
    by_default = switch(document.parameters or {}, "binary_data_output", False)
    binary = {name: switch(parameters, "binary_data", by_default) for name, parameters in outputs}
    return Parts(document.parameters or {}, inputs, outputs), Framing(document.id, binary, by_default)


def read_bare_call(body: bytes, model: ModelMetadata) -> tuple[Call, Framing]:
    """With a JSON length of 0, the body is one row of the model's only input."""
    required = [spec for spec in model.inputs.values() if not spec.optional] or list(model.inputs.values())
    shape = list(required[0].shape or ()) if len(required) == 1 else []
    if shape and required[0].batch_axis and shape[0] == -1:
        shape[0] = 1
    if not shape or shape.count(-1) > 1:
        raise InvalidArgument(
            f"{_JSON_LENGTH} of 0 needs a model with one input, and at most one open size in a row; "
            + what_it_takes(model)
        )
    spec, open_size = required[0], 1
    if spec.dtype == "string":
        body = len(body).to_bytes(4, "little") + body
    else:
        open_size = len(body) // max(abs(math.prod(shape)) * dtypes.TO_NUMPY[spec.dtype].itemsize, 1)
    shape = [open_size if size == -1 else size for size in shape]
    return Call({}, [Input(spec.name, TO_DATATYPE[spec.dtype], shape, {}, body)], ()), Framing(None, {}, True)


def write_reply(
    response: messages.Response, framing: Framing, encoding: str | None, placed: Sequence[dict[str, Any]] = ()
) -> Response:
    """`placed` describes the outputs that lie in shared memory."""
    tensors, buffers = list(placed), []
    for name, array in response.outputs.items():
        tensor: dict[str, Any] = {"name": name, "datatype": NUMPY_TO_DATATYPE[array.dtype], "shape": array.shape}
        if framing.binary.get(name, framing.binary_by_default):
            buffers.append(array_data(array))
            tensor["parameters"] = {"binary_data_size": len(buffers[-1])}
        else:
            tensor["data"] = json_tensor(name, array.ravel())
        tensors.append(tensor)
    document: dict[str, Any] = {"model_name": response.model, "model_version": response.version, "outputs": tensors}
    if parameters := reply_parameters(response):
        document["parameters"] = parameters
    head = orjson.dumps(document | ({"id": framing.id} if framing.id else {}), option=orjson.OPT_SERIALIZE_NUMPY)
    body, headers = b"".join([head, *buffers]), {"X-Model-Version": response.version}
    if buffers:
        headers[_JSON_LENGTH] = str(len(head))
    if encoding and len(body) >= _SMALLEST_COMPRESSED_BYTES:
        body, headers["Content-Encoding"] = zlib.compress(body, 1, _WINDOW_BITS[encoding]), encoding
    return Response(body, headers=headers, content_type="application/octet-stream" if buffers else "application/json")


def _read_json(text: bytes) -> _Body:
    document = parse_object(text, _EXAMPLE, ["inputs"])
    for tensor in document["inputs"] if isinstance(document.get("inputs"), list) else ():
        # In a large body, every list of numbers comes as an array.
        if isinstance(tensor, dict) and isinstance(tensor.get("shape"), np.ndarray):
            tensor["shape"] = tensor["shape"].tolist()
    for key in document.keys() - set(_Body.__struct_fields__):
        if hint := suggestion(key, set(_Body.__struct_fields__) - document.keys()):
            raise InvalidArgument(f"the body has the unknown key {shown(key)}{hint}")
    try:
        return msgspec.convert(document, _Body)
    except msgspec.ValidationError as fault:
        reason = str(fault).replace("`", "").replace("$.", "")
        raise InvalidArgument(f"the body is not an inference request: {reason}; expected one like {_EXAMPLE}") from None


def _checked_size(tensor: _Input, size: object, left: int, length: int | None) -> int:
    label = f"input {shown(tensor.name)} has binary_data_size {shown(size)}"
    if type(size) is not int or size < 0:
        raise InvalidArgument(f"{label}; expected a number of bytes")
    if tensor.data is not None:
        raise InvalidArgument(f'{label}, and "data" too; give one of them')
    if size > left:
        cause = f"the header {_JSON_LENGTH} is missing" if length is None else f"only {left} bytes of the body are left"
        raise InvalidArgument(f"{label}, but {cause}")
    return size


def _values(tensor: _Input, dtype: str) -> Array:
    return to_array(tensor.data, TensorSpec(tensor.name, dtype, None), f"input {shown(tensor.name)}: data")

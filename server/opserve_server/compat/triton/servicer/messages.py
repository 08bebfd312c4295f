"""Finds a call's parts in an InferRequest, and puts its outputs in an InferResponse."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_common.open_inference.calls import Call, Input, reply_parameters
from opserve_common.open_inference.datatypes import NUMPY_TO_DATATYPE
from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.messages import Response
from opserve_protos.tensors import array_data, text_or_bytes
from opserve_protos.v1 import open_inference_pb2 as pb
from opserve_protos.validation import check_tensor_counts
from opserve_protos.wording import counted, shown

# The field of Contents that holds each dtype, and the field's own type.
_CONTENTS = {
    "bool": ("bool_contents", "bool"),
    **dict.fromkeys(("int8", "int16", "int32"), ("int_contents", "int32")),
    **dict.fromkeys(("uint8", "uint16", "uint32"), ("uint_contents", "uint32")),
    "int64": ("int64_contents", "int64"),
    "uint64": ("uint64_contents", "uint64"),
    "float32": ("fp32_contents", "float32"),
    "float64": ("fp64_contents", "float64"),
    "string": ("bytes_contents", "object"),
}


def read_call(message: pb.InferRequest) -> Call:
    check_tensor_counts(message.inputs, message.outputs)
    raw = message.raw_input_contents
    for tensor in message.inputs if raw else ():
        if tensor.contents.ListFields():
            # Triton's own words, which one of its example clients looks for.
            raise InvalidArgument(
                f"contents field must not be specified when using raw_input_contents for '{tensor.name}' "
                f"for model '{message.model_name}'"
            )
    if raw and len(raw) != len(message.inputs):
        raise InvalidArgument(
            f"the request has {counted(len(message.inputs), 'input')} but {len(raw)} raw_input_contents"
        )
    inputs = [
        Input(
            tensor.name,
            tensor.datatype,
            tensor.shape,
            _plain(tensor.parameters),
            raw[index] if raw else functools.partial(_values, tensor),
        )
        for index, tensor in enumerate(message.inputs)
    ]
    outputs = [(output.name, _plain(output.parameters)) for output in message.outputs]
    return Call(_plain(message.parameters), inputs, outputs)


def write_response(response: Response, call_id: str) -> pb.InferResponse:
    """Always raw, since Triton's client reads nothing else."""
    message = pb.InferResponse(model_name=response.model, model_version=response.version, id=call_id)
    for key, value in reply_parameters(response).items():
        message.parameters[key].string_param = value
    for name, array in response.outputs.items():
        message.outputs.add(name=name, datatype=NUMPY_TO_DATATYPE[array.dtype], shape=array.shape)
        message.raw_output_contents.append(bytes(array_data(array)))
    return message


def _plain(parameters: Mapping[str, pb.Parameter]) -> dict[str, Any]:
    return {key: getattr(given, kind) for key, given in parameters.items() if (kind := given.WhichOneof("value"))}


def _values(tensor: pb.Tensor, dtype: str) -> Array:
    label = f"input {shown(tensor.name)} is {tensor.datatype}"
    if dtype not in _CONTENTS:
        raise InvalidArgument(f"{label}, which has no field in contents; send it in raw_input_contents")
    field, field_type = _CONTENTS[dtype]
    for other, _ in tensor.contents.ListFields():
        if other.name != field:
            raise InvalidArgument(f"{label}, so its values belong in {field}, not {other.name}")
    given = getattr(tensor.contents, field)
    if dtype == "string":
        return np.array([*map(text_or_bytes, given)], object)
    wide = np.array(given, field_type)
    values = wide.astype(dtypes.TO_NUMPY[dtype], copy=False)
    if dtype != field_type and (lost := values != wide).any():
        raise InvalidArgument(f"{label}, which cannot hold {wide[lost][0]}")
    return values

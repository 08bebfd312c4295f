"""Finds a call's parts in an InferRequest, and puts its outputs in an InferResponse."""

import functools
from collections.abc import Mapping

import numpy as np

from opserve_common.open_inference.calls import Call, Input, plain_parameters, reply_parameters, typed_parameters
from opserve_common.open_inference.datatypes import NUMPY_TO_DATATYPE
from opserve_common.open_inference.placements import BYTE_SIZE, OFFSET, REGION, placement_of
from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.messages import Response
from opserve_protos.tensors import array_data, text_or_bytes
from opserve_protos.v1 import open_inference_pb2 as pb
from opserve_protos.validation import check_tensor_counts
from opserve_protos.wording import counted, shown
from opserve_server.compat.triton.servicer.shared_memory import Destination, SharedMemory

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


def read_call(message: pb.InferRequest, memory: SharedMemory) -> tuple[Call, dict[str, Destination]]:
    """The call, and where each output that goes to shared memory belongs."""
    check_tensor_counts(message.inputs, message.outputs)
    raw = message.raw_input_contents
    inputs, sent, placed = [], [], []
    for tensor in message.inputs:
        parameters, values = plain_parameters(tensor.parameters), functools.partial(_values, tensor)
        inputs.append(given := Input(tensor.name, tensor.datatype, tensor.shape, parameters, values))
        placement = placement_of(parameters, f"input {shown(tensor.name)}") if parameters else None
        if (raw or placement) and tensor.contents.ListFields():
            other = "shared memory" if placement else "raw_input_contents"
            # Triton's own words, which one of its example clients looks for.
            raise InvalidArgument(
                f"contents field must not be specified when using {other} "
                f"for '{tensor.name}' for model '{message.model_name}'"
            )
        if placement:
            placed.append((given, placement))
        else:
            sent.append(given)
    if raw and len(raw) != len(sent):
        raise InvalidArgument(f"the request has {counted(len(sent), 'input')} but {len(raw)} raw_input_contents")
    for given, data in zip(sent, raw, strict=False):
        given.data = data
    for (given, _), data in zip(placed, memory.read([placement for _, placement in placed]), strict=True):
        given.data = data
    outputs = [(output.name, plain_parameters(output.parameters)) for output in message.outputs]
    placements = ((name, placement_of(parameters, f"output {shown(name)}")) for name, parameters in outputs)
    destinations = {name: memory.reserve(placement) for name, placement in placements if placement}
    return Call(plain_parameters(message.parameters), inputs, outputs), destinations


def write_response(response: Response, call_id: str, destinations: Mapping[str, Destination]) -> pb.InferResponse:
    """Always raw, since Triton's client reads nothing else."""
    message = pb.InferResponse(model_name=response.model, model_version=response.version, id=call_id)
    for key, value in typed_parameters(reply_parameters(response)).items():
        message.parameters[key].CopyFrom(value)
    for name, array in response.outputs.items():
        tensor = message.outputs.add(name=name, datatype=NUMPY_TO_DATATYPE[array.dtype], shape=array.shape)
        data = array_data(array)
        if destination := destinations.get(name):
            destination.write(data)
            tensor.parameters[REGION].string_param = destination.placement.region
            tensor.parameters[OFFSET].int64_param = destination.placement.offset
            tensor.parameters[BYTE_SIZE].int64_param = len(data)
        # Clients find an output's contents by its place in the list, so none is left out.
        message.raw_output_contents.append(b"" if destination else bytes(data))
    return message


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

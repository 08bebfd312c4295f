"""One inference call of the protocol, to our Request and from our Response. Both transports use it.

A transport only finds the parts of a call in its own framing, and frames the outputs.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import msgspec

from opserve_common.open_inference.classification import best_classes
from opserve_common.open_inference.datatypes import FROM_DATATYPE
from opserve_common.open_inference.placements import PLACEMENT_PARAMETERS, whole_number
from opserve_protos import dtypes, limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, TooLarge
from opserve_protos.messages import Request, Response, SequenceStep
from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_protos.tensors import array_from_bytes
from opserve_protos.v1 import open_inference_pb2 as pb
from opserve_protos.validation import check_shape_limits
from opserve_protos.wording import counted, listed, shown

Parameters: TypeAlias = Mapping[str, Any]
# Given a dtype, gives a tensor's values in any shape. Raises InvalidArgument.
Values: TypeAlias = Callable[[str], Array]

# These are for the server, so ops do not see them.
SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
_OWN_PARAMETERS = (
    *("binary_data_output", "priority", "timeout", "triton_enable_empty_final_response", "content_type"),
    *SEQUENCE_PARAMETERS,
)
_INPUT_PARAMETERS = ("binary_data_size", "content_type", *PLACEMENT_PARAMETERS)
_OUTPUT_PARAMETERS = ("binary_data", "classification", "content_type", *PLACEMENT_PARAMETERS)
# MLServer's names for a tensor that is just what its datatype says.
_PLAIN_CONTENT = ("np", "str")
_LONGEST_TIMEOUT_US = 10**13
_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


@dataclass(slots=True)
class Input:
    name: str
    datatype: str
    shape: Sequence[int]
    parameters: Parameters
    # None if the call holds none.
    data: bytes | memoryview | Values | None


class Parts(NamedTuple):
    """What a transport finds in a call."""

    parameters: Parameters
    inputs: Sequence[Input]
    # Those asked for, with their parameters.
    outputs: Sequence[tuple[str, Parameters]]


class Call:
    """Takes the Parts of a call. Raises a ServingError if they are unsound."""

    def __init__(self, parameters: Parameters, inputs: Sequence[Input], outputs: Sequence[tuple[str, Parameters]]):
        _check_content_type(parameters, "the request")
        self._sequence = sequence_step(parameters)
        self._priority = whole_number(parameters, "priority", "the request")
        self._timeout_us = whole_number(parameters, "timeout", "the request")
        self._parameters = {key: value for key, value in parameters.items() if key not in _OWN_PARAMETERS}
        size = len(msgspec.json.encode(self._parameters)) if self._parameters else 0
        if size > limits.MAX_PARAMETERS_BYTES:
            raise TooLarge(f"parameters take {size} bytes; the limit is {limits.MAX_PARAMETERS_BYTES}")
        # For each output that is asked for, how many classes to give in its place, or 0.
        self._classes: dict[str, int] = {}
        for name, given in outputs:
            _check_parameters(given, _OUTPUT_PARAMETERS, f"output {shown(name)}")
            if name in self._classes:
                raise InvalidArgument(f"output {shown(name)} is asked for twice")
            self._classes[name] = whole_number(given, "classification", f"output {shown(name)}")
        self._inputs = input_arrays(inputs)

    @property
    def classifies(self) -> bool:
        return any(self._classes.values())

    def deadline(self, transports: float | None) -> float | None:
        """The earlier of the transport's deadline and the call's own, which starts now."""
        if not 0 < self._timeout_us < _LONGEST_TIMEOUT_US:
            return transports
        return min(time.monotonic() + self._timeout_us / 1e6, transports or math.inf)

    def request(self, model: str, version: str, request_id: str, deadline: float | None = None) -> Request:
        request = Request(
            model, version, self._inputs, tuple(self._classes), self._parameters, request_id, "", deadline
        )
        request.sequence, request.priority = self._sequence, self._priority
        return request

    def classified(self, response: Response, model: ModelMetadata) -> Response:
        """Changes `response`: each output that the call classifies becomes its best classes."""
        for name, array in response.outputs.items():
            if most := self._classes.get(name):
                dtype = dtypes.FROM_NUMPY[array.dtype]
                spec = model.outputs.get(name) or TensorSpec(name, dtype, array.shape)
                response.outputs[name] = best_classes(array, replace(spec, dtype=dtype), most)
        return response


def sequence_step(parameters: Parameters) -> SequenceStep | None:
    """Raises InvalidArgument."""
    if not any(map(parameters.get, SEQUENCE_PARAMETERS)):
        return None
    start, end = (switch(parameters, key, False) for key in ("sequence_start", "sequence_end"))
    return SequenceStep(parameters.get("sequence_id", 0), start, end)


def switch(parameters: Parameters, key: str, default: bool) -> bool:
    if not isinstance(value := parameters.get(key, default), bool):
        raise InvalidArgument(f"parameter {shown(key)} is {shown(value)}; expected true or false")
    return value


def plain_parameters(parameters: Mapping[str, pb.Parameter]) -> dict[str, Any]:
    return {key: getattr(given, kind) for key, given in parameters.items() if (kind := given.WhichOneof("value"))}


def typed_parameters(parameters: Parameters) -> dict[str, pb.Parameter]:
    return {
        key: pb.Parameter(**{"uint64_param" if type(value) is int and value >= 2**63 else _FIELDS[type(value)]: value})
        for key, value in parameters.items()
        if value is not None
    }


def reply_parameters(response: Response) -> dict[str, Any]:
    """A parameter cannot be a list, so the rows' numbers are joined by commas."""
    cut = {"truncated_rows": ",".join(map(str, response.truncated_rows))} if response.truncated_rows else {}
    return {**response.parameters, **cut}


def _check_parameters(parameters: Parameters, known: Sequence[str], owner: str) -> None:
    for key in parameters:
        if key not in known:
            raise InvalidArgument(f"{owner} has the unknown parameter {shown(key)}; its parameters are {listed(known)}")
    _check_content_type(parameters, owner)


def _check_content_type(parameters: Parameters, owner: str) -> None:
    if (kind := parameters.get("content_type")) not in (None, *_PLAIN_CONTENT):
        raise InvalidArgument(
            f'parameter "content_type" of {owner} is {shown(kind)}; opserve decodes only {listed(_PLAIN_CONTENT)}'
        )


def input_arrays(inputs: Sequence[Input]) -> dict[str, Array]:
    arrays, strings = {}, 0
    for tensor in inputs:
        _check_parameters(tensor.parameters, _INPUT_PARAMETERS, f"input {shown(tensor.name)}")
        try:
            if tensor.name in arrays:
                raise ValueError("is given twice")
            if (dtype := FROM_DATATYPE.get(tensor.datatype)) is None:
                raise ValueError(f"has datatype {shown(tensor.datatype)}; the datatypes are {listed(FROM_DATATYPE)}")
            check_shape_limits(tensor.shape)
            if min(tensor.shape, default=0) < 0:
                raise ValueError(f"has shape {list(tensor.shape)}; give its real sizes, which cannot be negative")
            count = math.prod(tensor.shape)
            strings += count if dtype == "string" else 0
            if strings > limits.MAX_STRINGS:
                raise ValueError(f"brings the request to {strings} strings; the limit is {limits.MAX_STRINGS}")
            arrays[tensor.name] = _array(tensor, dtype, count)
        except ValueError as fault:
            raise InvalidArgument(f"input {shown(tensor.name)} {fault}") from None
    return arrays


def _array(tensor: Input, dtype: str, count: int) -> Array:
    if tensor.data is None:
        raise ValueError("has no data")
    if not callable(tensor.data):
        return array_from_bytes(dtype, list(tensor.shape), tensor.data)
    values = tensor.data(dtype)
    if values.size != count:
        raise ValueError(f"has {counted(values.size, 'value')}; its shape {list(tensor.shape)} takes {count}")
    return values.reshape(tensor.shape)

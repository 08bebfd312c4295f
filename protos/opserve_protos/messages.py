"""The one request type and the one response type, which every dialect translates to and from."""

import json
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from opserve_protos import limits
from opserve_protos.callers import CALLER, Caller
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.tensors import WireBuffers, array_data, decode_tensors, encode_tensors, tensor_header
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.wording import shown

SequenceId: TypeAlias = int | str

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_REQUEST_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
# Ids need only differ, so this saves a system call for each. A user's `random.seed` does not reach it.
_IDS = random.Random()
os.register_at_fork(after_in_child=_IDS.seed)


def request_id_from(offered: str) -> str:
    """The caller's own id if it is safe in a header and a log line, otherwise a new one."""
    return offered if offered and _REQUEST_ID.fullmatch(offered) else _IDS.randbytes(8).hex()


@dataclass(frozen=True, slots=True)
class SequenceStep:
    """A request's place in a sequence, whose steps share the state of a stateful model."""

    id: SequenceId
    start: bool = False
    end: bool = False
    # Counts from 1, or is 0 if the caller does not count its steps.
    number: int = 0

    def __post_init__(self) -> None:
        is_text = type(self.id) is str and len(self.id) <= limits.MAX_SEQUENCE_ID_CHARS and self.id.isprintable()
        if not self.id or not (is_text or _is_uint64(self.id)):
            raise InvalidArgument(
                f"the sequence's id is {shown(self.id)}; expected a whole number from 1 to 2^64 - 1, "
                f"or a text of 1 to {limits.MAX_SEQUENCE_ID_CHARS} printable characters"
            )

    def to_proto(self) -> pb.SequenceStep:
        message = pb.SequenceStep(start=self.start, end=self.end, number=self.number)
        setattr(message, "string_id" if isinstance(self.id, str) else "integer_id", self.id)
        return message

    @classmethod
    def of(cls, request: pb.PredictRequest | pb.EndSequenceRequest) -> Self | None:
        """Raises InvalidArgument."""
        if not request.HasField("sequence"):
            return None
        step = request.sequence
        return cls(step.string_id or step.integer_id, step.start, step.end, step.number)


def _is_uint64(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**64


@dataclass(slots=True)
class Request:
    model: str
    version: str = ""
    inputs: dict[str, Array] = field(default_factory=dict)
    fetch: tuple[str, ...] = ()
    parameters: dict[str, Any] = field(default_factory=dict)
    request_id: str = ""
    signature_id: str = ""
    # On the clock of `time.monotonic`, which all processes of a machine share.
    deadline: float | None = None
    timings: bool = False
    # Whether the caller takes its answer in parts.
    stream: bool = False
    # For a group, the id of each request whose rows it holds.
    member_ids: Sequence[str] = ()
    # During a rollout, requests with one key go to one version. By default it is the caller's.
    routing_key: str = ""
    sequence: SequenceStep | None = None
    # 1 is the highest, and 0 is the model's default.
    priority: int = 0
    caller: Caller = field(default_factory=CALLER.get)

    def to_wire(self) -> WireBuffers:
        """A serialized PredictRequest."""
        return [self._header().SerializeToString(), *encode_tensors(self.inputs, pb.PredictRequest.INPUTS_FIELD_NUMBER)]

    def to_parts(self) -> tuple[pb.PredictRequest, WireBuffers]:
        """The message without its tensors' data, and that data."""
        message = self._header()
        message.inputs.extend(tensor_header(name, array) for name, array in self.inputs.items())
        return message, list(map(array_data, self.inputs.values()))

    def _header(self) -> pb.PredictRequest:
        if not _is_uint64(self.priority):
            raise InvalidArgument(f"priority is {shown(self.priority)}; expected a whole number, with 1 the highest")
        return pb.PredictRequest(
            model=self.model,
            version=self.version,
            fetch=self.fetch,
            parameters_json=_encode_parameters(self.parameters),
            request_id=self.request_id,
            signature_id=self.signature_id,
            timings=self.timings,
            member_ids=self.member_ids,
            routing_key=self.routing_key or self.caller.routing_key,
            traceparent=self.caller.traceparent,
            tracestate=self.caller.tracestate,
            sequence=self.sequence.to_proto() if self.sequence else None,
            priority=self.priority,
        )

    @classmethod
    def from_parts(
        cls,
        message: pb.PredictRequest,
        data: WireBuffers,
        request_id: str,
        deadline: float | None,
        stream: bool = False,
    ) -> Self:
        """The server has checked the tensors' headers. Raises InvalidArgument."""
        return cls(
            message.model,
            message.version,
            decode_tensors(message.inputs, data),
            tuple(message.fetch),
            _decode_parameters(message.parameters_json),
            request_id,
            message.signature_id,
            deadline,
            message.timings,
            stream,
            message.member_ids[:],
            sequence=SequenceStep.of(message),
        )


@dataclass(slots=True)
class Response:
    model: str
    version: str
    outputs: dict[str, Array]
    request_id: str
    # The time spent in the queue and in each step, if the request asked for it.
    timings_ms: dict[str, float] = field(default_factory=dict)
    truncated_rows: tuple[int, ...] = ()
    # What the model says beside its outputs.
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def to_wire(self) -> WireBuffers:
        """A serialized PredictResponse."""
        message = pb.PredictResponse(
            model=self.model, version=self.version, request_id=self.request_id, truncated_rows=self.truncated_rows
        )
        if self.parameters:
            message.parameters_json = _encode_parameters(self.parameters)
        for name, ms in self.timings_ms.items():
            message.timings.add(name=name, ms=ms)
        return [message.SerializeToString(), *encode_tensors(self.outputs, message.OUTPUTS_FIELD_NUMBER)]

    @classmethod
    def from_proto(cls, message: pb.PredictResponse) -> Self:
        timings_ms = {timing.name: timing.ms for timing in message.timings}
        outputs, truncated_rows = (
            decode_tensors(message.outputs, [tensor.data for tensor in message.outputs]),
            tuple(message.truncated_rows),
        )
        parameters = json.loads(message.parameters_json) if message.parameters_json else {}
        return cls(message.model, message.version, outputs, message.request_id, timings_ms, truncated_rows, parameters)


def _encode_parameters(parameters: Mapping[str, Any]) -> str:
    try:
        # NumPy's scalars and arrays have `tolist`.
        return json.dumps(parameters, allow_nan=False, default=lambda value: value.tolist()) if parameters else ""
    except (AttributeError, TypeError, ValueError, RecursionError) as fault:
        raise InvalidArgument(f"parameters cannot be written as JSON: {fault}") from None


def _decode_parameters(text: str) -> dict[str, Any]:
    if not text:
        return {}
    # Only a worker gets here, and the client installs without it.
    import msgspec

    try:
        parameters = msgspec.json.decode(text, type=dict[str, Any])
        if not _nests_too_deep(parameters):
            return parameters
    except msgspec.DecodeError as fault:
        raise InvalidArgument(f"parameters must be a JSON object: {fault}") from None
    except RecursionError:
        pass
    raise InvalidArgument(f"parameters nest too deep; the limit is {limits.MAX_NESTING} levels")


def _nests_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(limits.MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]  # type: ignore[attr-defined]
        if not level:
            return False
    return True

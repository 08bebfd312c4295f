"""Translates PipelineService's messages, for gRPC and HTTP alike."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from opserve_common.paddle import array_text
from opserve_common.paddle.relay import PIPELINE
from opserve_common.paddle.tensors import outputs_of, read_tensor, to_inputs
from opserve_protos import errors
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata
from opserve_protos.paddle import pipeline_pb2 as pb
from opserve_protos.ragged import OFFSETS
from opserve_protos.validation import check_tensor_counts, what_it_takes
from opserve_protos.wording import counted, shown

SERVICE = pb.DESCRIPTOR.services_by_name["PipelineService"]

# PipelineClient adds this key when it is asked to profile.
_PROFILE_KEY = "pipeline.profile"
_ERROR_NUMBERS = {"NOT_FOUND": 3002, "INVALID_ARGUMENT": 5000, "TOO_LARGE": 5000, "DEADLINE_EXCEEDED": 6000}
_OTHER_ERROR_NUMBER = 10000


def read_request(message: pb.Request, model: ModelMetadata, request_id: str) -> Request:
    check_tensor_counts(message.key, message.tensors)
    if len(message.key) != len(message.value):
        raise errors.InvalidArgument(
            f"the request has {counted(len(message.key), 'key')} but {counted(len(message.value), 'value')}"
        )
    if PIPELINE.serves(model):
        return PIPELINE.request(model, message.SerializeToString(), request_id)
    pairs = zip(message.key, message.value, strict=True)
    named = [(key, _read_value(key, text, model)) for key, text in pairs if key != _PROFILE_KEY]
    named += (pair for tensor in message.tensors for pair in read_tensor(tensor.name, tensor))
    return Request(model.name, "", to_inputs(named, model), request_id=request_id)


def reply_bytes(outcome: Response | errors.ServingError) -> bytes:
    """A serialized Response."""
    own = PIPELINE.reply_in(outcome) if isinstance(outcome, Response) else None
    return pb.Response(**reply_fields(outcome)).SerializeToString() if own is None else own


def reply_fields(outcome: Response | errors.ServingError) -> dict[str, Any]:
    """The fields of a Response message, which are also its JSON."""
    fields: dict[str, Any] = {"err_no": 0, "err_msg": "", "key": [], "value": [], "tensors": []}
    if isinstance(outcome, Response):
        if (own := PIPELINE.reply_in(outcome)) is not None:
            return fields | MessageToDict(pb.Response.FromString(own), preserving_proto_field_name=True)
        outputs = outputs_of(outcome)
        return fields | {"key": list(outputs), "value": list(map(array_text.write, outputs.values()))}
    return fields | {"err_no": _ERROR_NUMBERS.get(outcome.code, _OTHER_ERROR_NUMBER), "err_msg": outcome.message}


def _read_value(key: str, text: str, model: ModelMetadata) -> Any:
    spec = model.inputs.get(key)
    # An unknown key is left for the check of names, which says more.
    is_array = (spec.dtype != "string" or array_text.is_numpy_repr(text)) if spec else key.endswith(OFFSETS)
    try:
        return array_text.parse(text, f"the value of {shown(key)}") if is_array else text
    except errors.InvalidArgument as error:
        # An old server's own op may have taken text or an image under this key.
        raise errors.InvalidArgument(f"{error.message}; {what_it_takes(model)}") from None

"""Checks a request against its model's signature before it is queued. It reads no tensor's data."""

from opserve_protos import limits
from opserve_protos.errors import InvalidArgument, TooLarge
from opserve_protos.metadata import ModelMetadata, TensorSpec, shapes_agree
from opserve_protos.ragged import OFFSETS, check_ragged_shapes, joined_names
from opserve_protos.tensors import WireBuffers, extended, nested, read_headers, size_of
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.validation import check_fetch, check_input_names, check_row_counts, what_it_takes
from opserve_protos.wording import shown
from opserve_server.base.config.schema import ModelConfig

# What the tag and the lengths around one tensor's data can add to a message.
_MOST_FRAMING_BYTES = 10


def check_request(request: pb.PredictRequest, model: ModelMetadata, config: ModelConfig) -> int:
    """Returns its number of rows, or 0 if no input has a batch axis. Raises a ServingError."""
    if max(len(request.inputs), len(request.fetch), len(request.member_ids)) > limits.MAX_NAMES:
        raise InvalidArgument(f"the request names too many tensors; the limit is {limits.MAX_NAMES}")
    headers = read_headers(request.inputs)
    if (size := len(request.parameters_json)) > limits.MAX_PARAMETERS_BYTES:
        raise TooLarge(f"parameters take {size} bytes; the limit is {limits.MAX_PARAMETERS_BYTES}")
    if request.signature_id not in ("", model.signature_id):
        raise InvalidArgument(f"the inputs of model {shown(model.name)} have changed; {what_it_takes(model)}")
    if len(request.member_ids) > 1 and not model.stackable:
        raise InvalidArgument(f"model {shown(model.name)} takes no groups of requests")
    if model.stateful and not request.HasField("sequence"):
        raise InvalidArgument(
            f"model {shown(model.name)} is stateful, so a request must be a step of a sequence; "
            "use the client's sequence(), or give sequence_id and sequence_start under /v2"
        )
    joined = joined_names(headers, model.inputs)
    check_input_names(headers, model, "the request", has_offsets=bool(joined))
    counts, limited = {}, False
    for name, (dtype, shape) in headers.items():
        if (spec := model.inputs.get(name)) is None:
            continue
        if dtype != spec.dtype:
            raise InvalidArgument(f"input {shown(name)} is {dtype}; model {shown(model.name)} expects {spec.dtype}")
        if name in joined:
            counts[name] = check_ragged_shapes(spec, shape, *headers[name + OFFSETS])
            continue
        _check_shape(shape, spec, model.name)
        if spec.batch_axis:
            counts[name], limited = shape[0], limited or len(shape) > 1 or dtype == "string"
    rows = check_row_counts(counts, limited=limited) or 0
    if not model.undeclared_outputs:
        check_fetch(request.fetch, model.outputs)
    if (limit := config.max_request_rows) and rows > limit:
        setting = "max_batch_size" if config.max_batch_size == limit else "max_request_rows"
        raise InvalidArgument(
            f"input {shown(next(iter(counts)))} has {rows} rows; model {shown(model.name)} takes at most {limit} "
            f"in a request ({setting})"
        )
    return rows


def check_size(header: pb.PredictRequest, request: WireBuffers, limit: int) -> None:
    """`request` is the serialized `header`, and then the data that was taken out of it. Raises TooLarge."""
    if (size := size_of(request)) + _MOST_FRAMING_BYTES * len(request) <= limit:
        return
    for tensor, data in zip(header.inputs, request[1:], strict=True):
        whole = nested(header.INPUTS_FIELD_NUMBER, extended(tensor, tensor.DATA_FIELD_NUMBER, [data]))
        size += size_of(whole) - size_of(nested(header.INPUTS_FIELD_NUMBER, [tensor.SerializeToString()])) - len(data)
    if size > limit:
        raise TooLarge(f"the request has {size} bytes; the limit is {limit} (max_body_size)")


def _check_shape(shape: tuple[int, ...], spec: TensorSpec, model: str) -> None:
    if spec.shape is not None and not shapes_agree(shape, spec.shape):
        one_row = spec.batch_axis and shapes_agree(shape, spec.shape[1:])
        raise InvalidArgument(
            f"input {shown(spec.name)} has shape {list(shape)}; model {shown(model)} expects "
            f"{list(spec.shape)}{'; add a batch axis' if one_row else ''}"
        )

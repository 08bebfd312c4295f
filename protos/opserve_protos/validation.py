"""Checks of a request against a model's signature, made before it is queued."""

from collections.abc import Collection, Mapping

from opserve_protos import dtypes, limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.messages import Request
from opserve_protos.metadata import ModelMetadata, shapes_agree
from opserve_protos.ragged import OFFSETS, check_offsets, joined_names
from opserve_protos.wording import counted, listed, shown, suggestion

TEXT_INPUTS = ("words", "text")
_MAX_DESCRIBED = 12


def check_request(request: Request, model: ModelMetadata) -> None:
    if request.signature_id and request.signature_id != model.signature_id:
        raise InvalidArgument(f"the inputs of model {shown(model.name)} have changed; {what_it_takes(model)}")
    joined = joined_names(request.inputs, model.inputs)
    check_input_names(request.inputs, model, "the request", has_offsets=bool(joined))
    batched = {}
    for name, array in request.inputs.items():
        if (spec := model.inputs.get(name)) is None:
            continue
        if array.dtype != dtypes.TO_NUMPY[spec.dtype]:
            raise InvalidArgument(
                f"input {shown(name)} is {dtypes.FROM_NUMPY[array.dtype]}; "
                f"model {shown(model.name)} expects {spec.dtype}"
            )
        if name in joined:
            check_offsets(array, request.inputs[name + OFFSETS], spec)
            batched[name] = request.inputs[name + OFFSETS][1:]
            continue
        if spec.batch_axis:
            batched[name] = array
        if spec.shape is not None and not shapes_agree(array.shape, spec.shape):
            one_row = spec.batch_axis and shapes_agree(array.shape, spec.shape[1:])
            raise InvalidArgument(
                f"input {shown(name)} has shape {list(array.shape)}; model {shown(model.name)} expects "
                f"{list(spec.shape)}{'; add a batch axis' if one_row else ''}"
            )
    check_rows(batched)
    if not model.undeclared_outputs:
        check_fetch(request.fetch, model.outputs)


def check_input_names(names: Collection[str], model: ModelMetadata, place: str, *, has_offsets: bool = False) -> None:
    for name in names:
        if name not in model.inputs and str(name).removesuffix(OFFSETS) not in joined_names(names, model.inputs):
            hint = text_hint(model) if name in TEXT_INPUTS else ""
            raise InvalidArgument(
                f"{place} has the unknown input {shown(name)}{suggestion(str(name), model.inputs)}; "
                f"{what_it_takes(model)}{hint}"
            )
    for name, spec in model.inputs.items():
        if name not in names and not spec.optional and not (has_offsets and spec.from_offsets):
            raise InvalidArgument(f"{place} lacks the input {shown(name)}; {what_it_takes(model)}")


def check_rows(batched: Mapping[str, Array], place: str = "input ") -> int | None:
    """The number of rows that all of `batched` have, or None if there are no such tensors."""
    if not batched:
        return None
    first = next(iter(batched))
    rows = len(batched[first])
    for name, array in batched.items():
        if len(array) != rows:
            raise InvalidArgument(
                f"{place}{shown(name)} has {counted(len(array), 'row')} but {shown(first)} has {rows}; "
                "inputs with a batch axis need equal row counts (batch_axis)"
            )
    # A tensor of rank 1 may well be one sound or series, and its elements are bounded anyway.
    if rows > limits.MAX_ROWS and (batched[first].ndim > 1 or batched[first].dtype.hasobject):
        raise InvalidArgument(f"{place}{shown(first)} has {rows} rows; the limit is {limits.MAX_ROWS}")
    return rows


def check_fetch(fetch: Collection[str], outputs: Collection[str]) -> None:
    for name in fetch:
        if name not in outputs and name.removesuffix(OFFSETS) not in outputs:
            raise InvalidArgument(
                f"fetch has the unknown output {shown(name)}{suggestion(name, outputs)}; "
                f"the outputs are {listed(outputs)}"
            )


def what_it_takes(model: ModelMetadata) -> str:
    specs = sorted(model.inputs.values(), key=lambda spec: spec.optional)
    more = f" and {len(specs) - _MAX_DESCRIBED} more" if len(specs) > _MAX_DESCRIBED else ""
    return f"model {shown(model.name)} takes {', '.join(map(str, specs[:_MAX_DESCRIBED])) or 'nothing'}{more}"


def text_hint(model: ModelMetadata) -> str:
    if any(spec.dtype == "string" for spec in model.inputs.values()):
        return ""
    return (
        ". It has no tokenizer: to send raw text, put a tokenizer.json or vocab.txt beside the model, "
        "pass --tokenizer, or add a text_reader op to its pipeline"
    )

"""The rules for a request's names and rows, which the clients and the server both apply."""

import math
from collections.abc import Collection, Mapping, Sequence, Sized

from opserve_protos import limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import ModelMetadata
from opserve_protos.ragged import OFFSETS, joined_names
from opserve_protos.wording import counted, listed, shown, suggestion

TEXT_INPUTS = ("words", "text")
_MAX_DESCRIBED = 12


def check_tensor_counts(*lists: Sized) -> None:
    """For a dialect to call before it looks at each tensor."""
    if max(map(len, lists)) > limits.MAX_NAMES:
        raise InvalidArgument(f"the request names too many tensors; the limit is {limits.MAX_NAMES}")


def check_shape_limits(shape: Sequence[int]) -> None:
    """Raises ValueError, whose text follows the tensor's name."""
    if len(shape) > limits.MAX_NESTING:
        raise ValueError(f"has {len(shape)} axes; the limit is {limits.MAX_NESTING}")
    # An empty tensor can still have axes whose product overflows.
    if abs(math.prod(filter(None, shape))) > limits.MAX_ELEMENTS:
        raise ValueError(f"has shape {list(shape)}; the limit is {limits.MAX_ELEMENTS} elements")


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
            hint = " (send null for a missing value)" if spec.column and spec.nullable else ""
            raise InvalidArgument(f"{place} lacks the input {shown(name)}{hint}; {what_it_takes(model)}")


def check_rows(batched: Mapping[str, Array], place: str = "input ") -> int | None:
    """The number of rows that all of `batched` have, or None if there are no such tensors."""
    limited = any(array.ndim > 1 or array.dtype.hasobject for array in batched.values())
    return check_row_counts({name: len(array) for name, array in batched.items()}, place, limited=limited)


def check_row_counts(counts: Mapping[str, int], place: str = "input ", *, limited: bool) -> int | None:
    """Numbers of rank 1 are not `limited`: they may well be one sound or series, and their count is bounded anyway."""
    if not counts:
        return None
    first, rows = next(iter(counts.items()))
    for name, count in counts.items():
        if count != rows:
            raise InvalidArgument(
                f"{place}{shown(name)} has {counted(count, 'row')} but {shown(first)} has {rows}; "
                "inputs with a batch axis need equal row counts (batch_axis)"
            )
    if limited and rows > limits.MAX_ROWS:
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

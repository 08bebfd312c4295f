"""Rows that differ in length. They travel joined, as NAME, beside their offsets, NAME.lod."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from opserve_protos import dtypes, limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import counted, shown

OFFSETS = ".lod"


class PaddedSpec(TensorSpec):
    """An output whose rows are lists. They need no offsets: a short one ends in "", -1 or 0.0, by its type."""

    @property
    def padding(self) -> str | int:
        return "" if self.dtype == "string" else -1 if dtypes.is_integer(self.dtype) else 0


def joined_names(names: Collection[str], inputs: Mapping[str, TensorSpec]) -> list[str]:
    """The inputs whose offsets are among `names`."""
    joined = []
    for name in names:
        if name not in inputs and (values := str(name).removesuffix(OFFSETS)) in inputs and values in names:
            joined.append(values)
    return joined


def has_length_axis(spec: TensorSpec) -> bool:
    """Whether a row's length is axis 1. Otherwise the input is one sequence, along axis 0."""
    return bool(spec.batch_axis and spec.shape and (spec.shape[1:2] == (-1,) or spec.from_offsets))


def step_shape(spec: TensorSpec) -> tuple[int, ...]:
    """The shape of one step of a sequence."""
    return (spec.shape or ())[2 if has_length_axis(spec) else 1 :]


def join(name: str, rows: Sequence[Array]) -> dict[str, Array]:
    return {name: np.concatenate(rows), name + OFFSETS: np.cumsum([0, *map(len, rows)], dtype=np.int64)}


def check_ragged_shapes(
    spec: TensorSpec, shape: tuple[int, ...], offsets_dtype: str, offsets_shape: tuple[int, ...]
) -> int:
    """Returns the number of rows. Raises InvalidArgument."""
    label, step = f"input {shown(spec.name + OFFSETS)}", step_shape(spec)
    if not spec.shape or (spec.shape[0] != -1 and not has_length_axis(spec)):
        raise InvalidArgument(f"{label} is given, but {spec} has no axis whose length can vary")
    # A column and a flat list are the same ids.
    squeezed = [[size for size in sizes if size != 1] for sizes in (shape[1:], step)]
    if not shape or (squeezed[0] != squeezed[1] and not (-1 in step and len(shape) == len(step) + 1)):
        raise InvalidArgument(f"input {shown(spec.name)} has shape {list(shape)}; with offsets, expected {[-1, *step]}")
    if offsets_dtype != "int64" or len(offsets_shape) != 1 or not 2 <= offsets_shape[0] <= limits.MAX_ROWS + 1:
        raise InvalidArgument(
            f"{label} is {offsets_dtype} {list(offsets_shape)}; expected int64 offsets of 1 to {limits.MAX_ROWS} rows"
        )
    return offsets_shape[0] - 1


def check_offsets(inputs: Mapping[str, Array], specs: Mapping[str, TensorSpec]) -> None:
    """For inputs that have passed `check_ragged_shapes`. Raises InvalidArgument."""
    for name in joined_names(inputs, specs):
        label, steps, offsets = f"input {shown(name + OFFSETS)}", len(inputs[name]), inputs[name + OFFSETS]
        if offsets[0] != 0 or offsets[-1] != steps:
            raise InvalidArgument(
                f"{label} runs from {offsets[0]} to {offsets[-1]}; expected from 0 to {steps}, "
                f"since {shown(name)} has {counted(steps, 'step')}"
            )
        if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
            raise InvalidArgument(
                f"{label} falls from {offsets[falls[0]]} to {offsets[falls[0] + 1]} at [{falls[0] + 1}]; "
                "offsets cannot fall, and only one level of them is supported"
            )

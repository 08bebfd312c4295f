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


def check_offsets(values: Array, offsets: Array, spec: TensorSpec) -> None:
    """Raises InvalidArgument."""
    label, step = f"input {shown(spec.name + OFFSETS)}", step_shape(spec)
    if not spec.shape or (spec.shape[0] != -1 and not has_length_axis(spec)):
        raise InvalidArgument(f"{label} is given, but {spec} has no axis whose length can vary")
    # A column and a flat list are the same ids.
    squeezed = [[size for size in shape if size != 1] for shape in (values.shape[1:], step)]
    if not values.ndim or (squeezed[0] != squeezed[1] and not (-1 in step and values.ndim == len(step) + 1)):
        raise InvalidArgument(
            f"input {shown(spec.name)} has shape {list(values.shape)}; with offsets, expected {[-1, *step]}"
        )
    if offsets.dtype != np.int64 or offsets.ndim != 1 or not 2 <= len(offsets) <= limits.MAX_ROWS + 1:
        raise InvalidArgument(
            f"{label} is {offsets.dtype} {list(offsets.shape)}; expected int64 offsets of 1 to {limits.MAX_ROWS} rows"
        )
    if offsets[0] != 0 or offsets[-1] != len(values):
        raise InvalidArgument(
            f"{label} runs from {offsets[0]} to {offsets[-1]}; expected from 0 to {len(values)}, "
            f"since {shown(spec.name)} has {counted(len(values), 'step')}"
        )
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        raise InvalidArgument(
            f"{label} falls from {offsets[falls[0]]} to {offsets[falls[0] + 1]} at [{falls[0] + 1}]; "
            "offsets cannot fall, and only one level of them is supported"
        )

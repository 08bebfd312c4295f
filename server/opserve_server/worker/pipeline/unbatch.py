"""Splits a request into its rows, and joins their answers.

That is how rows of different lengths cross a pipeline: each op sees plain tensors of one row, and
`infer` merges those again where it can.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.ragged import OFFSETS, PaddedSpec, has_length_axis, join, joined_names, step_shape
from opserve_protos.wording import shown
from opserve_server.runtime.batching.padding import with_length
from opserve_server.runtime.input_roles import is_length, role_of


def split_rows(
    inputs: Mapping[str, Array], specs: Mapping[str, TensorSpec], first_positions: set[int | None]
) -> list[dict[str, Array]]:
    """`inputs` have been validated. `first_positions` holds each op's `first_position_id`."""
    joined = joined_names(inputs, specs)
    columns: dict[str, Sequence[Array]] = {name: _sequences(inputs, specs[name]) for name in joined}
    whole = {}
    for name in inputs.keys() & specs.keys() - set(joined):
        if specs[name].batch_axis:
            columns[name] = [inputs[name][row : row + 1] for row in range(len(inputs[name]))]
        else:
            whole[name] = inputs[name]
    if joined:
        lengths = np.diff(inputs[joined[0] + OFFSETS]).tolist()
        for name, spec in specs.items():
            if spec.from_offsets and name not in inputs:
                columns[name] = [_filled(spec, length, first_positions) for length in lengths]
    return [whole | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def join_rows(
    rows: Sequence[Mapping[str, Array]], specs: Mapping[str, TensorSpec], joined: Sequence[TensorSpec]
) -> dict[str, Array]:
    """`joined` are the inputs that came with offsets.

    An output gets offsets if its rows differ in length or, where some input had them, if they could.
    """
    # A model of one sequence has steps on its first axis, even if there is only one.
    in_steps = bool(joined) and not any(map(has_length_axis, joined))
    outputs: dict[str, Array] = {}
    for name in rows[0]:
        parts, spec = [row[name] for row in rows], specs.get(name)
        declared = (spec.shape or ()) if spec else ()
        if isinstance(spec, PaddedSpec):
            width = max(part.shape[1] for part in parts)
            parts = [with_length(part, width, spec.padding) for part in parts]
            declared = declared[:1] + parts[0].shape[1:]
        alike = len({part.shape for part in parts}) == 1
        batched = (
            all(part.shape[:1] == (1,) for part in parts)
            and (spec is None or bool(spec.batch_axis) or alike)
            and not (in_steps and declared[:1] == (-1,))
        )
        pieces = [part[0, ...] for part in parts] if batched else parts
        if not alike or (joined and declared[batched:][:1] == (-1,)):
            outputs |= _with_offsets(name, pieces)
        elif spec and not (joined or batched) and parts[0].ndim and _all_equal(parts):
            # The caller sent a plain batch, for which an output with no batch axis comes once.
            outputs[name] = parts[0]
        else:
            outputs[name] = np.stack(pieces)
    return outputs


def _all_equal(parts: Sequence[Array]) -> bool:
    return all(np.array_equal(part, parts[0]) for part in parts)


def _with_offsets(name: str, pieces: Sequence[Array]) -> dict[str, Array]:
    if len({piece.shape[1:] for piece in pieces}) > 1 or not all(piece.ndim for piece in pieces):
        raise InvalidArgument(
            f"the rows of output {shown(name)} differ in more than their length; do not fetch it, or send one row"
        )
    return join(name, pieces)


def _sequences(inputs: Mapping[str, Array], spec: TensorSpec) -> list[Array]:
    values, step = inputs[spec.name], step_shape(spec)
    values = values if -1 in step else values.reshape(len(values), *step)
    pieces = [values[start:stop] for start, stop in itertools.pairwise(inputs[spec.name + OFFSETS].tolist())]
    return [_as_row(piece, spec) for piece in pieces] if has_length_axis(spec) else pieces


def _as_row(sequence: Array, spec: TensorSpec) -> Array:
    fixed = (spec.shape or ())[1]
    if 0 <= fixed < len(sequence):
        raise InvalidArgument(
            f"a row of {shown(spec.name)} has length {len(sequence)}; the model takes at most {fixed}"
        )
    return with_length(sequence[np.newaxis], max(fixed, len(sequence)))


def _filled(spec: TensorSpec, length: int, first_positions: set[int | None]) -> Array:
    dtype = dtypes.TO_NUMPY[spec.dtype]
    if is_length(spec.name):
        return np.full([1] * len(spec.shape or ()), length, dtype)
    role = role_of(spec.name)
    first, *others = {number for number in first_positions if number is not None} or {0}
    # Models that count positions from different numbers cannot share one default.
    if role == "ids" or (role == "positions" and others):
        raise InvalidArgument(f"the request lacks the input {shown(spec.name)}")
    values = np.arange(first, first + length) if role == "positions" else np.full(length, role == "mask")
    return _as_row(values.astype(dtype).reshape(length, *step_shape(spec)), spec)

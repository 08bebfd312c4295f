"""Takes a request apart into its rows, and puts their answers together.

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
from opserve_protos.sequences import OFFSETS, has_length_axis, join, joined_names, step_shape
from opserve_protos.wording import shown
from opserve_server.batching.padding import with_length
from opserve_server.text.roles import is_length, role_of


def split_rows(inputs: Mapping[str, Array], specs: Mapping[str, TensorSpec]) -> list[dict[str, Array]]:
    """`inputs` have been validated."""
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
                columns[name] = [_filled(spec, length) for length in lengths]
    return [whole | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def join_rows(
    rows: Sequence[Mapping[str, Array]], specs: Mapping[str, TensorSpec], *, with_offsets: bool
) -> dict[str, Array]:
    """An output gets offsets if its rows differ in length or, `with_offsets`, if they could."""
    outputs: dict[str, Array] = {}
    for name in rows[0]:
        parts, spec = [row[name] for row in rows], specs.get(name)
        shapes, batched = {part.shape for part in parts}, all(part.shape[:1] == (1,) for part in parts)
        batched = batched and (spec is None or bool(spec.batch_axis) or len(shapes) == 1)
        varies = len(shapes) > 1 or bool(with_offsets and spec and (spec.shape or ())[batched:][:1] == (-1,))
        if not varies:
            fixed = spec and not batched and all(np.array_equal(part, parts[0]) for part in parts)
            outputs[name] = (
                parts[0] if fixed and parts[0].ndim else np.concatenate(parts) if batched else np.stack(parts)
            )
            continue
        steps = [part[0] if batched else part for part in parts]
        if len({step.shape[1:] for step in steps}) > 1 or not all(step.ndim for step in steps):
            raise InvalidArgument(
                f"the rows of output {shown(name)} differ in more than their length; do not fetch it, or send one row"
            )
        outputs |= join(name, steps)
    return outputs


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


def _filled(spec: TensorSpec, length: int) -> Array:
    dtype = dtypes.TO_NUMPY[spec.dtype]
    if is_length(spec.name):
        return np.full([1] * len(spec.shape or ()), length, dtype)
    role = role_of(spec.name)
    if role == "ids":
        raise InvalidArgument(f"the request lacks the input {shown(spec.name)}")
    values = np.arange(length) if role == "positions" else np.full(length, role == "mask")
    return _as_row(values.astype(dtype).reshape(length, *step_shape(spec)), spec)

"""Finds out whether a model's rows can be padded to one length with no change in their answers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError
from opserve_protos.metadata import TensorSpec
from opserve_server.batching.rows import Run, same_answer
from opserve_server.batching.samples import made_up_inputs
from opserve_server.text.roles import input_roles

# Odd and far apart, so that no other size is mistaken for one of them.
_SHORT, _LONG = 5, 13


@dataclass(frozen=True)
class Padding:
    """Axis 1 of each of `inputs` counts tokens, and is padded with zeros on the right."""

    mask: str
    inputs: frozenset[str]
    # For each output that has them, the axes that count tokens.
    token_axes: Mapping[str, tuple[int, ...]]

    def cut(self, name: str, output: Array, length: int) -> Array:
        axes = self.token_axes.get(name)
        if not axes or output.shape[axes[0]] == length:
            return output
        return output[tuple(slice(length if axis in axes else None) for axis in range(output.ndim))]


def with_length(array: Array, length: int) -> Array:
    if array.shape[1] >= length:
        return array[:, :length]
    padded = np.zeros((len(array), length, *array.shape[2:]), array.dtype)
    padded[:, : array.shape[1]] = array
    return padded


def study_padding(specs: Mapping[str, TensorSpec], run: Run) -> Padding | None:
    """For a model whose rows are independent. `specs` and `run` use the graph's names."""
    roles = input_roles(specs)
    mask = next((name for name, role in roles.items() if role == "mask"), None)
    if mask is None or not all(specs[name].batch_axis and (specs[name].shape or ())[1:2] == (-1,) for name in roles):
        return None
    # Any other axis of free size might have to follow the tokens.
    if any(spec.shape is None or -1 in spec.shape[2 if name in roles else 1 :] for name, spec in specs.items()):
        return None
    try:
        inputs = made_up_inputs(specs, 2, _SHORT)
        short = run(inputs)
        long = run({name: with_length(array, _LONG) if name in roles else array for name, array in inputs.items()})
    except ServingError:
        return None
    axes = {
        name: tuple(
            axis
            for axis, sizes in enumerate(zip(array.shape, long[name].shape, strict=False))
            if sizes == (_SHORT, _LONG)
        )
        for name, array in short.items()
    }
    padding = Padding(mask, frozenset(roles), {name: found for name, found in axes.items() if found})
    unchanged = all(same_answer(array, padding.cut(name, long[name], _SHORT)) for name, array in short.items())
    return padding if unchanged else None

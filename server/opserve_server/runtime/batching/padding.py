"""Finds out whether a model's rows can be padded to one length with no change in their answers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError
from opserve_protos.metadata import TensorSpec
from opserve_server.runtime.batching.row_independence import Run, same_answer
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.input_roles import input_roles
from opserve_server.runtime.sample_inputs import made_up_inputs

# Odd and far apart, so that no other size is mistaken for one of them.
_SHORT, _LONG = 5, 13
_PROBED_ROWS = 8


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


def with_length(array: Array, length: int, padding: object = 0) -> Array:
    if array.shape[1] >= length:
        return array[:, :length]
    padded = np.full((len(array), length, *array.shape[2:]), padding, array.dtype)
    padded[:, : array.shape[1]] = array
    return padded


def study_padding(graph: Graph, specs: Mapping[str, TensorSpec], run: Run) -> Padding | None:
    """For a model whose rows are independent. `specs` and `run` use the graph's names."""
    roles = input_roles(specs)
    mask = next((name for name, role in roles.items() if role == "mask"), None)
    if mask is None or not all(specs[name].batch_axis and (specs[name].shape or ())[1:2] == (-1,) for name in roles):
        return None
    # Any other axis of free size might have to follow the tokens.
    if any(spec.shape is None or -1 in spec.shape[2 if name in roles else 1 :] for name, spec in specs.items()):
        return None
    try:
        return _probe(specs, run, mask, frozenset(roles)) if _feeds_attention(graph, mask) else None
    except ServingError:
        return None


def _feeds_attention(graph: Graph, mask: str) -> bool:
    """A mask that does not is as likely to mark a span or a weight as padding."""
    masked = graph.reached_from([mask], lambda node, _: node.op_type != "Shape")
    return any(node.op_type == "Softmax" or "Attention" in node.op_type for node, _ in graph.readers(masked))


def _probe(specs: Mapping[str, TensorSpec], run: Run, mask: str, tokens: frozenset[str]) -> Padding | None:
    """Rows must answer alike when cut short, when padded, and with other tokens under a mask of 0."""
    whole = made_up_inputs(specs, _PROBED_ROWS, _LONG)

    def cut(inputs: Mapping[str, Array], length: int) -> dict[str, Array]:
        return {name: with_length(array, length) if name in tokens else array for name, array in inputs.items()}

    short, single = cut(whole, _SHORT), cut(whole, 1)
    expected, padded = run(short), run(cut(short, _LONG))
    # A label can hide a change that other data would show.
    if not any(dtypes.is_float(dtypes.FROM_NUMPY[array.dtype]) for array in expected.values()):
        return None
    token_axes = {}
    for name, array in expected.items():
        sizes = zip(array.shape, padded[name].shape, strict=False)
        if axes := tuple(axis for axis, pair in enumerate(sizes) if pair == (_SHORT, _LONG)):
            token_axes[name] = axes
    padding = Padding(mask, tokens, token_axes)
    trials = (
        (expected, padded, _SHORT),
        (expected, run(whole | {mask: with_length(short[mask], _LONG)}), _SHORT),
        (run(single), run(cut(single, _SHORT)), 1),
    )
    unchanged = all(
        same_answer(array, padding.cut(name, got[name], length))
        for wanted, got, length in trials
        for name, array in wanted.items()
    )
    return padding if unchanged else None

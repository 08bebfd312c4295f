"""Finds the outputs of a graph that are probabilities already, so that they get no second softmax or sigmoid.

Exporters put all sorts of nodes after the activation: Paddle a scale by 1, a quantiser a rounding, a model of clicks
[1 - p, p]. So this follows the range of each tensor's values, rather than looking at the last node.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import onnx

from opserve_server.runtime.graph import Graph, attribute, subgraphs

Ending = Literal["softmax", "sigmoid"]

_ACTIVATIONS: dict[str, Ending] = {
    "Softmax": "softmax",
    "QLinearSoftmax": "softmax",
    "Sigmoid": "sigmoid",
    "QLinearSigmoid": "sigmoid",
}
# These keep within the range of their first input.
_MOVING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "ZipMap"}
_PICKING = {"Slice", "Split", "Gather", "GatherElements", "GatherND", "ReduceMean", "ReduceMax", "Dropout"}
# So do these, if it is a probability.
_ADJUSTING = {"QuantizeLinear", "DequantizeLinear", "Clip", "Normalizer"}
# These keep within the range of all their inputs.
_MERGING = {"Concat", "Mean", "Max", "Min"}
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}
# The weights of an average seldom add up to exactly 1.
_SLACK = 1e-3


class _Range(NamedTuple):
    low: float
    high: float
    # The activations that the values come from.
    endings: frozenset[Ending] = frozenset()

    @property
    def is_probability(self) -> bool:
        return bool(self.endings) and self.low >= -_SLACK and self.high <= 1 + _SLACK


def output_endings(graph: Graph) -> dict[str, Ending]:
    """Each output that holds probabilities: "softmax" if its classes exclude each other, else "sigmoid"."""
    ranges: dict[str, _Range] = {}
    for name in graph.constants:
        if (value := graph.value(name)) is not None and value.size and value.dtype.kind in "fiu":
            ranges[name] = _Range(float(value.min()), float(value.max()))
    _follow(graph.model.graph, ranges)
    return {
        output.name: "softmax" if "softmax" in found.endings else "sigmoid"
        for output in graph.model.graph.output
        if (found := ranges.get(output.name)) and found.is_probability
    }


def _follow(body: onnx.GraphProto, ranges: dict[str, _Range]) -> None:
    """Adds the tensors whose range is known."""
    for node in body.node:
        if node.op_type == "If":
            for branch in subgraphs(node):
                _follow(branch, ranges)
        for place, name in enumerate(node.output):
            if found := _range_of(node, place, ranges):
                ranges[name] = found


def _range_of(node: onnx.NodeProto, place: int, ranges: dict[str, _Range]) -> _Range | None:
    kind, inputs = node.op_type, [ranges.get(name) for name in node.input]
    if kind in _ACTIVATIONS:
        return _Range(0, 1, frozenset({_ACTIVATIONS[kind]}))
    if kind.endswith("Classifier") and place == 1 and _scores_are_probabilities(node):
        return _Range(0, 1, frozenset({"softmax"}))
    if kind in _MOVING or kind in _PICKING or (kind in _ADJUSTING and inputs[0] and inputs[0].is_probability):
        return inputs[0]
    if kind in _MERGING:
        return _spanning(inputs)
    if kind == "If":
        return _spanning([ranges.get(branch.output[place].name) for branch in subgraphs(node)])
    if kind in _ARITHMETIC:
        left, right = inputs
        if left and right and not (kind == "Div" and right.low <= 0 <= right.high):
            corners = list(itertools.starmap(_ARITHMETIC[kind], itertools.product(left[:2], right[:2])))
            return _Range(min(corners), max(corners), left.endings | right.endings)
    return None


def _spanning(parts: Sequence[_Range | None]) -> _Range | None:
    if len(known := [part for part in parts if part]) < len(parts):
        return None
    lows, highs, endings = zip(*known, strict=True)
    return _Range(min(lows), max(highs), frozenset().union(*endings))


def _scores_are_probabilities(classifier: onnx.NodeProto) -> bool:
    """For the classifiers of ai.onnx.ml. A forest's leaves hold shares of the vote, which are never negative."""
    return (
        attribute(classifier, "post_transform") in (b"SOFTMAX", b"SOFTMAX_ZERO", b"LOGISTIC")
        or bool(attribute(classifier, "prob_a"))
        or min(attribute(classifier, "class_weights", [-1])) >= 0
    )

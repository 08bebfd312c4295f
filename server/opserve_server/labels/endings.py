"""Tells what a graph does last to an output, so that its own softmax or sigmoid is not applied again."""

import onnx

from opserve_server.runtime.graph import Graph

_MOVES_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
# Paddle ends each output with a scale by 1, which paddle2onnx 2 writes out.
_NEUTRAL = {"Mul": 1, "Add": 0}


def last_operator(graph: Graph, name: str) -> str:
    """The type of the last node that changes the tensor's values, or "" if there is none."""
    while node := graph.producers.get(name):
        if (unchanged := _passed_on(graph, node)) is None:
            return node.op_type
        name = unchanged
    return ""


def _passed_on(graph: Graph, node: onnx.NodeProto) -> str | None:
    """The input whose values `node` leaves as they are."""
    if node.op_type in _MOVES_VALUES:
        return node.input[0]
    if node.op_type in _NEUTRAL:
        for operand, other in (node.input[:], node.input[::-1]):
            if _is_all(graph, other, _NEUTRAL[node.op_type]):
                return operand
    return None


def _is_all(graph: Graph, name: str, number: int) -> bool:
    while (node := graph.producers.get(name)) and node.op_type in _MOVES_VALUES:
        name = node.input[0]
    value = graph.value(name)
    return value is not None and bool((value == number).all())

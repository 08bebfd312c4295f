"""Recognises `mask[arange(rows), arange(length)]`, which is how transformers 5 spreads an attention mask.

PyTorch exports it as a Gather from the flattened mask at `row * length + column`. That could read any row, so each
part of the index is traced to where it comes from.
"""

from collections.abc import Mapping

import onnx

from opserve_server.runtime.graph import Graph, attribute


def reads_own_rows(graph: Graph, gather: onnx.NodeProto, batch_axes: Mapping[str, int]) -> bool:
    """Whether row r of the Gather's output holds only values from row r of a matrix."""
    flatten, index = _made_by(graph, gather.input[0], "Flatten"), _made_by(graph, gather.input[1], "Add")
    if not (flatten and index) or attribute(gather, "axis", 0) != 0 or attribute(flatten, "axis", 1) != 2:
        return False
    matrix = flatten.input[0]
    if batch_axes.get(matrix) != 0 or len(graph.shape(matrix) or ()) != 2:
        return False
    columns, starts = index.input
    if not (product := _made_by(graph, starts, "Mul")):
        return False
    rows, stride = product.input
    down, across = graph.shape(rows), graph.shape(columns)
    if not (down and across and len(down) == len(across) and (down[0], across[0]) == (-1, 1)):
        return False
    if (counted := _counted(graph, rows)) is None or counted not in batch_axes.items():
        return False
    return _size(graph, stride) == _counted(graph, columns) == (matrix, 1)


def _counted(graph: Graph, name: str) -> tuple[str, int] | None:
    """The tensor and axis whose places `name` counts, from 0 and in order."""
    while unsqueeze := _made_by(graph, name, "Unsqueeze"):
        name = unsqueeze.input[0]
    count = _made_by(graph, name, "Range")
    if count and (_number(graph, count.input[0]), _number(graph, count.input[2])) == (0, 1):
        return _size(graph, count.input[1])
    return None


def _size(graph: Graph, name: str) -> tuple[str, int] | None:
    """The tensor and axis whose size `name` is."""
    if (cast := _made_by(graph, name, "Cast")) and attribute(cast, "to") == onnx.TensorProto.INT64:
        name = cast.input[0]
    if (pick := _made_by(graph, name, "Gather")) and (shape := _made_by(graph, pick.input[0], "Shape")):
        axis = _number(graph, pick.input[1])
        return None if axis is None or shape.attribute else (shape.input[0], axis)
    return None


def _number(graph: Graph, name: str) -> int | None:
    value = graph.value(name)
    return value.item() if value is not None and value.size == 1 and value.ndim <= 1 else None


def _made_by(graph: Graph, name: str, kind: str) -> onnx.NodeProto | None:
    node = graph.producers.get(name)
    return node if node and node.op_type == kind else None

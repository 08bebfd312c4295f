"""Finds the embedding tables that a model's inputs index, and so the ids and lengths that it can take.

The runtime does not check these for us: a negative id wraps around, and on CUDA an id past the
table reads zeros or other memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from opserve_protos.dtypes import Array
from opserve_server.runtime.graph import Graph, attribute

# Operators that move the values of their first input, and leave them as they are.
_MOVERS = {"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Tile"}
_FUSED = ("EmbedLayerNormalization", "QEmbedLayerNormalization")
# In the fused operators: the position of each input of ids, and of its table.
_FUSED_TABLES = {0: 2, 1: 4, 8: 3}
_FUSED_POSITIONS = 3


@dataclass(frozen=True)
class IdRange:
    """The values of an input, or of one stretch of it along an axis, index a table of `rows` rows."""

    rows: int
    axis: int | None = None
    stretch: tuple[int, int] = (0, 0)

    def first_outside(self, ids: Array) -> tuple[int, ...] | None:
        if not ids.size or (self.axis is None and ids.min() >= 0 and ids.max() < self.rows):
            return None
        # The graph casts a float towards zero.
        outside = ~((ids > -1) & (ids < self.rows))
        if self.axis is not None:
            covered = np.zeros(ids.shape, bool)
            np.moveaxis(covered, self.axis, 0)[slice(*self.stretch)] = True
            outside &= covered
        if not outside.any():
            return None
        return tuple(map(int, np.unravel_index(outside.argmax(), ids.shape)))


def id_ranges(graph: Graph, name: str) -> list[IdRange]:
    """What the tables indexed by the input `name` allow."""
    rows = min(_tables_indexed_by(graph, name), default=None)
    ranges = [] if rows is None else [IdRange(rows)]
    # Recommenders pack several features in one input, and give each column its own table.
    recast = [node.output[0] for node in graph.consumers.get(name, ()) if node.op_type == "Cast"]
    for node, whole in graph.readers([name, *recast]):
        for output, axis, stretch in _stretches(graph, node) if node.input[0] == whole else ():
            ranges += [IdRange(rows, axis, stretch) for rows in set(_tables_indexed_by(graph, output))]
    return ranges


def position_limit(graph: Graph) -> int | None:
    """The longest sequence that the model's table of positions covers, if it has one."""
    limits = []
    for node in graph.nodes:
        if node.op_type in _FUSED:
            limits.append(_rows(graph, node.input[_FUSED_POSITIONS], 0))
        elif node.op_type == "Gather" and len(_table_shape(graph, node.input[0]) or ()) == 2:
            rows, first = _rows(graph, node.input[0], 0), _first_position(graph, node.input[1])
            if rows and first is not None and attribute(node, "axis", 0) == 0:
                limits.append(rows - first)
    return min(filter(None, limits), default=None)


def _tables_indexed_by(graph: Graph, name: str) -> Iterator[int]:
    for node in graph.consumers.get(name, ()):
        rows = []
        if (node.op_type in _MOVERS and node.input[0] == name) or node.op_type == "Concat":
            yield from _tables_indexed_by(graph, node.output[0])
        elif node.op_type in ("Gather", "GatherBlockQuantized") and node.input[1] == name:
            rows = [_rows(graph, node.input[0], attribute(node, "axis", attribute(node, "gather_axis", 0)))]
        elif node.op_type in _FUSED:
            places = {ids: table for ids, table in _FUSED_TABLES.items() if node.input[ids : ids + 1] == [name]}
            rows = [_rows(graph, node.input[table], 0) for table in places.values()]
        yield from filter(None, rows)


def _stretches(graph: Graph, node: onnx.NodeProto) -> Iterator[tuple[str, int, tuple[int, int]]]:
    """For a node that cuts up its first input: each output, the axis, and the stretch that it takes."""
    arguments = [graph.value(name) for name in node.input[1:]]
    if any(argument is None for argument in arguments):
        return
    values = [argument.ravel().tolist() for argument in arguments if argument is not None]
    axis = attribute(node, "axis", 0)
    if node.op_type == "Gather":
        for index in values[0]:
            yield node.output[0], axis, (index, index + 1 or np.iinfo(np.int64).max)
    elif node.op_type == "Slice" and len(values) > 2 and len(values[0]) == 1 and values[3:] in ([], [[1]]):
        yield node.output[0], values[2][0], (values[0][0], values[1][0])
    elif node.op_type == "Split":
        sizes = values[0] if values else attribute(node, "split")
        if not sizes and (shape := graph.shape(node.input[0])) and shape[axis] > 0:
            sizes = [-(-shape[axis] // len(node.output))] * len(node.output)
        start = 0
        for output, size in zip(node.output, sizes or (), strict=False):
            yield output, axis, (start, start := start + size)


def _rows(graph: Graph, table: str, axis: int) -> int | None:
    shape = _table_shape(graph, table)
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else None


def _table_shape(graph: Graph, name: str) -> tuple[int, ...] | None:
    """The shape of a stored table, seen through what tied and quantised weights put in front of it."""
    if name in graph.constants:
        return graph.shape(name)
    node = graph.producers.get(name)
    if node is None or node.op_type not in ("Transpose", "Cast", "Identity", "DequantizeLinear"):
        return None
    shape = _table_shape(graph, node.input[0])
    if shape and node.op_type == "Transpose":
        return tuple(shape[axis] for axis in attribute(node, "perm", range(len(shape))[::-1]))
    return shape


def _first_position(graph: Graph, name: str) -> int | None:
    """If the tensor `name` counts positions along a sequence, the number that it starts from."""
    node = graph.producers.get(name)
    if node is None or not graph.follows_inputs(name):
        return None
    if node.op_type in _MOVERS:
        return _first_position(graph, node.input[0])
    if node.op_type == "Slice":
        # BERT cuts a stored 0, 1, 2, ... to the length of the sequence.
        if node.input[0] not in graph.constants:
            return _first_position(graph, node.input[0])
        stored = graph.value(node.input[0])
        counts = stored is not None and stored.size > 1 and bool((np.diff(stored.ravel()) == 1).all())
        return int(stored.flat[0]) if stored is not None and counts else None
    if node.op_type == "Range":
        start = graph.value(node.input[0])
        # One that starts further on, as after a cache, may still start at 0.
        return 0 if start is None else int(start.item())
    if node.op_type == "CumSum":
        return 1
    # RoBERTa counts the tokens that are not padding, masks the count, and adds an offset.
    first = _first_position(graph, node.input[0]) if node.op_type in ("Add", "Mul") else None
    if first is None or node.op_type == "Mul":
        return first
    offset = graph.value(node.input[1])
    return first + int(offset.item()) if offset is not None and offset.size == 1 else None

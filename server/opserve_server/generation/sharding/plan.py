"""Decides how a decoder is divided, and checks every shape on the way. It reads no weights.

A layer's attention and its MLP each open with projections that are divided by columns, and close with one that is
divided by rows. In between, a rank needs nothing from the others. The closing projection's results are summed.
Each expert of a mixture is divided as an MLP is, so the ranks have equal work whichever experts are chosen.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NoReturn

import onnx
from onnx.external_data_helper import ExternalDataInfo

from opserve_protos.wording import counted, shown
from opserve_server.base.errors import StartupError
from opserve_server.generation.decoder import attention_nodes
from opserve_server.generation.sharding.layout import Cut, Layout, Units, length
from opserve_server.runtime.graph import Graph, Shape, attribute, node_label, upstream

_PROJECTIONS = ("MatMul", "MatMulNBits")
_ELEMENTWISE = {"Add", "Mul", "Pow", "Cast", "Sigmoid", "Tanh", "Relu", "Gelu", "FastGelu", "QuickGelu"}
_WITHIN_A_HEAD = ("Cast", "SimplifiedLayerNormalization")
# GroupQueryAttention's bias, sinks and cache scales.
_EXTRAS_BY_HEAD = slice(10, 14)
# For each operator that runs experts: the places of its opening and its closing weights, each followed by any scales.
_EXPERTS = {"MoE": ((2,), (4,)), "QMoE": ((2, 3), (5, 6))}


class Plan:
    """Holds for any rank of `size`. A node goes by the name of its first output. Raises StartupError."""

    def __init__(self, graph: Graph, size: int, head_size: int) -> None:
        self.graph, self.size = graph, size
        self.cuts: dict[str, Cut] = {}
        # The values of which each rank computes one term.
        self.sums: set[str] = set()
        # What the choice of experts is made from. Every rank makes that choice for itself.
        self.routing: set[str] = set()
        # The sizes that differ on a rank: in nodes' attributes, and in their second inputs.
        self.attributes: dict[str, dict[str, Layout]] = {}
        self.arguments: dict[str, Sequence[int | Layout]] = {}
        # For each tensor that is divided along its last axis, how each node that reads it wants it.
        self._wanted: dict[str, dict[str, Layout]] = defaultdict(dict)
        self._purpose: dict[str, str] = {}

        # The runtime would refuse these itself, but here it is not the one that reads them.
        for file in map(PurePath, graph.weight_files()):
            if file.is_absolute() or ".." in file.parts:
                self.refuse(f"its weights file {shown(str(file))} lies outside its folder")
        attention = attention_nodes(graph)
        self.float_type = graph.types[attention[0].input[3]].tensor_type.elem_type
        if self.float_type not in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
            self.refuse(
                f"its cache is {onnx.helper.tensor_dtype_to_np_dtype(self.float_type)}; expected float32 or float16"
            )
        self.heads: Layout = (Units(attribute(attention[0], "kv_num_heads"), 1),)
        for node in graph.nodes:
            if node.op_type in _EXPERTS:
                self._divide_experts(node)
        for node in attention:
            self._divide_attention(node, head_size)
        for node in graph.nodes:
            if self._is_projection(node) and self._closes_an_mlp(node):
                self._divide_mlp(node)
        for node in reversed(graph.model.graph.node):
            if any(name in self._wanted for name in node.output) and node.output[0] not in self.attributes:
                self._divide(node)
        self._check_readers()

    def refuse(self, reason: str) -> NoReturn:
        name = self.graph.path.name
        raise StartupError(f"tensor_parallel_size is {self.size}, but {name} cannot be sharded: {reason}")

    def _divide_attention(self, node: onnx.NodeProto, head_size: int) -> None:
        heads, kv_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
        purpose = f"{counted(heads, 'attention head')} and {counted(kv_heads, 'key-value head')} of size {head_size}"
        if heads % kv_heads:
            self.refuse(f"it has {purpose}, and the first count is not a multiple of the second")
        if self.size > kv_heads:
            self.refuse(f"it has {purpose}, and each rank needs a key-value head; {_sizes_up_to(kv_heads)}")
        for name in node.input[3:5]:
            if (shape := self.graph.shape(name)) and shape[1] not in (-1, kv_heads):
                expected = [shape[0], kv_heads, *shape[2:]]
                self.refuse(f"the cache {shown(name)} has shape {list(shape)}; expected {expected}, for {purpose}")
        if any(node.input[_EXTRAS_BY_HEAD]):
            self.refuse(f"the {node_label(node)} has a bias, sinks or a quantised cache")
        group = heads // kv_heads
        self.attributes[node.output[0]] = {"num_heads": (Units(kv_heads, group),), "kv_num_heads": self.heads}
        queries, keys = (Units(kv_heads, group * head_size),), (Units(kv_heads, head_size),)
        layouts = [queries, keys, keys] if node.input[1] else [queries + keys + keys]
        for name, layout in zip(node.input, layouts, strict=False):
            self._want(name, layout, node, purpose)
        for reader in self.graph.consumers.get(node.output[0], ()):
            self._close(reader, queries, purpose)

    def _closes_an_mlp(self, node: onnx.NodeProto) -> bool:
        before = self.graph.producers.get(node.input[0])
        return before is not None and before.op_type in _ELEMENTWISE and self._follows_projections(node.input[0])

    def _follows_projections(self, name: str) -> bool:
        """Whether only elementwise steps lie between projections and this tensor."""
        node = self.graph.producers.get(name)
        if node is not None and (node.op_type in _ELEMENTWISE or node.op_type == "Split"):
            return all(self._follows_projections(read) for read in node.input if read not in self.graph.constants)
        return node is not None and self._is_projection(node) and name not in self.sums

    def _divide_mlp(self, closing: onnx.NodeProto) -> None:
        stored = attribute(closing, "K") or self.graph.constants[closing.input[1]].dims[0]
        width = self._width(closing.input[0]) or stored
        grain = math.gcd(_row_grain(closing), width)
        if width < self.size * grain:
            self.refuse(f"its MLP is {width} wide, in units of {grain}; {_sizes_up_to(width // grain)}")
        purpose = f"the MLP of width {width} that ends in {shown(closing.input[1])}"
        self._close(closing, (Units(width // grain, grain),), purpose)

    def _divide_experts(self, node: onnx.NodeProto) -> None:
        opening, closing = _EXPERTS[node.op_type]
        quantised = node.op_type == "QMoE"
        block, bits = attribute(node, "block_size", 0), attribute(node, "expert_weight_bits", 4)
        weights = {place: name for place, name in enumerate(node.input) if name and place > 1}
        is_plain = weights.keys() == {*opening, *closing} and attribute(node, "swiglu_fusion") == 1
        if quantised:
            is_plain &= block > 0 and bits in (4, 8) and attribute(node, "weights_prepacked") == 0
        shape = self.graph.shape(weights.get(opening[0], "")) or ()
        if not is_plain or len(shape) != 3 or weights.values() - self.graph.constants.keys():
            self.refuse(f"the {node_label(node)} does not store its experts as `opserve convert` does")
        # How many values lie behind each entry along a row, of a weight and of its scales.
        packings, grain = ((8 // bits, block), block) if quantised else ((1,), 1)
        experts, width, hidden = shape[0], shape[1] // 2, self._width(node.input[0]) or shape[2] * packings[0]
        purpose = f"{counted(experts, 'expert')} of width {width}" + (f" in blocks of {block}" if quantised else "")
        units, kv_heads = width // grain, length(self.heads)
        if (most := math.gcd(units, kv_heads)) % self.size:
            self.refuse(
                f"it has {counted(kv_heads, 'key-value head')} and {purpose}, and each rank needs an equal share of "
                f"the heads and of that width; {_sizes_dividing(most)}"
            )
        for first, second, packing in zip(opening, closing, packings, strict=True):
            # The gate's rows and the up projection's alternate.
            by_rows = Cut((experts, 2 * width, hidden // packing), 1, (Units(units, 2 * grain),))
            by_columns = Cut((experts, hidden, width // packing), 2, (Units(units, grain // packing),))
            self._cut(weights[first], node, by_rows, purpose)
            self._cut(weights[second], node, by_columns, purpose)
        self.sums.add(node.output[0])
        self.routing |= upstream(
            self.graph.nodes, node.input[1:2], lambda step: step.input[1:] if self._is_projection(step) else step.input
        )

    def _close(self, node: onnx.NodeProto, layout: Layout, purpose: str) -> None:
        if not self._is_projection(node):
            self._refuse_node(node)
        self.sums.add(node.output[0])
        self._want(node.input[0], layout, node, purpose)
        self._cut_projection(node, layout, purpose, by_rows=True)

    def _divide(self, node: onnx.NodeProto) -> None:
        """Have a node give only a rank's share of its outputs."""
        if not all(name in self._wanted for name in node.output):
            self._refuse_node(node)
        layouts = [next(iter(self._wanted[name].values())) for name in node.output]
        layout, purpose = layouts[0], self._purpose[node.output[0]]
        if self._is_projection(node):
            self._cut_projection(node, layout, purpose, by_rows=False)
        elif node.op_type in _ELEMENTWISE:
            for name in node.input:
                if name not in self.graph.constants:
                    self._want(name, layout, node, purpose)
                elif (shape := self.graph.shape(name)) and shape[-1] != 1:
                    self._cut(name, node, Cut((*shape[:-1], length(layout)), len(shape) - 1, layout), purpose)
        elif node.op_type == "Split" and self._splits_into(node, layouts):
            if node.input[1:]:
                self.arguments[node.output[0]] = layouts
            self._want(node.input[0], sum(layouts, ()), node, purpose)
        elif node.op_type == "RotaryEmbedding" and len(layout) == 1:
            if heads := attribute(node, "num_heads"):
                self.attributes[node.output[0]] = {"num_heads": (Units(layout[0].number, heads // layout[0].number),)}
            self._want(node.input[0], layout, node, purpose)
        elif reshape := self._norm_by_head(node, layout):
            self.arguments[node.output[0]] = (0, -1, layout)
            self._want(reshape.input[0], layout, reshape, purpose)
        else:
            self._refuse_node(node)

    def _splits_into(self, node: onnx.NodeProto, layouts: Sequence[Layout]) -> bool:
        if attribute(node, "axis") not in (-1, 2) or attribute(node, "split"):
            return False
        return self._argument(node) == list(map(length, layouts)) if node.input[1:] else len(set(layouts)) == 1

    def _norm_by_head(self, last: onnx.NodeProto, layout: Layout) -> onnx.NodeProto | None:
        """If `last` ends a norm over each head, which lies between two Reshapes, the one that begins it."""
        if last.op_type != "Reshape" or self._argument(last) != [0, -1, length(layout)]:
            return None
        node: onnx.NodeProto | None = last
        while node and len(self.graph.consumers[node.input[0]]) == 1:
            node = self.graph.producers.get(node.input[0])
            if node and node.op_type not in _WITHIN_A_HEAD:
                *outer, size = self._argument(node) or [1]
                return node if node.op_type == "Reshape" and outer == [0, -1] and layout[0].width % size == 0 else None
        return None

    def _cut_projection(self, node: onnx.NodeProto, layout: Layout, purpose: str, *, by_rows: bool) -> None:
        weight, quantised = node.input[1], node.op_type == "MatMulNBits"
        stored = (attribute(node, "K"), attribute(node, "N")) if quantised else self.graph.shape(weight) or (1,)
        if by_rows:
            rows, columns = length(layout), self._width(node.output[0]) or stored[-1]
        else:
            rows, columns = self._width(node.input[0]) or stored[0], length(layout)
        if not quantised:
            self._cut(weight, node, Cut((rows, columns), 0 if by_rows else 1, layout), purpose)
            return

        if any(node.input[4:]) or attribute(node, "weight_prepacked"):
            self.refuse(f"the {node_label(node)} has reordered or prepacked weights, or a bias of its own")
        block, bits = attribute(node, "block_size"), attribute(node, "bits", 4)
        if by_rows and any(units.width % _row_grain(node) for units in layout):
            self.refuse(
                f"the {node_label(node)} is quantised {_row_grain(node)} rows at a time, which does not suit "
                f"{purpose}; export it with smaller blocks, or unquantised"
            )
        self.attributes[node.output[0]] = {"K" if by_rows else "N": layout}
        # The weights, the scales and the zero points each have a row for each of the projection's columns.
        for place, name in enumerate(node.input[1:4]):
            if name in self.graph.constants:
                packed = place == 2 and self.graph.constants[name].data_type == onnx.TensorProto.UINT8
                covered = block * (8 // bits if packed else 1)
                shape = (columns, -(-rows // covered), *([] if place else [block * bits // 8]))
                blocks = tuple(Units(number, width // covered) for number, width in layout)
                cut = Cut(shape, 1, blocks) if by_rows else Cut(shape, 0, layout)
                self._cut(name, node, cut, purpose, may_be_flat=place > 0)
            elif name:
                self._refuse_node(node)

    def _cut(self, name: str, reader: onnx.NodeProto, cut: Cut, purpose: str, *, may_be_flat: bool = False) -> None:
        shape = self.graph.shape(name) or ()
        if shape != cut.shape and not (may_be_flat and shape == (math.prod(cut.shape),)):
            self.refuse(f"the weight {shown(name)} has shape {list(shape)}; expected {list(cut.shape)}, for {purpose}")
        tensor = self.graph.constants[name]
        if (stored := ExternalDataInfo(tensor).length) not in (None, stored_bytes(tensor)):
            self.refuse(
                f"the weight {shown(name)} has {stored} bytes; its shape, {list(shape)}, needs {stored_bytes(tensor)}"
            )
        if self.cuts.setdefault(name, cut) != cut or name in self.graph.producers:
            self._refuse_node(reader)
        self._wanted[name][reader.output[0]] = cut.layout

    def _want(self, name: str, layout: Layout, reader: onnx.NodeProto, purpose: str) -> None:
        if name not in self.graph.producers or name in self.graph.constants or name in self.sums:
            self._refuse_node(reader)
        self._wanted[name][reader.output[0]] = layout
        self._purpose[name] = purpose

    def _check_readers(self) -> None:
        """A node that took a share for the whole would give wrong answers."""
        for name, wanted in self._wanted.items():
            for reader in self.graph.consumers[name]:
                if reader.output[0] not in wanted or len(set(wanted.values())) > 1:
                    self._refuse_node(reader)

    def _is_projection(self, node: onnx.NodeProto) -> bool:
        return node.op_type in _PROJECTIONS and node.input[1] in self.graph.constants

    def _width(self, name: str) -> int:
        """0 if the graph does not say."""
        shape: Shape = self.graph.shape(name) or (0,)
        return max(shape[-1], 0)

    def _argument(self, node: onnx.NodeProto) -> list[int]:
        value = self.graph.value(node.input[1]) if node.input[1:] else None
        return [] if value is None else value.ravel().tolist()

    def _refuse_node(self, node: onnx.NodeProto) -> NoReturn:
        self.refuse(f"the {node_label(node)} cannot work on one rank's share of a layer")


def stored_bytes(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _row_grain(node: onnx.NodeProto) -> int:
    """How many of a projection's rows have to stay together."""
    if node.op_type != "MatMulNBits":
        return 1
    # Several blocks' zero points may share a byte.
    return int(attribute(node, "block_size") * (8 // attribute(node, "bits", 4) if any(node.input[3:4]) else 1))


def _sizes_up_to(units: int) -> str:
    if units == 1:
        return "the only size that would work is 1"
    return f"the sizes that would work are 1 to {units}, of which {_divisors(units)} give equal shares"


def _sizes_dividing(units: int) -> str:
    return _sizes_up_to(1) if units == 1 else f"the sizes that would work are {_divisors(units)}"


def _divisors(number: int) -> str:
    smaller = (str(size) for size in range(1, number) if number % size == 0)
    return f"{', '.join(smaller)} and {number}"

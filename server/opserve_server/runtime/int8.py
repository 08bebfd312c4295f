"""Rewrites a graph's products with constant weights to run in 8 bits.

The usual dynamic quantisation takes one scale from a whole tensor, so a row's answer depends on its
neighbours. Here each row of activations has its own scale, and each column of weights.
"""

from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from opserve_protos.dtypes import Array
from opserve_server.base.errors import StartupError
from opserve_server.runtime.graph import all_nodes, attribute

_MICROSOFT = "com.microsoft"
_NORMALISERS = ("Normalization", "Scaler", "Conv")
_MAX_UNEVENNESS = 10
_FIRST_OPSET_WITH_QUANTIZE = 10
_FIRST_OPSET_WITH_AXES_INPUT = 18


def to_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes `model`, and returns it. Raises StartupError if there is nothing to gain."""
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    rewrite = _Rewrite(model.graph, opset)
    for node in model.graph.node:
        rewrite.add(node)
    if not rewrite.replaced:
        raise StartupError(
            "it has no MatMul or Gemm that can run in 8 bits: each needs constant float32 weights that are not also "
            "inputs of the graph and, if it reads a caller's features, rows of like size"
        )
    if opset < _FIRST_OPSET_WITH_QUANTIZE:
        raise StartupError(f"it has opset {opset}; export it with {_FIRST_OPSET_WITH_QUANTIZE} or later")
    rewrite.finish()
    if all(entry.domain != _MICROSOFT for entry in model.opset_import):
        model.opset_import.add(domain=_MICROSOFT, version=1)
    return model


class _Rewrite:
    def __init__(self, graph: onnx.GraphProto, opset: int) -> None:
        self._graph, self._opset = graph, opset
        # An initializer that is also an input can be overridden, so it is not a constant.
        self._features = {
            value.name for value in graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        }
        stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in self._features}
        stored |= {node.output[0]: attribute(node, "value") for node in graph.node if node.op_type == "Constant"}
        self._weights = {
            name: tensor
            for name, tensor in stored.items()
            if tensor and tensor.data_type == tensor.FLOAT and len(tensor.dims) == 2 and all(tensor.dims)
        }
        self._nodes = onnx.GraphProto().node
        # Products that share an input, as query, key and value do, share its quantised form.
        self._quantised: dict[str, tuple[str, str]] = {}
        self.replaced: set[str] = set()
        self._step = self._constant(np.float32(1 / 127))
        self._zero = self._constant(np.uint8(128))
        self._tiny = self._constant(np.float32(1e-30))

    def add(self, node: onnx.NodeProto) -> None:
        product = node.op_type == "MatMul" or (
            node.op_type == "Gemm" and not attribute(node, "transA") and attribute(node, "beta", 1) == 1
        )
        reads_features = not self._features.isdisjoint(node.input)
        if reads_features and not product and not node.op_type.endswith(_NORMALISERS):
            self._features.update(node.output)
        if not product or node.input[1] not in self._weights:
            self._nodes.append(node)
            return
        weight = numpy_helper.to_array(self._weights[node.input[1]]) * np.float32(attribute(node, "alpha", 1))
        weight = weight.T if attribute(node, "transB") else weight
        if reads_features and not _has_even_rows(weight):
            self._nodes.append(node)
            return
        self.replaced.add(node.input[1])
        integers, column_scales = _by_column(weight)
        rows, row_scales = self._by_row(node.input[0])
        operands = (rows, self._constant(integers), self._step, self._constant(column_scales), self._zero)
        self._node("Mul", self._node("MatMulIntegerToFloat", *operands, domain=_MICROSOFT), row_scales)
        for bias in filter(None, node.input[2:]):
            self._node("Add", self._nodes[-1].output[0], bias)
        self._nodes[-1].output[0] = node.output[0]

    def finish(self) -> None:
        graph = self._graph
        del graph.node[:]
        graph.node.extend(self._nodes)
        read = {name for node in all_nodes(graph) for name in node.input} | {value.name for value in graph.output}
        unused = self.replaced - read
        for place in reversed(range(len(graph.node))):
            if not unused.isdisjoint(graph.node[place].output):
                del graph.node[place]
        for place in reversed(range(len(graph.initializer))):
            if graph.initializer[place].name in unused:
                del graph.initializer[place]

    def _by_row(self, name: str) -> tuple[str, str]:
        """The rows as uint8 around 128, and each one's largest magnitude."""
        if name not in self._quantised:
            sizes = self._node("Abs", name)
            if self._opset < _FIRST_OPSET_WITH_AXES_INPUT:
                largest = self._node("ReduceMax", sizes, axes=[-1])
            else:
                largest = self._node("ReduceMax", sizes, self._constant(np.array([-1])))
            scales = self._node("Add", largest, self._tiny)
            rows = self._node("QuantizeLinear", self._node("Div", name, scales), self._step, self._zero)
            self._quantised[name] = rows, scales
        return self._quantised[name]

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"opserve.int8.{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(kind, inputs, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        name = f"opserve.int8.constant.{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _has_even_rows(weight: Array) -> bool:
    """Uneven rows suggest features on different scales, such as an income and a rate, which cannot share 8 bits."""
    sizes = np.linalg.norm(weight, axis=1)
    return bool(sizes.max() <= _MAX_UNEVENNESS * sizes.min())


def _by_column(weight: Array) -> tuple[Array, Array]:
    scales = np.maximum(np.abs(weight).max(0) / 127, np.float32(1e-30))
    return np.rint(weight / scales).astype(np.int8), scales

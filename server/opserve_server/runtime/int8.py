"""Rewrites a graph's products with constant weights to run in 8 bits.

The usual dynamic quantisation takes one scale from a whole tensor, so a row's answer depends on its
neighbours. Here each row of activations has its own scale, and each column of weights.
"""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from opserve_protos.dtypes import Array
from opserve_server.base.errors import StartupError
from opserve_server.runtime.graph import all_nodes, attribute
from opserve_server.runtime.weights import load_external

_MICROSOFT = "com.microsoft"
_NORMALISERS = ("Normalization", "Scaler", "Conv")
_MAX_UNEVENNESS = 10
# A product with this many columns to a row can afford one more pass over its input.
_WIDE = 4
_TINY = np.float32(1e-30)
_FIRST_OPSET_WITH_QUANTIZE = 10
_FIRST_OPSET_WITH_AXES_INPUT = 18


def to_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes `model`, and returns it. Raises StartupError if there is nothing to gain."""
    graph = model.graph
    features = {value.name for value in graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    rewrite = _Rewrite(model, takes_floats=bool(features))
    # An initializer that is also an input can be overridden, so it is not a constant.
    stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in features}
    stored |= {node.output[0]: attribute(node, "value") for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        product = node.op_type == "MatMul" or (
            node.op_type == "Gemm" and not attribute(node, "transA") and attribute(node, "beta", 1) == 1
        )
        reads_features = not features.isdisjoint(node.input)
        if reads_features and not product and not node.op_type.endswith(_NORMALISERS):
            features.update(node.output)
        weight = _weight_of(node, stored.get(node.input[1])) if product else None
        if weight is None or (reads_features and not _has_even_rows(weight)):
            rewrite.keep(node)
        else:
            rewrite.replace(node, weight, *filter(None, node.input[2:]))
    if not rewrite.replaced:
        raise StartupError(
            "it has no MatMul or Gemm that can run in 8 bits: each needs constant float32 weights that are not also "
            "inputs of the graph and, if it reads a caller's features, rows of like size"
        )
    if rewrite.opset < _FIRST_OPSET_WITH_QUANTIZE:
        raise StartupError(f"it has opset {rewrite.opset}; export it with {_FIRST_OPSET_WITH_QUANTIZE} or later")
    rewrite.finish()
    return model


def has_8_bit_blocks(node: onnx.NodeProto) -> bool:
    """Whether it is a product as `opserve convert --quantize int8` stores one."""
    return node.op_type == "MatMulNBits" and attribute(node, "bits") == 8 and not any(node.input[3:])


def blocks_to_int8(model: onnx.ModelProto, folder: Path) -> None:
    """Changes the products that have 8-bit blocks, which past a few rows are slower than fp32."""
    rewrite = _Rewrite(model, takes_floats=False)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if has_8_bit_blocks(node) and stored[node.input[2]].data_type == onnx.TensorProto.FLOAT:
            blocks, scales = (
                numpy_helper.to_array(load_external(copy.copy(stored[name]), folder)) for name in node.input[1:3]
            )
            columns = np.subtract(blocks, 128, dtype=np.float32)
            columns *= scales.reshape(len(blocks), -1, 1)
            rewrite.replace(node, columns.reshape(len(blocks), -1)[:, : attribute(node, "K")].T)
        else:
            rewrite.keep(node)
    rewrite.finish()


class _Rewrite:
    """Is given each node of a graph in turn, to keep or to replace."""

    def __init__(self, model: onnx.ModelProto, *, takes_floats: bool) -> None:
        self._model, self._graph, self._takes_floats = model, model.graph, takes_floats
        self.opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        self._nodes = onnx.GraphProto().node
        self._never_negative = {node.output[0] for node in model.graph.node if node.op_type == "Relu"}
        # Products that share an input, as query, key and value do, share its quantised form.
        self._quantised: dict[str, tuple[str, str, str, str]] = {}
        self.replaced: set[str] = set()

    def keep(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)

    def replace(self, node: onnx.NodeProto, weight: Array, bias: str | None = None) -> None:
        self.replaced.update(node.input[1:])
        name = node.input[0]
        signed = name not in self._never_negative
        if weight.shape[1] >= _WIDE * weight.shape[0]:
            name, weight = self._evened(name, weight)
        if name not in self._quantised:
            self._quantised[name] = self._by_row(name, signed=signed)
        rows, step, zero, row_scales = self._quantised[name]
        integers, column_scales = map(self._constant, _by_column(weight))
        product = self._node("MatMulIntegerToFloat", rows, integers, step, column_scales, zero, domain=_MICROSOFT)
        scaled = self._node("Mul", product, row_scales)
        if bias:
            self._node("Add", scaled, bias)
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
        if all(entry.domain != _MICROSOFT for entry in self._model.opset_import):
            self._model.opset_import.add(domain=_MICROSOFT, version=1)

    def _evened(self, name: str, weight: Array) -> tuple[str, Array]:
        """Training gives small weights to a feature that is always large, and that would take the others' bits."""
        sizes = np.maximum(np.sqrt(np.einsum("kn,kn->k", weight, weight)), _TINY)
        sizes /= sizes.max()
        return self._node("Mul", name, self._constant(sizes)), weight / sizes[:, np.newaxis]

    def _by_row(self, name: str, *, signed: bool) -> tuple[str, str, str, str]:
        """The rows as uint8, with their step and their zero, and each one's largest magnitude."""
        step = self._constant(np.float32(1 / 127 if signed else 1 / 255))
        zero = self._constant(np.uint8(128 if signed else 0))
        sizes = self._node("Abs", name) if signed else name
        largest = self._reduced("ReduceMax", sizes)
        if self._takes_floats:
            # ReduceMax passes over a NaN, and the row's answer would then look sound.
            nothing = self._node("Mul", self._reduced("ReduceMean", sizes), self._constant(np.float32(0)))
            largest = self._node("Add", largest, nothing)
        # A row of zeros becomes any integers at all, and their product is then multiplied by zero.
        return self._node("QuantizeLinear", self._node("Div", name, largest), step, zero), step, zero, largest

    def _reduced(self, kind: str, name: str) -> str:
        if self.opset < _FIRST_OPSET_WITH_AXES_INPUT:
            return self._node(kind, name, axes=[-1])
        return self._node(kind, name, self._constant(np.array([-1])))

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"opserve.int8.{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(kind, inputs, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        name = f"opserve.int8.constant.{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _weight_of(node: onnx.NodeProto, tensor: onnx.TensorProto | None) -> Array | None:
    if not tensor or tensor.data_type != tensor.FLOAT or len(tensor.dims) != 2 or not all(tensor.dims):
        return None
    weight: Array = numpy_helper.to_array(tensor) * np.float32(attribute(node, "alpha", 1))
    return weight.T if attribute(node, "transB") else weight


def _has_even_rows(weight: Array) -> bool:
    """Uneven rows suggest features on different scales, such as an income and a rate, which cannot share 8 bits."""
    sizes = np.linalg.norm(weight, axis=1)
    return bool(sizes.max() <= _MAX_UNEVENNESS * sizes.min())


def _by_column(weight: Array) -> tuple[Array, Array]:
    """Without VNNI, the fast kernel adds the products of rows 2n and 2n + 1 in 16 bits, and saturates.

    An activation is at most 255, so that cannot happen while the two weights add up to at most 128.
    """
    pairs = weight[:-1:2] + weight[1::2]
    largest = np.maximum(np.abs(weight).max(0), np.abs(pairs).max(0, initial=0))
    scales = np.maximum(largest / 127, _TINY)
    return np.rint(weight / scales).astype(np.int8), scales

"""Follows the batch axis through a graph, to show that no row's values can reach another row.

This catches mixing that only some data would reveal, such as a scale taken from the largest value
in a batch. Mixing that any data reveals is left to the probe. An operator not listed here counts
as mixing.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx

from opserve_server.runtime.batching.mask_indexing import reads_own_rows
from opserve_server.runtime.graph import Graph, attribute, names_read, node_label


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTWISE = _names("""
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BiasGelu Binarizer BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast CastLike CategoryMapper Ceil Celu Clip Cos Cosh DequantizeLinear Div Dropout Elu Equal Erf
    Exp Expand FastGelu Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LabelEncoder LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu QLinearAdd
    QLinearMul QLinearSigmoid QuantizeLinear QuickGelu Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
""")
# These treat each entry of the first axis by itself.
_PER_ROW = _names("""
    ArrayFeatureExtractor Attention AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace
    EmbedLayerNormalization FeatureVectorizer Flatten GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample
    GroupNormalization Imputer InstanceNormalization LinearClassifier LinearRegressor LpPool LRN MatMulNBits
    MaxPool MultiHeadAttention Normalizer OneHot OneHotEncoder Pad QLinearConv QLinearGlobalAveragePool Resize
    RotaryEmbedding Scaler SkipLayerNormalization SkipSimplifiedLayerNormalization SpaceToDepth SVMClassifier
    SVMRegressor Tile TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor Upsample ZipMap
""")
# These work along one axis, given here with its default, and keep the rank.
_ALONG_AXIS = {"Concat": 0, "Split": 0, "GatherElements": 0} | dict.fromkeys(
    _names("Softmax LogSoftmax Hardmax TopK LpNormalization"), -1
)
_NORMS = _names("LayerNormalization SimplifiedLayerNormalization RMSNormalization")
_PRODUCTS = _names("MatMul MatMulInteger MatMulIntegerToFloat QLinearMatMul")


class RowsMayMix(Exception):
    """The argument says where."""


def batch_axes(graph: Graph, batched_inputs: Collection[str]) -> dict[str, int]:
    """Where the batch axis lies in each tensor whose values come from the rows. Raises RowsMayMix."""
    axes = dict.fromkeys(batched_inputs, 0)
    for node in graph.model.graph.node:
        if node.op_type in ("Shape", "Size") or not any(name in axes for name in names_read(node)):
            continue
        by_own_place = node.op_type == "Gather" and reads_own_rows(graph, node, axes)
        axis = 0 if by_own_place else _Step(graph, node, axes).output_axis()
        if axis is None:
            raise RowsMayMix(f"the {node_label(node)} may let one row affect another")
        axes.update(dict.fromkeys(filter(None, node.output), axis))
        if node.op_type in ("LSTM", "GRU", "RNN") and axis:
            # The sequence of states has a time axis in front; the final states do not.
            axes.update(dict.fromkeys(filter(None, node.output[1:]), axis - 1))
    return axes


class _Step:
    """One node that reads rows."""

    def __init__(self, graph: Graph, node: onnx.NodeProto, axes: dict[str, int]) -> None:
        self._graph, self._node = graph, node
        # The batch axis of each input that has one, by the input's position.
        self._axes = {place: axes[name] for place, name in enumerate(node.input) if name in axes}

    def output_axis(self) -> int | None:
        """The batch axis of the outputs, or None if rows may mix."""
        kind = self._node.op_type
        if kind in _ELEMENTWISE:
            return self._broadcast()
        if kind in _PRODUCTS:
            return self._product()
        if kind in ("Gather", "GatherBlockQuantized") and set(self._axes) == {1}:
            return self._axes[1] if self._get("axis", 0) == 0 else None
        if len(set(self._axes.values())) != 1:
            return None
        axis = next(iter(self._axes.values()))
        if kind in _PER_ROW:
            keeps_rows = self._get("axis", 1) != 0 and not self._get("training_mode", 0)
            return 0 if axis == 0 and keeps_rows else None
        if kind in _ALONG_AXIS:
            return None if self._touches([self._get("axis", _ALONG_AXIS[kind])], axis) else axis
        if kind in ("LSTM", "GRU", "RNN"):
            rows = 0 if self._get("layout", 0) else 1
            return rows * 2 if axis == rows and set(self._axes) == {0} else None
        return self._reshaping(kind, axis) if set(self._axes) == {0} else None

    def _reshaping(self, kind: str, axis: int) -> int | None:
        if kind in _NORMS:
            first = self._absolute(self._get("axis", -1))
            return axis if first is None or first > axis else None
        if kind == "Gemm":
            return 0 if axis == self._get("transA", 0) else None
        if kind == "Transpose":
            order = self._get("perm", list(range(self._rank(0) or 0))[::-1])
            return int(order.index(axis)) if axis in order else None
        if kind == "Reshape":
            return axis if self._reshape_keeps(axis) else None
        if kind == "Unsqueeze":
            if (added := self._listed("axes", 1)) is None:
                return None
            rank = (self._rank(0) or axis + 1) + len(added)
            return [place for place in range(rank) if not {place, place - rank} & set(added)][axis]
        if kind == "Slice":
            return None if self._touches(self._listed("axes", 3), axis) else axis
        if kind == "CumSum":
            return None if self._touches(self._listed("axis", 1), axis) else axis
        if kind == "Gather":
            indices = self._rank(1)
            return None if indices is None else self._replace([self._get("axis", 0)], axis, indices)
        if kind in ("ArgMax", "ArgMin"):
            return self._replace([self._get("axis", 0)], axis, self._get("keepdims", 1))
        if kind == "Squeeze" or kind.startswith("Reduce"):
            return self._replace(self._listed("axes", 1), axis, self._get("keepdims", kind != "Squeeze"))
        return None

    def _broadcast(self) -> int | None:
        rank = len(self._graph.shape(self._node.output[0]) or ())
        # Broadcasting lines axes up from the end.
        places = {
            axis + (rank - own if rank and (own := self._rank(place)) else 0) for place, axis in self._axes.items()
        }
        if len(places) != 1:
            return None
        axis = places.pop()
        # With a fixed batch size, a constant can hold something else for each place in the batch.
        for constant in map(self._graph.value, self._node.input):
            if constant is not None and rank and constant.ndim >= rank - axis:
                rows = np.moveaxis(constant, axis - rank, 0)
                if self._node.op_type != "Expand" and (rows != rows[:1]).any():
                    return None
        return axis

    def _product(self) -> int | None:
        if set(self._axes) == {0}:
            return None if self._touches([-1], self._axes[0]) else self._axes[0]
        # Rows times rows is safe only on a stacking axis, as in attention.
        for place, axis in self._axes.items():
            if place > 1 or axis >= (self._rank(place) or axis + 3) - 2:
                return None
        return self._broadcast()

    def _reshape_keeps(self, axis: int) -> bool:
        before, after = self._graph.shape(self._node.input[0]), self._graph.shape(self._node.output[0])
        if axis:
            return bool(before and after and before[: axis + 1] == after[: axis + 1])
        # Rows stay outermost unless the first size becomes one that cannot follow theirs.
        if after is None or (after and after[0] == -1):
            return True
        return bool(before and after and before[0] > 0 and after[0] % before[0] == 0)

    def _replace(self, removed: list[int] | None, axis: int, count: int) -> int | None:
        """The batch axis after each of the axes `removed` gives way to `count` others."""
        if removed is None or self._touches(removed, axis):
            return None
        earlier = [place for place in map(self._absolute, removed) if place is not None and place < axis]
        return axis + len(earlier) * (count - 1)

    def _touches(self, places: Iterable[int] | None, axis: int) -> bool:
        """None or no places means all axes."""
        return not places or axis in map(self._absolute, places)

    def _absolute(self, place: int) -> int | None:
        """None for an axis counted from the end of an unknown rank, which the probe then has to vouch for."""
        rank = self._rank(0)
        return place if place >= 0 else place + rank if rank else None

    def _rank(self, place: int) -> int | None:
        shape = self._graph.shape(self._node.input[place])
        return None if shape is None else len(shape)

    def _get(self, name: str, default: Any) -> Any:
        return attribute(self._node, name, default)

    def _listed(self, name: str, place: int) -> list[int] | None:
        """Integers that older opsets give as the attribute `name`, and newer ones as an input."""
        if len(self._node.input) <= place:
            return attribute(self._node, name)  # type: ignore[no-any-return]
        value = self._graph.value(self._node.input[place])
        return None if value is None else list(value.ravel().tolist())

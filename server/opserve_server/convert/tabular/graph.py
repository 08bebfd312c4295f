"""An ONNX graph that is being written, and what is learnt on the way about the columns that callers send.

Every tensor is float64, as in the libraries themselves: at float32, a value near a tree's threshold can change sides.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

from opserve_server.base.table_schema import MATRIX

OPSETS = {"": 18, "ai.onnx.ml": 3}


@dataclass(eq=False)
class Input:
    """A column that callers send."""

    name: str
    used: bool = False
    is_bool: bool = False
    categories: list[Any] = field(default_factory=list)
    # Whether the library wants it as a pandas Categorical.
    is_pandas_category: bool = False
    # Whether to refuse an unseen category without asking the library.
    is_closed: bool = False
    # What stands for a missing value in the library's input.
    missing: Any = np.nan
    # Values that are worth trying, such as a tree's thresholds.
    hints: list[float] = field(default_factory=list)

    @property
    def is_string(self) -> bool:
        return any(isinstance(category, str) for category in self.categories)

    def numbers(self, categories: Sequence[Any]) -> list[float]:
        """What stands for each of them in the graph. It records those that are new."""
        self.categories = list(dict.fromkeys([*self.categories, *categories]))
        self.is_bool |= any(isinstance(category, bool) for category in categories)
        codes = {category: code for code, category in enumerate(self.categories)}
        return [float(codes[category] if self.is_string else category) for category in categories]


@dataclass(frozen=True)
class Column:
    """One column of a tensor of shape [rows, columns]."""

    tensor: str
    index: int
    # The input that it is, or that it is a rescaled copy of.
    origin: Input | None = None
    # Undoes that rescaling, roughly.
    to_origin: Callable[[float], float] | None = None
    # What imputers make of a string: pairs of a marker, which is None for a missing value, and its replacement.
    fills: tuple[tuple[Any, Any], ...] = ()
    sparse: bool = False

    def hint(self, *values: float) -> None:
        if self.origin:
            self.origin.hints += map(self.to_origin or float, values)


class Graph:
    def __init__(self, names: Sequence[str]) -> None:
        self.inputs = [Input(name) for name in names]
        self.columns = [Column(MATRIX, index, origin) for index, origin in enumerate(self.inputs)]
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a tensor's name, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self._nodes.append(helper.make_node(op, names, [f"{op}.{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def double(self, tensor: str) -> str:
        return self.node("Cast", tensor, to=TensorProto.DOUBLE)

    def matrix(self, columns: Sequence[Column]) -> str:
        for column in columns:
            if column.origin:
                column.origin.used = True
        runs = itertools.groupby(columns, lambda column: column.tensor)
        parts = [self.node("Gather", tensor, [column.index for column in run], axis=1) for tensor, run in runs]
        return self.node("Concat", *parts, axis=1)

    def find(self, column: Column, numbers: Sequence[float]) -> str:
        """Each row's place among `numbers`, of shape [rows]. The next place is for NaN, and the last for any other."""
        values = self.matrix([column])
        missing = self.node("IsNaN", values)
        matches = self.node("Equal", values, np.array(numbers, np.float64))
        matches = self.node("Concat", matches, missing, self.node("Not", missing), axis=1)
        return self.node("ArgMax", self.node("Cast", matches, to=TensorProto.INT32), axis=1, keepdims=0)

    def inline(self, model: onnx.ModelProto, tensor: str) -> list[str]:
        """Feeds `tensor` to a model with one input, and gives its outputs."""
        graph = onnx.compose.add_prefix(model, f"{len(self._nodes)}.").graph
        self._nodes += [helper.make_node("Identity", [tensor], [graph.input[0].name]), *graph.node]
        self._constants += graph.initializer
        return [output.name for output in graph.output]

    def model(self, outputs: dict[str, tuple[str, Any]]) -> onnx.ModelProto:
        """Each output is a tensor, and an array of its type and shape."""
        values = []
        for name, (tensor, like) in outputs.items():
            shape = self._constant([-1, *like.shape[1:]])
            self._nodes.append(helper.make_node("Reshape", [tensor, shape], [name]))
            element = helper.np_dtype_to_tensor_dtype(like.dtype)
            values.append(helper.make_tensor_value_info(name, element, ["rows", *like.shape[1:]]))
        matrix = helper.make_tensor_value_info(MATRIX, TensorProto.DOUBLE, ["rows", len(self.inputs)])
        opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
        graph = helper.make_graph(self._nodes, "tabular", [matrix], values, self._constants)
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def _constant(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(value), f"constant.{len(self._constants)}"))
        return self._constants[-1].name


def columns_of(tensor: str, count: int, *, sparse: bool = False) -> list[Column]:
    return [Column(tensor, index, sparse=sparse) for index in range(count)]


def is_missing(value: Any) -> bool:
    return bool(pd.isna(value))

"""scikit-learn's transformers. Those for strings and missing values are written here, and skl2onnx writes the rest."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
import skl2onnx
from onnx import TensorProto
from scipy import sparse
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType
from sklearn import compose, ensemble, impute, pipeline, preprocessing
from sklearn.base import is_classifier
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import check_array

from opserve_server.base.errors import StartupError, describe
from opserve_server.convert.tabular.graph import OPSETS, Column, Graph, Input, columns_of, is_missing

_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)
_FUNCTIONS = {np.log: "Log", np.exp: "Exp", np.sqrt: "Sqrt", np.abs: "Abs"}
# Their graphs are wrong for only some rows, which a comparison could miss.
_WRONG_IN_SKL2ONNX = (impute.KNNImputer, ensemble.IsolationForest)
_INVERSES = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul"}
UNSEEN_STRING = "a category that the model never saw"


def transform(graph: Graph, step: Any, columns: list[Column]) -> list[Column]:
    """The columns that `step` makes. Raises StartupError."""
    kind = type(step)
    if step is None or step == "passthrough":
        return columns
    if kind is pipeline.Pipeline:
        return functools.reduce(lambda made, pair: transform(graph, pair[1], made), step.steps, columns)
    if kind is compose.ColumnTransformer:
        made = []
        for name, part, _ in step.transformers_:
            if part != "drop" and (chosen := [columns[index] for index in step._transformer_to_input_indices[name]]):
                made += _weighted(graph, transform(graph, part, chosen), step, name)
        return [replace(column, sparse=step.sparse_output_) for column in made]
    if kind is pipeline.FeatureUnion:
        parts = ((name, transform(graph, part, columns)) for name, part in step.transformer_list if part != "drop")
        made = [column for name, part in parts for column in _weighted(graph, part, step, name)]
        is_sparse = any(column.sparse for column in made)
        return [replace(column, sparse=is_sparse) for column in made]
    if kind is impute.SimpleImputer:
        return _impute(graph, step, columns)
    if kind in _ENCODERS:
        return _encode(graph, step, columns)
    if kind is preprocessing.FunctionTransformer:
        # HistGradientBoosting has one that only checks its input.
        if step.func is None or getattr(step.func, "func", None) is check_array:
            return columns
        values = apply_function(graph, step.func, graph.matrix(columns))
        return columns_of(values, len(columns), sparse=columns[0].sparse)
    if isinstance(step, SelectorMixin):
        return [columns[index] for index in step.get_support(indices=True)]
    if operations := _scaling(step):
        return _scale(graph, operations, columns)
    values = graph.double(with_skl2onnx(graph, step, columns)[0])
    example = np.ones((1, len(columns)))
    made_example = step.transform(sparse.csr_matrix(example) if columns[0].sparse else example)
    return columns_of(values, made_example.shape[1], sparse=sparse.issparse(made_example))


def with_skl2onnx(graph: Graph, step: Any, columns: Sequence[Column]) -> list[str]:
    """The outputs of a step that takes only numbers."""
    if not hasattr(step, "n_features_in_"):
        raise StartupError(f"opserve cannot convert {type(step).__name__}, which is not a fitted step over numbers")
    if isinstance(step, _WRONG_IN_SKL2ONNX):
        raise StartupError(f"opserve cannot convert {type(step).__name__}, since skl2onnx's graph gives other answers")
    options = {id(step): {"zipmap": False}} if is_classifier(step) and hasattr(type(step), "predict_proba") else None
    values = graph.matrix(columns)
    # Some of skl2onnx's graphs, and some of ONNX Runtime's kernels, exist only at float32.
    for kind, element in ((DoubleTensorType, TensorProto.DOUBLE), (FloatTensorType, TensorProto.FLOAT)):
        try:
            types = [("input", kind([None, len(columns)]))]
            model = skl2onnx.convert_sklearn(step, initial_types=types, options=options, target_opset=OPSETS)
            onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        except Exception as fault:
            cause = " ".join(describe(fault).split()).split(". ")[0][:200]
            continue
        # scikit-learn's trees round their input, and skl2onnx's split as they do only at float32.
        if kind is FloatTensorType or not any(node.op_type.startswith("TreeEnsemble") for node in model.graph.node):
            return graph.inline(model, graph.node("Cast", values, to=element))
    raise StartupError(f"opserve cannot convert {type(step).__name__}; skl2onnx says {cause}")


def apply_function(graph: Graph, function: Any, values: str) -> str:
    if function is np.log1p:
        return graph.node("Log", graph.node("Add", values, 1.0))
    if function is np.expm1:
        return graph.node("Sub", graph.node("Exp", values), 1.0)
    if function not in _FUNCTIONS:
        raise StartupError(
            f"it calls the function {getattr(function, '__name__', function)}, and an export holds no Python; "
            "the functions that opserve converts are NumPy's log, log1p, exp, expm1, sqrt and abs"
        )
    return graph.node(_FUNCTIONS[function], values)


def untransform(graph: Graph, step: Any, values: str) -> str:
    """Undoes what `step` did to a regressor's target."""
    if type(step) is preprocessing.FunctionTransformer:
        return apply_function(graph, step.inverse_func, values) if step.inverse_func else values
    if not (operations := _scaling(step)):
        raise StartupError(f"its target goes through {type(step).__name__}; opserve undoes a function or a scaler")
    for op, operand in reversed(operations):
        if op in _INVERSES:
            values = graph.node(_INVERSES[op], values, np.asarray(operand, np.float64))
    return values


def _weighted(graph: Graph, columns: list[Column], step: Any, name: str) -> list[Column]:
    weight = (step.transformer_weights or {}).get(name)
    return columns if weight is None else _scale(graph, [("Mul", weight)], columns)


def _scaling(step: Any) -> list[tuple[str, Any]]:
    """scikit-learn's own operations in its own order, since a tree may split on the last bit of the result."""
    match type(step):
        case preprocessing.StandardScaler:
            return [("Sub", step.mean_ if step.with_mean else 0), ("Div", step.scale_ if step.with_std else 1)]
        case preprocessing.RobustScaler:
            center, scale = step.center_ if step.with_centering else 0, step.scale_ if step.with_scaling else 1
            return [("Sub", center), ("Div", scale)]
        case preprocessing.MaxAbsScaler:
            bounds = [("Max", -1), ("Min", 1)] if getattr(step, "clip", False) else []
            return [("Div", step.scale_), *bounds]
        case preprocessing.MinMaxScaler:
            bounds = list(zip(("Max", "Min"), step.feature_range, strict=True)) if step.clip else []
            return [("Mul", step.scale_), ("Add", step.min_), *bounds]
    return []


def _scale(graph: Graph, operations: list[tuple[str, Any]], columns: list[Column]) -> list[Column]:
    values, factor, shift = graph.matrix(columns), np.ones(len(columns)), np.zeros(len(columns))
    for op, operand in operations:
        values = graph.node(op, values, np.asarray(operand, np.float64))
        if op in ("Mul", "Div"):
            by = operand if op == "Mul" else 1 / operand
            factor, shift = factor * by, shift * by
        elif op in ("Add", "Sub"):
            shift = shift + (operand if op == "Add" else -operand)

    def scaled(index: int, column: Column) -> Column:
        def to_origin(value: float) -> float:
            return (column.to_origin or float)((value - shift[index]) / factor[index])

        made = replace(column, tensor=values, index=index, to_origin=to_origin)
        made.hint(-1, -0.5, 0, 0.5, 1)
        return made

    return [scaled(*pair) for pair in enumerate(columns)]


def _impute(graph: Graph, step: Any, columns: list[Column]) -> list[Column]:
    marker = None if is_missing(step.missing_values) else step.missing_values
    made, indicators = [], []
    for column, fill in zip(columns, step.statistics_.tolist(), strict=True):
        origin = column.origin or Input("")
        if step.missing_values is None:
            origin.missing = None
        values = graph.matrix([column])
        if marker is None:
            missing = graph.node("IsNaN", values)
        else:
            missing = graph.node(
                "Equal", values, origin.numbers([marker]) if isinstance(marker, str) else float(marker)
            )
            origin.hints += [] if isinstance(marker, str) else [marker]
        indicators.append(missing)
        if isinstance(fill, str):
            made.append(replace(column, fills=(*column.fills, (marker, fill))))
        # A column that had no values to learn from is dropped.
        elif not is_missing(fill):
            column.hint(fill)
            made.append(replace(column, tensor=graph.node("Where", missing, float(fill), values), index=0))
    shown = step.indicator_.features_ if step.add_indicator else ()
    return made + [Column(graph.double(indicators[index]), 0, sparse=columns[0].sparse) for index in shown]


def _encode(graph: Graph, step: Any, columns: list[Column]) -> list[Column]:
    """The encoder itself is asked for each category, so all of its options are honoured."""
    usual = [categories.tolist()[0] for categories in step.categories_]
    tables, places = [], []
    for index, column in enumerate(columns):
        origin = Input("") if column.to_origin else column.origin or Input("")
        stated = step.categories_[index].tolist()
        known = [category for category in stated if not is_missing(category)]
        if None in stated:
            origin.missing = None
        known += [marker for marker, _ in column.fills if marker is not None and marker not in known]
        places.append(graph.find(column, origin.numbers(known)))
        values = [*known, origin.missing, UNSEEN_STRING if origin.is_string else max(known, default=0) + 1]
        for marker, fill in column.fills:
            values = [fill if (is_missing(value) if marker is None else value == marker) else value for value in values]
        # Where the encoder raises, table_reader refuses the value, so any row will do.
        rows = [_encoded(step, usual, index, values[:-2])]
        for value in values[-2:]:
            try:
                rows.append(_encoded(step, usual, index, [value]))
            except (ValueError, TypeError):
                if value is values[-1] and not origin.name:
                    raise StartupError(
                        f"its {type(step).__name__} refuses unseen values that an earlier step computes, "
                        "which an export cannot; set its handle_unknown"
                    ) from None
                rows.append(rows[0][:1])
        tables.append(np.concatenate(rows))
    is_sparse = sparse.issparse(step.transform(np.array([usual], object)))
    # Each of the encoder's outputs depends on one column at most. A constant can go with any.
    owners = np.argmax([((table != table[0]) & ~np.isnan(table[0])).any(0) for table in tables], axis=0)
    made: dict[int, Column] = {}
    for index, (table, place) in enumerate(zip(tables, places, strict=True)):
        if (owned := np.flatnonzero(owners == index)).size:
            parts = columns_of(_look_up(graph, table[:, owned], place), len(owned), sparse=is_sparse)
            made |= zip(owned.tolist(), parts, strict=True)
    return [made[position] for position in sorted(made)]


def _encoded(step: Any, usual: list[Any], index: int, values: list[Any]) -> Any:
    rows = np.array([usual] * len(values), object)
    rows[:, index] = values
    frame = pd.DataFrame(rows, dtype=object)
    numeric = [place for place, categories in enumerate(step.categories_) if categories.dtype != object]
    frame = frame.astype(dict.fromkeys(numeric, np.float64))
    frame.columns = getattr(step, "feature_names_in_", frame.columns)
    result = step.transform(frame)
    return np.asarray(result.toarray() if sparse.issparse(result) else result, np.float64)


def _look_up(graph: Graph, table: Any, place: str) -> str:
    if not (np.isin(table, (0, 1)).all() and table.sum(1).max() <= 1):
        return graph.node("Gather", table, place)
    # A one-hot table would grow with the square of the number of categories.
    hot = graph.node("Gather", np.where(table.any(1), table.argmax(1), -1)[:, np.newaxis], place)
    return graph.double(graph.node("Equal", hot, np.arange(table.shape[1])))

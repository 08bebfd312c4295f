"""XGBoost's and LightGBM's models: each as its Booster, or in its scikit-learn wrapper."""

import itertools
import json
import re
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.convert.tabular.graph import Column, Graph
from opserve_server.convert.tabular.trees import Link, Split, Tree, at_float32, boosted, in_turn, linked

# Patterns of both libraries' objectives.
_LINKS: dict[Link, str] = {
    "identity": r"reg:(squared(log)?|pseudohuber|absolute|quantile)error|rank:\w+|binary:logitraw"
    r"|regression(_l1)?|huber|fair|quantile|mape|lambdarank|rank_xendcg",
    "exp": r"count:poisson|(reg:)?(gamma|tweedie)|poisson",
    "sigmoid": r"(binary|reg):logistic|binary|multiclassova|cross_entropy",
    "softmax": r"multi:soft(prob|max)|multiclass",
}
# LightGBM reads a value as zero up to this size.
_ZERO = float(np.float32(1e-35))


def library(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def booster_of(model: Any) -> Any:
    return model.get_booster() if hasattr(model, "get_booster") else getattr(model, "booster_", model)


def objective_of(model: Any) -> str:
    if library(model) == "xgboost":
        return str(json.loads(booster_of(model).save_config())["learner"]["objective"]["name"])
    return str(booster_of(model).dump_model(1).get("objective", "custom"))


def _link(objective: str) -> Link:
    for link, pattern in _LINKS.items():
        if re.fullmatch(pattern, objective):
            return link
    raise StartupError(f"its objective is {shown(objective)}, which opserve cannot convert")


def _coded(graph: Graph, column: Column, categories: list[Any], *, closed: bool = False) -> Column:
    """A pandas Categorical's codes. A missing value and an unseen one are NaN."""
    if not column.origin or column.to_origin or column.fills:
        raise StartupError("an earlier step makes one of its pandas categories, which opserve cannot convert")
    column.origin.is_pandas_category, column.origin.is_closed = True, closed
    codes = np.array([*range(len(categories)), np.nan, np.nan])[:, np.newaxis]
    return Column(graph.node("Gather", codes, graph.find(column, column.origin.numbers(categories))), 0)


def _whole(graph: Graph, column: Column, count: int) -> Column:
    """Categories that were given as numbers lose their fraction."""
    column.hint(*range(count))
    values = graph.matrix([column])
    whole = graph.double(graph.node("Cast", values, to=TensorProto.INT64))
    return Column(graph.node("Where", graph.node("IsNaN", values), values, whole), 0)


def _xgboost(graph: Graph, model: Any, columns: list[Column]) -> str:
    booster, link = booster_of(model), _link(objective_of(model))
    # The wrapper stops at the best round, and the Booster does not.
    if model is not booster and (best := booster.attr("best_iteration")):
        booster = booster[: int(best) + 1]
    learner = json.loads(booster.save_raw("json"))["learner"]
    outer = learner["gradient_booster"]
    stored = outer.get("gbtree", outer)["model"]
    if "trees" not in stored or any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in stored["trees"]):
        raise StartupError("it is linear, or has vectors in its leaves; opserve converts XGBoost's ordinary trees")
    columns, encodings = list(columns), stored.get("cats", {}).get("enc")
    for index in (index for index, kind in enumerate(learner["feature_types"]) if kind == "c"):
        if not encodings:
            raise StartupError(
                "it does not hold its categories' names; train it on a DataFrame with XGBoost 3.1 or later"
            )
        # XGBoost means to refuse an unseen category, but takes some for their neighbour in the alphabet.
        columns[index] = _coded(graph, columns[index], _xgboost_categories(encodings[index]), closed=True)
    values = at_float32(graph, graph.matrix(columns))
    # What a sparse matrix leaves out is missing to XGBoost.
    for marker in [0.0] * columns[0].sparse + [getattr(model, "missing", np.nan)]:
        values = graph.node("Where", graph.node("Equal", values, float(np.float32(marker))), np.nan, values)
    start = np.array(json.loads(learner["learner_model_param"]["base_score"]), np.float32).astype(np.float64)
    start = np.log(start / (1 - start)) if link == "sigmoid" else np.log(start) if link == "exp" else start
    weights = np.eye(max(stored["tree_info"]) + 1)[stored["tree_info"]] * np.c_[outer.get("weight_drop", [1])]
    scores = boosted(graph, values, columns, [*map(_xgboost_tree, stored["trees"])], weights)
    return linked(graph, graph.node("Add", scores, start), link)


def _xgboost_categories(encoding: dict[str, Any]) -> list[Any]:
    if "offsets" not in encoding:
        return list(encoding["values"])
    text = bytes(value % 256 for value in encoding["values"])
    # XGBoost counts characters where it stores bytes, and so cuts the names in the wrong places.
    if not text.isascii():
        raise StartupError("XGBoost garbles the names of categories that are not ASCII; put an encoder before it")
    return [text[start:stop].decode() for start, stop in itertools.pairwise(encoding["offsets"])]


def _xgboost_tree(tree: dict[str, Any]) -> Tree:
    spans = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    sets = {node: tree["categories"][start : start + size] for node, start, size in spans}
    conditions = np.array(tree["split_conditions"], np.float32)
    # XGBoost goes left below a threshold, and right for the categories that it lists.
    below = np.nextafter(conditions, np.float32(-np.inf)).tolist()
    nodes: list[Split | float] = []
    for index, (left, right) in enumerate(zip(tree["left_children"], tree["right_children"], strict=True)):
        split = Split(tree["split_indices"][index], below[index], bool(tree["default_left"][index]), left, right)
        if index in sets:
            split = replace(split, missing_left=not split.missing_left, left=right, right=left, categories=sets[index])
        nodes.append(float(conditions[index]) if left < 0 else split)
    return nodes


def _lightgbm(graph: Graph, model: Any, columns: list[Column]) -> str:
    booster = booster_of(model)
    stored = booster.dump_model()
    objective, *options = stored.get("objective", "custom").split()
    link, columns = _link(objective), list(columns)
    stated = re.search(r"\[categorical_feature: ([\d,]*)\]", booster.model_to_string(1))
    categorical = sorted(map(int, re.findall(r"\d+", stated[1] if stated else "")))
    named = stored["pandas_categorical"] or []
    if named and len(named) != len(categorical):
        raise StartupError(
            "it does not say which columns its pandas categories belong to; "
            "train it with unordered categories, and leave categorical_feature at its default"
        )
    for place, index in enumerate(categorical):
        column = columns[index]
        columns[index] = _coded(graph, column, named[place]) if named else _whole(graph, column, 32)
    # What a zero becomes in each column.
    zeros = np.zeros(len(columns))
    trees = [_lightgbm_tree(tree["tree_structure"], zeros) for tree in stored["tree_info"]]
    values = graph.matrix(columns)
    values = graph.node("Where", graph.node("LessOrEqual", graph.node("Abs", values), _ZERO), zeros, values)
    weights = in_turn(len(trees), stored["num_tree_per_iteration"])
    slope = next((float(option.removeprefix("sigmoid:")) for option in options if option.startswith("sigmoid:")), 1)
    scores = boosted(
        graph, values, columns, trees, slope * weights / (weights.sum(0) if stored["average_output"] else 1)
    )
    return graph.node("Mul", scores, graph.node("Abs", scores)) if "sqrt" in options else linked(graph, scores, link)


def _lightgbm_tree(root: dict[str, Any], zeros: Any) -> Tree:
    stored = [root]
    nodes: list[Split | float] = []
    for node in stored:
        if "leaf_coeff" in node:
            raise StartupError("it has linear models in its leaves, which opserve cannot convert")
        if "leaf_value" in node:
            nodes.append(node["leaf_value"])
            continue
        feature, threshold, children = node["split_feature"], node["threshold"], (len(stored), len(stored) + 1)
        stored += [node["left_child"], node["right_child"]]
        if node["decision_type"] == "==":
            nodes.append(Split(feature, 0, False, *children, [*map(int, str(threshold).split("||"))]))
            continue
        if node["missing_type"] == "Zero":
            zeros[feature] = np.nan
        # If it saw no missing value there, it reads one as zero.
        missing_left = threshold >= 0 if node["missing_type"] == "None" else node["default_left"]
        nodes.append(Split(feature, threshold, missing_left, *children))
    return nodes


CONVERTERS = {"xgboost": _xgboost, "lightgbm": _lightgbm}

"""Writes an ensemble of decision trees, from any library."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from onnx import TensorProto, numpy_helper

from opserve_server.convert.tabular.graph import Column, Graph

Link = Literal["identity", "exp", "sigmoid", "softmax"]
_HINTS_PER_COLUMN = 64


@dataclass(frozen=True)
class Split:
    """A row goes left if its value is at most `threshold`, or if it is among `categories` where there are some."""

    feature: int
    threshold: float
    missing_left: bool
    left: int
    right: int
    categories: Sequence[int] | None = None


# The root comes first. A leaf is its value, or its value for each output.
Tree = Sequence[Split | Any]


def boosted(graph: Graph, values: str, columns: Sequence[Column], trees: Sequence[Tree], weights: Any) -> str:
    """The trees' leaves, which have one value each, times `weights`, of shape [trees, outputs]."""
    return graph.node("MatMul", _leaves(graph, values, columns, trees), np.asarray(weights, np.float64))


def averaged(graph: Graph, values: str, columns: Sequence[Column], trees: Sequence[Tree]) -> str:
    total = graph.node("ReduceSum", _leaves(graph, values, columns, trees), [1], keepdims=0)
    return graph.node("Div", total, float(len(trees)))


def in_turn(trees: int, outputs: int) -> Any:
    """The weights of trees that take the outputs in turn."""
    return np.eye(outputs)[np.arange(trees) % outputs]


def at_float32(graph: Graph, values: str) -> str:
    """scikit-learn's trees and XGBoost round their input."""
    return graph.double(graph.node("Cast", values, to=TensorProto.FLOAT))


def linked(graph: Graph, scores: str, link: Link) -> str:
    if link == "softmax":
        return graph.node("Softmax", scores, axis=1)
    if link == "sigmoid":
        return graph.node("Div", 1.0, graph.node("Add", 1.0, graph.node("Exp", graph.node("Neg", scores))))
    return graph.node("Exp", scores) if link == "exp" else scores


def _leaves(graph: Graph, values: str, columns: Sequence[Column], trees: Sequence[Tree]) -> str:
    """The leaf that each row reaches in each tree. The tree operator gives only float32, so it gives their numbers."""
    rows: list[tuple[int, int, str, int, float, bool, int, int]] = []
    targets: list[tuple[int, int, float]] = []
    leaves: list[Any] = []
    firsts, thresholds = [], collections.defaultdict(set)
    for number, tree in enumerate(trees):
        firsts.append(len(leaves))
        spare = len(tree)
        for index, node in enumerate(tree):
            if not isinstance(node, Split):
                rows.append((number, index, "LEAF", 0, 0, False, 0, 0))
                targets.append((number, index, float(len(leaves) - firsts[-1])))
                leaves.append(node)
            elif node.categories is None:
                test = ("BRANCH_LEQ", node.feature, node.threshold, node.missing_left)
                rows.append((number, index, *test, node.left, node.right))
                thresholds[node.feature].add(node.threshold)
            else:
                # A chain of tests. The first, which no number passes, is for a missing value.
                chain = [index, *range(spare, spare := spare + len(node.categories)), node.right]
                rows.append((number, index, "BRANCH_LT", node.feature, -np.inf, node.missing_left, node.left, chain[1]))
                for here, following, category in zip(chain[1:], chain[2:], node.categories, strict=False):
                    rows.append((number, here, "BRANCH_EQ", node.feature, category, False, node.left, following))
    for feature, found in thresholds.items():
        usual = sorted(threshold for threshold in found if abs(threshold) < 1e30)
        columns[feature].hint(*usual[:: len(usual) // _HINTS_PER_COLUMN + 1])
    names = ("treeids", "nodeids", "modes", "featureids", "values", "missing_value_tracks_true")
    fields = zip((*names, "truenodeids", "falsenodeids"), zip(*rows, strict=True), strict=True)
    attributes: dict[str, Any] = {f"nodes_{name}": each for name, each in fields}
    attributes["nodes_values_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop("nodes_values"), np.float64))
    numbers, indexes, places = zip(*targets, strict=True)
    attributes |= {"target_treeids": numbers, "target_ids": numbers, "target_nodeids": indexes}
    reached = graph.node(
        "TreeEnsembleRegressor", values, domain="ai.onnx.ml", n_targets=len(trees), target_weights=places, **attributes
    )
    reached = graph.node("Add", graph.node("Cast", reached, to=TensorProto.INT64), firsts)
    return graph.node("Gather", np.array(leaves, np.float64), reached)

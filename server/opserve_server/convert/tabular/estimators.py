"""The last step of a pipeline. Trees are written here, and skl2onnx writes the others."""

import copy
from typing import Any

import numpy as np
from sklearn import compose, ensemble, pipeline, preprocessing, tree
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from opserve_server.base.errors import StartupError
from opserve_server.convert.tabular import boosters
from opserve_server.convert.tabular.graph import Column, Graph
from opserve_server.convert.tabular.transformers import apply_function, transform, with_skl2onnx
from opserve_server.convert.tabular.trees import Link, Split, Tree, at_float32, averaged, boosted, in_turn, linked

_FORESTS = (
    *(ensemble.RandomForestClassifier, ensemble.RandomForestRegressor),
    *(ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor),
    *(tree.DecisionTreeClassifier, tree.DecisionTreeRegressor, tree.ExtraTreeClassifier, tree.ExtraTreeRegressor),
)
_BOOSTED = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_HISTOGRAMS = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
# By the name of scikit-learn's class.
_LINKS: dict[str, Link] = {
    "IdentityLink": "identity",
    "LogLink": "exp",
    "LogitLink": "sigmoid",
    "HalfLogitLink": "sigmoid",
    "MultinomialLogit": "softmax",
}


def predict(graph: Graph, model: Any, columns: list[Column]) -> tuple[str, str | None]:
    """The predictions or probabilities, and the number of the class unless it is the likeliest. Raises StartupError."""
    kind = type(model)
    if hasattr(model, "best_estimator_"):
        return predict(graph, model.best_estimator_, columns)
    if kind is pipeline.Pipeline:
        return predict(graph, model[-1], transform(graph, model[:-1], columns))
    if kind is compose.TransformedTargetRegressor and type(model.transformer_) is preprocessing.FunctionTransformer:
        scores, _ = predict(graph, model.regressor_, columns)
        return apply_function(graph, model.transformer_.inverse_func, scores), None
    if convert := boosters.CONVERTERS.get(boosters.library(model)):
        return convert(graph, model, columns), None
    if kind in _FORESTS:
        trees = [_tree(each.tree_, each.tree_.value) for each in getattr(model, "estimators_", [model])]
        return averaged(graph, at_float32(graph, graph.matrix(columns)), columns, trees), None
    if kind in _BOOSTED:
        return _gradient_boosting(graph, model, columns), None
    if kind in _HISTOGRAMS:
        return _histogram_boosting(graph, model, columns), None
    if not is_classifier(model):
        return graph.double(with_skl2onnx(graph, model, columns)[0]), None
    # skl2onnx knows only some types of label.
    numbered = copy.copy(model)
    vars(numbered)["classes_"] = np.arange(len(model.classes_))
    number, scores = with_skl2onnx(graph, numbered, columns)
    return graph.double(scores), number


def _tree(fitted: Any, values: Any) -> Tree:
    fields = (fitted.feature, fitted.threshold, fitted.missing_go_to_left, fitted.children_left, fitted.children_right)
    splits = (Split(*row) for row in zip(*(field.tolist() for field in fields), strict=True))
    return [value if split.left < 0 else split for split, value in zip(splits, values, strict=True)]


def _gradient_boosting(graph: Graph, model: Any, columns: list[Column]) -> str:
    if model.init_ != "zero" and not isinstance(model.init_, DummyClassifier | DummyRegressor):
        raise StartupError(f"its {type(model).__name__} starts from another model, which opserve cannot convert")
    start = model._raw_predict_init(np.zeros((1, len(columns)), np.float32))
    trees = [_tree(each.tree_, each.tree_.value.ravel()) for each in model.estimators_.flat]
    weights = model.learning_rate * in_turn(len(trees), start.size)
    scores = boosted(graph, at_float32(graph, graph.matrix(columns)), columns, trees, weights)
    return _from_scores(graph, model, scores, start)


def _histogram_boosting(graph: Graph, model: Any, columns: list[Column]) -> str:
    def node_of(node: Any, bitsets: Any) -> Split | float:
        if node["is_leaf"]:
            return float(node["value"])
        categories = None
        if node["is_categorical"]:
            bits = np.unpackbits(bitsets[node["bitset_idx"]].view(np.uint8), bitorder="little")
            categories = np.flatnonzero(bits).tolist()
        fields = ("feature_idx", "num_threshold", "missing_go_to_left", "left", "right")
        return Split(*(node[name].item() for name in fields), categories=categories)  # type: ignore[misc]

    columns = transform(graph, model._preprocessor, columns)
    fitted = [each for iteration in model._predictors for each in iteration]
    trees = [[node_of(node, each.raw_left_cat_bitsets) for node in each.nodes] for each in fitted]
    scores = boosted(graph, graph.matrix(columns), columns, trees, in_turn(len(trees), model.n_trees_per_iteration_))
    return _from_scores(graph, model, scores, model._baseline_prediction)


def _from_scores(graph: Graph, model: Any, scores: str, start: Any) -> str:
    link = type(model._loss.link).__name__
    scores = graph.node("Add", scores, np.asarray(start, np.float64))
    return linked(graph, graph.node("Mul", scores, 2.0) if link == "HalfLogitLink" else scores, _LINKS[link])

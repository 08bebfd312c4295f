"""The last step of a pipeline. Trees, SVRs and ensembles are written here, and skl2onnx writes the others."""

import copy
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import compose, ensemble, pipeline, svm, tree
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from opserve_server.base.errors import StartupError
from opserve_server.convert.tabular import boosters
from opserve_server.convert.tabular.graph import Column, Graph, columns_of
from opserve_server.convert.tabular.transformers import transform, untransform, with_skl2onnx
from opserve_server.convert.tabular.trees import Link, Split, Tree, at_float32, averaged, boosted, in_turn, linked

_FORESTS = (
    *(ensemble.RandomForestClassifier, ensemble.RandomForestRegressor),
    *(ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor),
    *(tree.DecisionTreeClassifier, tree.DecisionTreeRegressor, tree.ExtraTreeClassifier, tree.ExtraTreeRegressor),
)
_BOOSTED = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_HISTOGRAMS = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
_BAGS = (ensemble.BaggingClassifier, ensemble.BaggingRegressor)
_STACKS = (ensemble.StackingClassifier, ensemble.StackingRegressor)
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
    if kind is compose.TransformedTargetRegressor:
        return untransform(graph, model.transformer_, _scores(graph, model.regressor_, columns)), None
    if kind is ensemble.VotingRegressor or (kind is ensemble.VotingClassifier and model.voting == "soft"):
        return _average(
            graph, [_scores(graph, each, columns) for each in model.estimators_], model._weights_not_none
        ), None
    if kind in _BAGS and type(model.estimator_) in _FORESTS:
        members = zip(model.estimators_, model.estimators_features_, strict=True)
        return _average(graph, [_scores(graph, each, [columns[at] for at in chosen]) for each, chosen in members]), None
    if kind is ensemble.VotingClassifier:
        raise StartupError('its VotingClassifier counts labels; opserve converts one that has voting="soft"')
    if kind in _STACKS and "decision_function" not in model.stack_method_:
        return predict(graph, model.final_estimator_, _stacked(graph, model, columns))
    if kind in (svm.SVR, svm.NuSVR) and model.kernel in ("linear", "poly", "rbf", "sigmoid"):
        return _support_vectors(graph, model, graph.matrix(columns)), None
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


def both_classes(graph: Graph, scores: str) -> str:
    """Boosted trees give only the second class's probability, where forests give both."""
    scores = graph.node("Flatten", scores)
    both = graph.node("Concat", graph.node("Sub", 1.0, scores), scores, axis=1)
    return graph.node("Gather", both, [-2, -1], axis=1)


def _scores(graph: Graph, model: Any, columns: list[Column]) -> str:
    """An inner model's predictions or probabilities, of shape [rows, outputs]."""
    scores = graph.node("Flatten", predict(graph, model, columns)[0])
    return both_classes(graph, scores) if is_classifier(model) and len(model.classes_) == 2 else scores


def _average(graph: Graph, scores: list[str], weights: Any = None) -> str:
    weights = np.array(weights or [1] * len(scores), np.float64)
    return graph.node("Sum", *(graph.node("Mul", *pair) for pair in zip(scores, weights / weights.sum(), strict=True)))


def _stacked(graph: Graph, model: Any, columns: list[Column]) -> list[Column]:
    """What a stack's final model takes."""
    count = len(model.classes_) if is_classifier(model) else 1
    made = []
    for each in model.estimators_:
        # Of two classes, it takes only the second.
        made += columns_of(_scores(graph, each, columns), count)[count == 2 :]
    return made + (columns if model.passthrough else [])


def _support_vectors(graph: Graph, model: Any, values: str) -> str:
    """ONNX Runtime's own operator adds at float32, where large weights of opposite signs lose their difference."""
    vectors, weights = (sparse.csr_array(each).toarray() for each in (model.support_vectors_, model.dual_coef_))
    gamma, kernel = float(model._gamma), graph.node("MatMul", values, vectors.T)
    if model.kernel == "rbf":
        squares = graph.node("Add", graph.node("ReduceSumSquare", values, [1]), (vectors**2).sum(1))
        distances = graph.node("Sub", squares, graph.node("Mul", kernel, 2.0))
        kernel = graph.node("Exp", graph.node("Mul", distances, -gamma))
    elif model.kernel != "linear":
        kernel = graph.node("Add", graph.node("Mul", kernel, gamma), float(model.coef0))
        kernel = (
            graph.node("Pow", kernel, float(model.degree)) if model.kernel == "poly" else graph.node("Tanh", kernel)
        )
    return graph.node("Add", graph.node("MatMul", kernel, weights.T), model.intercept_)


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

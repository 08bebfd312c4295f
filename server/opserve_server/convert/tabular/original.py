"""Asks a model's own library for its answers."""

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from opserve_server.base.errors import StartupError
from opserve_server.convert.tabular.boosters import CONVERTERS, booster_of, library, objective_of
from opserve_server.convert.tabular.graph import Input

# A value for each column. None is a missing one.
Row = Sequence[Any]


class Original:
    """A fitted scikit-learn estimator, or a Booster. Raises StartupError."""

    def __init__(self, model: Any) -> None:
        if not hasattr(model, "predict"):
            raise StartupError(f"it holds a {type(model).__name__}, which has no predict method; save the model alone")
        self._model = model
        self._is_booster = library(model) in CONVERTERS and booster_of(model) is model
        # LightGBM stores a space in a name as an underscore.
        self.alters_names = library(model) == "lightgbm"
        if not self._is_booster:
            check_is_fitted(model)
            names, self.width = getattr(model, "feature_names_in_", None), int(model.n_features_in_)
        elif self.alters_names:
            names, self.width = model.feature_name(), model.num_feature()
        else:
            names, self.width = model.feature_names, model.num_features()
        stated = [] if names is None else list(map(str, names))
        self.names = [] if stated == [f"Column_{index}" for index in range(self.width)] else stated
        self._objective = objective_of(model) if self._is_booster else ""

    def answers(self, inputs: Sequence[Input], rows: Sequence[Row]) -> dict[str, Any]:
        model, table = self._model, self._table(inputs, rows)
        if not self._is_booster:
            if not is_classifier(model):
                return {"prediction": np.asarray(model.predict(table), np.float64)}
            answers = {"label": _labels(model.predict(table))}
            if answers["label"].ndim > 1:
                raise StartupError("it gives several labels for a row; opserve converts classifiers that give one")
            if hasattr(model, "predict_proba"):
                answers["probabilities"] = np.asarray(model.predict_proba(table), np.float64)
            return answers
        if library(model) == "xgboost":
            table = importlib.import_module("xgboost").DMatrix(table, enable_categorical=True)
        if self._objective == "multi:softmax":
            scores = np.exp(model.predict(table, output_margin=True).astype(np.float64))
            return {"label": model.predict(table).astype(np.int64), "probabilities": scores / scores.sum(1)[:, None]}
        scores = np.asarray(model.predict(table), np.float64)
        if self._objective.startswith(("binary:logistic", "binary ")) and scores.ndim == 1:
            scores = np.c_[1 - scores, scores]
        elif not self._objective.startswith("multi"):
            return {"prediction": scores}
        return {"label": scores.argmax(1), "probabilities": scores}

    def accepts(self, inputs: Sequence[Input], rows: Sequence[Row]) -> list[bool]:
        """For each row, whether the library answers it. Each call is slow, so it tries all of them at once first."""
        with contextlib.suppress(Exception):
            self.answers(inputs, rows)
            return [True] * len(rows)
        if (half := len(rows) // 2) == 0:
            return [False] * len(rows)
        return self.accepts(inputs, rows[:half]) + self.accepts(inputs, rows[half:])

    def classes(self, answers: dict[str, Any]) -> Any:
        return np.arange(answers["probabilities"].shape[1]) if self._is_booster else _labels(self._model.classes_)

    def _table(self, inputs: Sequence[Input], rows: Sequence[Row]) -> Any:
        columns = {}
        for place, (each, values) in enumerate(zip(inputs, zip(*rows, strict=True), strict=True)):
            if each.is_pandas_category:
                present = [value for value in values if value is not None]
                column = pd.Categorical(values, list(dict.fromkeys([*each.categories, *present])))
            else:
                filled = [each.missing if value is None else value for value in values]
                column = pd.Series(filled, dtype=object if each.is_string else np.float64)
            columns[self.names[place] if self.names else place] = column
        return pd.DataFrame(columns) if self.names else pd.DataFrame(columns).to_numpy()


def _labels(values: Any) -> Any:
    """As strings, bool, int64 or float64."""
    labels = np.array(np.asarray(values).tolist())
    return labels.astype(object) if labels.dtype.kind == "U" else labels

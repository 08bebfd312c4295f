"""Writes a tabular model's folder, and the rows on which it is compared with the original."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pandas as pd

from opserve_protos import limits
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError, describe
from opserve_server.base.table_schema import MATRIX, SCHEMA_FILE, ColumnSchema, TableSchema
from opserve_server.convert.tabular.boosters import library
from opserve_server.convert.tabular.estimators import both_classes, predict
from opserve_server.convert.tabular.graph import Graph, Input, is_missing
from opserve_server.convert.tabular.original import Original, Row
from opserve_server.convert.tabular.transformers import UNSEEN_STRING

_MADE_UP_ROWS, _SAMPLE_ROWS = 512, 2000
# Two probabilities that are closer than this tie, and rounding may pick either class.
_TIE = 1e-5


def read_sample(file: Path) -> Any:
    """As text, since the model says which columns are numbers."""
    try:
        return pd.read_csv(file, dtype=object, nrows=_SAMPLE_ROWS, encoding="utf-8-sig")
    except (OSError, ValueError) as fault:
        raise StartupError(f"cannot read {file} as CSV in UTF-8: {describe(fault)}") from None


def export(model: Any, sample: Any, out: Path, answers_file: Path) -> None:
    """`sample` is None, or what `read_sample` gave. Raises StartupError."""
    with warnings.catch_warnings(action="ignore"):
        original = Original(model)
        names = _column_names(original, sample)
        graph = Graph(names or [f"x{index}" for index in range(original.width)])
        scores, number = predict(graph, model, graph.columns)
        rows = _sample_rows(graph.inputs, sample)
        columns, made_up = _probe(original, graph.inputs)
        rows += made_up
        rows = [row for row, accepted in zip(rows, original.accepts(graph.inputs, rows), strict=True) if accepted]
        answers = original.answers(graph.inputs, rows)
    classes = original.classes(answers) if "label" in answers else []
    if "probabilities" in answers and len(classes) == 2 and number is None:
        scores = both_classes(graph, scores)
    tensors = {"prediction": scores, "probabilities": scores}
    if "label" in answers:
        best = number or graph.node("ArgMax", graph.node("Flatten", scores), axis=1, keepdims=0)
        tensors["label"] = graph.node("Gather", classes, best)
    named = bool(names) or any(each.is_string for each in graph.inputs)
    if named and len(columns) > limits.MAX_NAMES:
        raise StartupError(
            f"it has {len(columns)} named columns, and the limit is {limits.MAX_NAMES}; fit it on an array"
        )
    schema = TableSchema(columns=columns, named=named, library=library(model), classes=tuple(map(str, classes)))
    out.mkdir()
    onnx.save(graph.model({name: (tensors[name], like) for name, like in answers.items()}), out / "model.onnx")
    (out / SCHEMA_FILE).write_text(json.dumps(dataclasses.asdict(schema), indent=1, ensure_ascii=False), "utf-8")
    _save_answers(schema, rows, answers, answers_file)


def _column_names(original: Original, sample: Any) -> list[str]:
    if sample is None:
        return original.names
    header = list(sample.columns)
    if not original.names:
        if len(header) != original.width:
            raise StartupError(
                f"the model has {original.width} columns with no names, and the sample has {len(header)}; "
                "give the sample just those, in order"
            )
        return header
    spellings = {name.replace(" ", "_"): name for name in header} if original.alters_names else {}
    names = [name if name in header else spellings.get(name, name) for name in original.names]
    if absent := [name for name in names if name not in header]:
        raise StartupError(f"the sample has no column {listed(absent)}; it has {listed(header)}, split at commas")
    return names


def _sample_rows(inputs: Sequence[Input], sample: Any) -> list[Row]:
    if sample is None:
        return []
    columns = []
    for each in inputs:
        cells = [None if is_missing(cell) else cell for cell in sample[each.name]]
        truths = [{"true": 1.0, "false": 0.0}.get(str(cell).lower()) for cell in cells]
        if not each.used:
            cells = [0.0] * len(cells)
        elif not each.is_string and truths and None not in truths:
            each.is_bool, cells = True, truths
        elif not each.is_string:
            try:
                cells = [None if cell is None else float(cell) for cell in cells]
            except ValueError as fault:
                raise StartupError(f"the sample's column {shown(each.name)} should hold numbers: {fault}") from None
        columns.append(cells)
    return list(zip(*columns, strict=True))


def _probe(original: Original, inputs: Sequence[Input]) -> tuple[tuple[ColumnSchema, ...], list[Row]]:
    """Learns which columns the library lets be missing or unseen, and makes up rows that have all of that."""
    random = np.random.default_rng(0)
    choices = [each.categories or ([0.0, 1.0] if each.is_bool else _numbers(each, random)) for each in inputs]
    usual = [values[0] if each.categories else max(values) for each, values in zip(inputs, choices, strict=True)]
    try:
        original.answers(inputs, [usual])
    except StartupError:
        raise
    except Exception as fault:
        raise StartupError(f"the model itself fails on a made-up row: {describe(fault)[:300]}") from None

    def accepted(changes: dict[int, Any]) -> dict[int, Any]:
        rows = [[*usual[:place], value, *usual[place + 1 :]] for place, value in changes.items()]
        verdicts = original.accepts(inputs, rows)
        return {place: value for (place, value), verdict in zip(changes.items(), verdicts, strict=True) if verdict}

    free = {place: each for place, each in enumerate(inputs) if each.used and not each.is_bool}
    missing = accepted({place: None for place, each in free.items() if "" not in each.categories})
    unseen = accepted({place: _unseen(each) for place, each in free.items() if each.categories and not each.is_closed})
    columns, cells = [], []
    for place, (each, values) in enumerate(zip(inputs, choices, strict=True)):
        dtype: Any = "string" if each.is_string else "bool" if each.is_bool else "float64"
        if each.is_string and not all(isinstance(category, str) for category in each.categories):
            raise StartupError(f"column {shown(each.name)} mixes strings and numbers; train with one or the other")
        categories = tuple(each.categories if each.is_string else map(float, each.categories))
        nullable, takes_unseen = place in missing or "" in categories, place in unseen or not categories
        columns.append(ColumnSchema(each.name, dtype if each.used else "ignored", nullable, categories, takes_unseen))
        odd = [found[place] for found in (missing, unseen) if place in found]
        pool = [*values, *odd * (len(values) // 8 + 1)]
        picks = random.permutation(max(len(pool), _MADE_UP_ROWS))[:_MADE_UP_ROWS]
        cells.append([pool[pick % len(pool)] for pick in picks])
    return tuple(columns), [usual, *zip(*cells, strict=True)]


def _numbers(column: Input, random: np.random.Generator) -> list[float]:
    """Each hint, the numbers next to it at both precisions, and others from the hints' range."""
    if not (hints := np.unique(column.hints)).size:
        return [*random.lognormal(size=32).tolist(), 1.0]
    near = [
        np.nextafter(hints.astype(kind), kind(way)) for kind in (np.float32, np.float64) for way in (-np.inf, np.inf)
    ]
    between = random.uniform(hints.min() - 1, hints.max() + 1, 2 * len(hints))
    return [*np.concatenate([hints, *near, between]).tolist(), 0.0]


def _unseen(column: Input) -> Any:
    return UNSEEN_STRING if column.is_string else max(column.categories) + 1


def _save_answers(schema: TableSchema, rows: Sequence[Row], answers: dict[str, Any], file: Path) -> None:
    scores = answers.get("probabilities", answers.get("prediction", np.zeros(len(rows))))
    kept = np.isfinite(scores).reshape(len(rows), -1).all(1)
    if "probabilities" in answers:
        ranked = np.sort(scores, axis=1)
        kept &= ranked[:, -1] - ranked[:, -2] > _TIE
    if not kept.any():
        raise StartupError("the model gives no finite answer, or only ties, for made-up rows; pass some with --sample")
    inputs = {}
    for column, values in zip(schema.columns, zip(*rows, strict=True), strict=True):
        if column.dtype != "ignored":
            blank = "" if column.dtype == "string" else np.nan
            dtype = str if column.dtype == "string" else column.dtype
            inputs[column.name] = np.array([blank if value is None else value for value in values], dtype)
    cases = {"input": inputs if schema.named else {MATRIX: np.array(rows, np.float64)}, "output": answers}
    arrays: dict[str, Any] = {
        f"0/{role}/{name}": (array.astype(str) if array.dtype == object else array)[kept]
        for role, tensors in cases.items()
        for name, array in tensors.items()
    }
    np.savez(file, **arrays)

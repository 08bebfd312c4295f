"""Joins labelled tokens into spans."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from opserve_protos.dtypes import Array
from opserve_server.tokenization.offsets import Token

# The names, and their meanings, are those of transformers' `aggregation_strategy`.
Aggregation: TypeAlias = Literal["none", "simple", "first", "average", "max"]

# BIO, BIOES, BILOU and BMES put the position first; Paddle's LAC puts it last.
_POSITION = re.compile(r"([BIESLUM])-(.+)|(.+)-([BIES])")
_OPENS, _CLOSES = "BSU", "ELSU"


@dataclass(frozen=True)
class Span:
    label: str
    score: float
    start: int
    end: int


def find_spans(tokens: Sequence[Token], probabilities: Array, names: Array, aggregation: Aggregation) -> list[Span]:
    """`probabilities` has a row for each of `tokens`, and a column for each of `names`."""
    units = [
        Span(names[scores.argmax()], scores.max(), tokens[group[0]].start, tokens[group[-1]].end)
        for group in _words(tokens, whole=aggregation not in ("none", "simple"))
        for scores in [_of_word(probabilities[group], aggregation)]
    ]
    return units if aggregation == "none" else list(_joined(units))


def _words(tokens: Sequence[Token], whole: bool) -> list[list[int]]:
    groups: list[list[int]] = []
    for place, token in enumerate(tokens):
        if token.start == token.end:
            continue
        if whole and token.continues and groups:
            groups[-1].append(place)
        else:
            groups.append([place])
    return groups


def _of_word(probabilities: Array, aggregation: Aggregation) -> Array:
    if aggregation == "average":
        return np.asarray(probabilities.mean(0))
    return np.asarray(probabilities[probabilities.max(1).argmax() if aggregation == "max" else 0])


def _joined(units: Sequence[Span]) -> Iterator[Span]:
    runs: list[tuple[str, list[Span]]] = []
    open_kind = None
    for unit in units:
        match = _POSITION.fullmatch(unit.label)
        position, kind = (match[1] or match[4], match[2] or match[3]) if match else ("I", unit.label)
        if kind != open_kind or position in _OPENS:
            runs.append((kind, []))
        runs[-1][1].append(unit)
        open_kind = None if position in _CLOSES else kind
    for kind, run in runs:
        yield Span(kind, sum(unit.score for unit in run) / len(run), run[0].start, run[-1].end)

"""The `tag` op: labelled spans of a text, from a score for each token and class."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.ragged import PaddedSpec
from opserve_protos.validation import TEXT_INPUTS
from opserve_protos.wording import listed
from opserve_server.base.config.parsing import parse
from opserve_server.base.errors import StartupError
from opserve_server.base.side_files import tokenizer_in
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Neighbours, Setup, Signature, Tensors
from opserve_server.ops.labels.scores import (
    Labeller,
    Probability,
    ScoreOptions,
    labelling_step,
    padded_columns,
    parameter,
)
from opserve_server.ops.sentence_transformers import read_text_recipe
from opserve_server.ops.text.text_reader import TokenizerOptions, open_tokenizer
from opserve_server.runtime.input_roles import input_roles, role_of
from opserve_server.tokenization.offsets import Aligner, Token
from opserve_server.tokenization.text_tokenizer import load_text_tokenizer

# The names, and their meanings, are those of transformers' `aggregation_strategy`.
Aggregation: TypeAlias = Literal["none", "simple", "first", "average", "max"]

# BIO, BIOES, BILOU and BMES put the position first; Paddle's LAC puts it last.
_POSITION = re.compile(r"([BIESLUM])-(.+)|(.+)-([BIES])")
_OPENS, _CLOSES = "BSU", "ELSU"
_TYPES = {"spans": "string", "labels": "string", "scores": "float32", "starts": "int64", "ends": "int64"}
_OUTPUTS = {name: PaddedSpec(name, dtype, (-1, -1), optional=True) for name, dtype in _TYPES.items()}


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


@dataclass(frozen=True, kw_only=True)
class _Options(ScoreOptions, TokenizerOptions):
    aggregation: Aggregation = "simple"
    threshold: Probability | None = None
    ignore: tuple[str, ...] = ("O",)


class Tag(Labeller):
    """Rows with fewer spans than others are padded at the end, with the start -1."""

    ignores_padding = True
    request_parameters = ("aggregation", "threshold", "ignore")

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        def has_tokenizer() -> object:
            file = tokenizer_in(model.folder)
            return file and load_text_tokenizer(file, None, read_text_recipe(model.folder).lowercase, (), False)

        return labelling_step(
            model, ("ForTokenClassification",), 3, lambda: model.settings.tokenizer or has_tokenizer()
        )

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        tokenizer = neighbours.options_of("text_reader", "before", "tokenizer", "lowercase", "special_tokens")
        return {**super().default_options(neighbours), **tokenizer}

    def __init__(self, setup: Setup) -> None:
        self._options = options = parse(_Options, setup.options, "")
        self._find_model(options, setup)
        self._tokenizer = open_tokenizer(options, setup, self._folder)
        self._aligner = Aligner(self._tokenizer)

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        tokens = {name: spec for name, spec in incoming.items() if role_of(name) or spec.id_limit}
        self._names = {role: name for name, role in input_roles(tokens).items()}
        if "ids" not in self._names or not incoming.keys() & set(TEXT_INPUTS):
            raise StartupError(f"it needs the text and token ids of a text_reader step, but gets {listed(incoming)}")
        return Signature([self._find_scores(incoming, rank=3)], list(_OUTPUTS.values()))

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        texts = next((inputs[name] for name in TEXT_INPUTS if name in inputs), None)
        if texts is None or "text_pair" in inputs:
            if wanted := [name for name in ctx.fetch if name in _OUTPUTS]:
                raise InvalidArgument(
                    f'fetch has {listed(wanted)}, which needs one text in each row; send "words", not tokens or pairs'
                )
            return {}
        rows = self._spans(texts.tolist(), inputs, ctx)
        findings = [
            [(text[span.start : span.end], span.label, span.score, span.start, span.end) for span in spans]
            for text, spans in zip(texts, rows, strict=True)
        ]
        return padded_columns(findings, list(_OUTPUTS.values()))

    def _spans(self, texts: list[str], inputs: Tensors, ctx: Context) -> list[list[Span]]:
        aggregation, threshold, ignore = (parameter(self._options, key, ctx) for key in self.request_parameters)
        if ctx.parameters.get("prompt") or ctx.parameters.get("prompt_name"):
            raise InvalidArgument("the request has a prompt, whose spans would lie outside the text; leave it out")
        probabilities, _ = self._probabilities(inputs[self._input])
        names = self._labels.of(np.arange(probabilities.shape[2]))
        ids = inputs[self._names["ids"]].reshape(len(texts), -1)
        mask = (
            inputs[self._names["mask"]].reshape(ids.shape) if "mask" in self._names else ids != self._tokenizer.pad_id
        )
        rows = []
        for row, text in enumerate(texts):
            seen = np.flatnonzero(mask[row])
            own = slice(seen[0] + self._aligner.before, seen[-1] + 1 - self._aligner.after)
            tokens = self._aligner.align(text, ids[row, own].tolist())
            spans = find_spans(tokens, probabilities[row, own], names, aggregation)
            rows.append(
                [span for span in spans if span.label not in ignore and (threshold is None or span.score > threshold)]
            )
        return rows

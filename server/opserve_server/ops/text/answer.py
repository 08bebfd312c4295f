"""The `answer` op: the spans of a context that answer a question, chosen as transformers 4's pipeline does."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.ragged import PaddedSpec
from opserve_protos.wording import listed
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import Count
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Neighbours, Op, Setup, Signature, Tensors
from opserve_server.ops.labels.scores import padded_columns, parameter, softmax
from opserve_server.ops.text.pair_reader import SOURCE_ROWS
from opserve_server.ops.text.question_reader import CONTEXT, SPAN_LOGITS, TOKEN_OFFSETS, QuestionReader

_TYPES = {"answers": "string", "scores": "float32", "starts": "int64", "ends": "int64"}
_OUTPUTS = [PaddedSpec(name, dtype, (-1, -1), optional=True) for name, dtype in _TYPES.items()]


@dataclass(frozen=True, kw_only=True)
class _Options:
    top_k: Annotated[int, Meta(ge=1, le=100)] = 1
    max_answer_len: Count = 15
    handle_impossible_answer: bool = False
    # As question_reader has it.
    align_to_words: bool = True
    start_logits: str = SPAN_LOGITS[0]
    end_logits: str = SPAN_LOGITS[1]


@dataclass
class _Span:
    text: str
    score: float
    start: int
    end: int
    window: int


class Answer(Op):
    """It gives the logits again, for the window that has each row's best answer."""

    exact_signature = skippable = ignores_padding = changes_rows = True
    shares_process = True
    request_parameters = ("top_k", "max_answer_len", "handle_impossible_answer", "align_to_words")

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        return QuestionReader.default_step(model) and DefaultStep("postprocess")

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        return neighbours.options_of("question_reader", "before", "align_to_words")

    def __init__(self, setup: Setup) -> None:
        self._options = parse(_Options, setup.options, "")
        self._logits = self._options.start_logits, self._options.end_logits

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        if TOKEN_OFFSETS.name not in incoming:
            raise StartupError(f"it needs the windows of a question_reader step, but gets {listed(incoming)}")
        floats = [name for name, spec in incoming.items() if dtypes.is_float(spec.dtype)]
        # Paddle's exports name their outputs after the last operator, so only their order tells them apart.
        if self._logits == SPAN_LOGITS and len(floats) == 2 and incoming.keys().isdisjoint(SPAN_LOGITS):
            self._logits = floats[0], floats[1]
        logits = [incoming.get(name) or TensorSpec(name, "float32", (-1, -1)) for name in self._logits]
        takes = [replace(spec, shape=(-1, -1)) for spec in logits]
        return Signature([*takes, CONTEXT, SOURCE_ROWS, TOKEN_OFFSETS], [*logits, *_OUTPUTS])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        logits = {name: inputs[name] for name in self._logits}
        if TOKEN_OFFSETS.name not in inputs:
            if wanted := [name for name in ctx.fetch if name in _TYPES]:
                raise InvalidArgument(f'fetch has {listed(wanted)}, which needs a "question" and its "context"')
            return logits
        options = replace(self._options, **{key: parameter(self._options, key, ctx) for key in self.request_parameters})
        both, rows, best_windows = np.stack(list(logits.values()), axis=1), [], []
        for row, text in enumerate(inputs[CONTEXT.name].tolist()):
            windows = np.flatnonzero(inputs[SOURCE_ROWS.name] == row)
            spans = _best_spans(text, both[windows], inputs[TOKEN_OFFSETS.name][windows], options)
            rows.append([(span.text, span.score, span.start, span.end) for span in spans])
            best_windows.append(windows[spans[0].window if spans else 0])
        return {name: array[best_windows] for name, array in logits.items()} | padded_columns(rows, _OUTPUTS)


def _best_spans(text: str, logits: Array, offsets: Array, options: _Options) -> list[_Span]:
    """`logits` are [windows, 2, tokens]. Spans that read the same are one answer, whose score is the sum of theirs."""
    found: dict[str, _Span] = {}
    no_answer = _Span("", 1, 0, 0, 0)
    # Several runs of tokens may widen to the same words.
    count = 2 * options.top_k + 10 if options.align_to_words else options.top_k
    for window, (own_logits, own_offsets) in enumerate(zip(logits, offsets, strict=True)):
        places = np.flatnonzero(own_offsets[:, 0] >= 0)
        starts, ends = softmax(own_logits[:, places])
        if not np.isfinite(starts + ends).all():
            raise InvalidArgument("the model's start and end logits are not finite, so it has no answer")
        if places[0] == 0:
            no_answer.score = min(no_answer.score, starts[0] * ends[0])
            places, starts, ends = places[1:], starts[1:], ends[1:]
        for first, last, score in _likeliest(starts, ends, options.max_answer_len, count):
            start, end = own_offsets[places[first], 0], own_offsets[places[last], 1]
            # A token may be only a space.
            if words := text[start:end].lstrip():
                span = _Span(words, 0, end - len(words), end, window)
                found.setdefault(words.lower(), span).score += score
    spans = [*found.values(), *[no_answer] * options.handle_impossible_answer]
    return sorted(spans, key=lambda span: -span.score)[: options.top_k]


def _likeliest(starts: Array, ends: Array, longest: int, count: int) -> Iterator[tuple[int, int, float]]:
    """The first token, the last token and the probability of the best spans, best first."""
    longest = min(longest, len(ends))
    scores = starts[:, np.newaxis] * np.lib.stride_tricks.sliding_window_view(np.pad(ends, (0, longest - 1)), longest)
    for first, more in zip(*np.unravel_index(np.argsort(-scores, None, "stable")[:count], scores.shape), strict=True):
        if first + more < len(ends):
            yield first, first + more, scores[first, more]

"""The `question_reader` op: pairs a question with each window of its context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, TextTooLong
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed, shown
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Signature, Tensors
from opserve_server.ops.labels.scores import parameter
from opserve_server.ops.text.pair_reader import PairReader, check_pair_count
from opserve_server.ops.text.text_reader import ReaderOptions, TextReader
from opserve_server.tokenization.offsets import Aligner, Token

QUESTION, CONTEXT = (TensorSpec(name, "string", (-1,), optional=True) for name in ("question", "context"))
# Where in the context each token starts and ends. The token that stands for no answer has 0, and the others -1.
TOKEN_OFFSETS = TensorSpec("token_offsets", "int64", (-1, -1, 2), optional=True)
SPAN_LOGITS = ("start_logits", "end_logits")
# transformers' defaults, which are what SQuAD's models were trained with.
_WINDOW, _OVERLAP = 384, 128


@dataclass(frozen=True, kw_only=True)
class _Options(ReaderOptions):
    doc_stride: Annotated[int, Meta(ge=0)] | None = None
    align_to_words: bool = True


class QuestionReader(PairReader):
    """Gives a row for each window."""

    request_parameters = (*TextReader.request_parameters, "doc_stride", "align_to_words")
    _schema = _Options

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        step = super().default_step(model)
        logits = [model.outputs.get(name) for name in SPAN_LOGITS]
        if not (step and all(spec and spec.batch_axis and len(spec.shape or ()) == 2 for spec in logits)):
            return None
        return DefaultStep(step.phase, step.options, replaces=["text_reader"])

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        if not self._refusal:
            self._aligner = Aligner(self._tokenizer)
        signature = super().signature(incoming)
        self._others = {spec.name for spec in signature.takes if spec.name not in incoming}
        return Signature([QUESTION, CONTEXT, *signature.takes], [*signature.gives, TOKEN_OFFSETS])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        names = [QUESTION.name, CONTEXT.name]
        if inputs.keys().isdisjoint(names):
            return super().run(inputs, ctx)
        if not inputs.keys() >= set(names) or inputs.keys() & self._others:
            raise InvalidArgument(f'the request has {listed(inputs)}; expected a "question" and its "context", alone')
        texts = inputs[CONTEXT.name].tolist()
        contexts, prompt = self._ids(texts), self._prompt(ctx.parameters)
        questions = self._ids([prompt + question for question in inputs[QUESTION.name].tolist()])
        if self._tokenizer.padding_side == "left":
            raise InvalidArgument("the model pads on the left, and so reads the context first, which opserve lacks")
        for name, rows in zip(names, (questions, contexts), strict=True):
            if [] in rows:
                raise InvalidArgument(f"row {rows.index([])} of {shown(name)} is empty")
        starts = [self._starts(row, len(questions[row]), len(contexts[row]), ctx) for row in range(len(texts))]
        counts = list(map(len, starts))
        check_pair_count(sum(counts), "windows of context")

        pairs, spans, whole_words = [], [], parameter(self._options, "align_to_words", ctx)
        for question, context, text, own_starts in zip(questions, contexts, texts, starts, strict=True):
            tokens, room = self._aligner.align(text, context), self._room(len(question), ctx)
            words = self._aligner.word_ids(text, tokens) if whole_words else range(len(tokens))
            first = self._template.before + len(question) + self._template.between
            for start in own_starts:
                pairs.append(self._template.join(question, context[start : start + room]))
                spans.append((first, _offsets(tokens[start : start + room], words[start : start + room])))
        tensors = self._pair_tensors(pairs, counts, ctx)
        offsets = np.full((*tensors[self._targets["ids"].name].shape[:2], 2), -1)
        offsets[:, : min(self._template.before, 1)] = 0
        for window, (first, own) in zip(offsets, spans, strict=True):
            window[first : first + len(own)] = own
        return tensors | {TOKEN_OFFSETS.name: offsets}

    def _window(self, ctx: Context) -> int:
        return self._limit(ctx.parameters.get("max_length", self._options.max_length or _WINDOW))

    def _room(self, question_length: int, ctx: Context) -> int:
        """How many of the context's tokens fit in a window."""
        return self._window(ctx) - self._special - question_length

    def _starts(self, row: int, question_length: int, context_length: int, ctx: Context) -> Sequence[int]:
        """The token of the context at which each window starts."""
        room, overlap = self._room(question_length, ctx), parameter(self._options, "doc_stride", ctx)
        if context_length <= room:
            return range(1)
        overlap = min(self._window(ctx) // 2, _OVERLAP) if overlap is None else overlap
        if room <= overlap:
            raise TextTooLong(
                f'row {row} of "question" has {question_length} tokens, which leaves {max(room, 0)} of a window of '
                f"{self._window(ctx)} for the context, but windows overlap by {overlap}; shorten the question, "
                "or lower the parameter doc_stride"
            )
        starts = range(0, context_length - overlap, room - overlap)
        # If padding would change the model's answers, the last window moves back, so that it is as long as the rest.
        return [*starts[:-1], context_length - room] if self._pad_id is None and not self._fixed_length else starts


def _offsets(tokens: Sequence[Token], word_ids: Sequence[int]) -> Array:
    """Each token has those of its word."""
    offsets = np.array([(token.start, token.end) for token in tokens])
    opens = np.diff(word_ids, prepend=-1) != 0
    firsts = np.flatnonzero(opens)
    words: Array = np.stack([offsets[firsts, 0], np.maximum.reduceat(offsets[:, 1], firsts)], axis=1)
    return np.asarray(words[opens.cumsum() - 1])

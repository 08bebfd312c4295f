"""One prompt's generation, from its logits to its share of the op's outputs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.metadata import TensorSpec
from opserve_server.generation.detokenizer import Detokenizer
from opserve_server.generation.logits_rules import Rules
from opserve_server.generation.prompt_lookup import PromptLookup
from opserve_server.generation.search import BeamSearch, Children, Sampler, Token
from opserve_server.tokenization.tokenizer import Tokenizer

OUTPUTS = (
    TensorSpec("text", "string", (-1,)),
    TensorSpec("ids", "int64", (-1, -1, -1)),
    TensorSpec("scores", "float32", (-1, -1)),
    TensorSpec("finish_reason", "string", (-1,)),
    TensorSpec("prompt_tokens", "int64", (-1,)),
    TensorSpec("completion_tokens", "int64", (-1,)),
    TensorSpec("cached_tokens", "int64", (-1,), optional=True),
    TensorSpec("logprobs", "string", (-1,), optional=True),
    TensorSpec("tool_calls", "string", (-1,), optional=True),
)
# JSON has no infinity. OpenAI writes this for a token that cannot occur.
_LEAST_LOGPROB = -9999.0


@dataclass(slots=True)
class News:
    """What a row has made since it last reported. `scores` and `count` are totals."""

    text: str = ""
    # Those behind `text`.
    tokens: list[Token] = field(default_factory=list)
    # For each beam.
    ids: list[list[int]] = field(default_factory=list)
    scores: Sequence[float] = (0.0,)
    count: int = 0
    finish_reason: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def taken(
        cls, detokenizer: Detokenizer, ids: list[list[int]], scores: Sequence[float], count: int, reason: str
    ) -> "News":
        (text, tokens), calls = detokenizer.take(last=bool(reason)), detokenizer.calls
        # Text that was held back to the end may hold a stop string.
        reason = "stop" if detokenizer.stopped else reason
        reason = "tool_calls" if reason == "stop" and calls and calls.count else reason
        return cls(text, tokens, ids, scores, count, reason, calls.take() if calls else [])

    def then(self, later: "News") -> "News":
        ids = [self.ids[0] + later.ids[0]] if self.ids else later.ids
        tokens, calls = self.tokens + later.tokens, self.calls + later.calls
        return News(self.text + later.text, tokens, ids, later.scores, later.count, later.finish_reason, calls)


@dataclass
class SampledRow:
    """A Row. Unless it `streams`, it reports only at its end."""

    prompt: Sequence[int]
    sampler: Sampler
    detokenizer: Detokenizer
    rules: Rules
    report: Callable[[News], None]
    streams: bool
    lookup: PromptLookup | None
    _unreported: list[int] = field(default_factory=list)
    _score: float = 0.0

    def advance(self, logits: Sequence[Array]) -> Children:
        token = self.sampler.draw(logits[0])
        self._unreported.append(token.id)
        self._score += token.logprob
        if token.id not in self.rules.ends:
            self.detokenizer.add(token)
        reason = "stop" if self.detokenizer.stopped else self.rules.finish_reason(self.sampler.output)
        if reason or self.streams:
            count = len(self.sampler.output)
            self.report(News.taken(self.detokenizer, [self._unreported], (self._score,), count, reason))
            self._unreported = []
        return [] if reason else [(0, token.id)]

    def guess(self) -> list[int]:
        output = self.sampler.output
        return self.lookup.guess(output, self.rules.most_tokens - len(output) - 1) if self.lookup else []


@dataclass
class SearchedRow:
    """A Row. The strings of `stop` do not steer the search; they cut the text of its best sequence."""

    prompt: Sequence[int]
    search: BeamSearch
    detokenizer: Detokenizer
    rules: Rules
    report: Callable[[News], None]

    def advance(self, logits: Sequence[Array]) -> Children:
        if children := self.search.advance(logits):
            return children
        finished = self.search.finished
        best = finished[0].tokens
        for token in best:
            if token.id not in self.rules.ends and not self.detokenizer.stopped:
                self.detokenizer.add(token)
        ids = [[token.id for token in hypothesis.tokens] for hypothesis in finished]
        reason = "stop" if self.detokenizer.stopped else self.rules.finish_reason(ids[0])
        self.report(News.taken(self.detokenizer, ids, [hypothesis.score for hypothesis in finished], len(best), reason))
        return []

    def guess(self) -> list[int]:
        return []


def to_tensors(rows: Sequence[News], beams: int, pad: int) -> dict[str, Array]:
    longest = max((len(beam) for row in rows for beam in row.ids), default=0)
    ids = np.full((len(rows), beams, longest), pad, np.int64)
    # A small vocabulary may have fewer sequences than beams.
    scores = np.full((len(rows), beams), -np.inf, np.float32)
    for number, row in enumerate(rows):
        scores[number, : len(row.scores)] = row.scores
        for beam, sequence in enumerate(row.ids):
            ids[number, beam, : len(sequence)] = sequence
    return {
        "text": np.array([row.text for row in rows], object),
        "ids": ids,
        "scores": scores,
        "finish_reason": np.array([row.finish_reason for row in rows], object),
        "completion_tokens": np.array([row.count for row in rows], np.int64),
    }


def logprobs_json(tokens: Sequence[Token], tokenizer: Tokenizer) -> str:
    def entry(id: int, logprob: float) -> dict[str, Any]:
        raw = tokenizer.bytes_of(id)
        return {"token": raw.decode(errors="replace"), "bytes": list(raw), "logprob": max(logprob, _LEAST_LOGPROB)}

    entries = [entry(token.id, token.logprob) | {"top": [entry(*other) for other in token.top]} for token in tokens]
    return json.dumps(entries, ensure_ascii=False)

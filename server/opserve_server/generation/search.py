"""Chooses tokens from logits, by sampling or by beam search. It knows no model, thread or text."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, InvalidArgument
from opserve_protos.wording import counted
from opserve_server.generation.logits_rules import Rules
from opserve_server.generation.settings import Plan
from opserve_server.generation.softmax import log_softmax

# The sequences that go on: for each, the place of its parent among the last step's, and its new token.
Children: TypeAlias = list[tuple[int, int]]
_COLUMNS = 512


class Token(NamedTuple):
    id: int
    # The model's own, before any penalty or temperature.
    logprob: float
    # The likeliest ids in its place with their log-probabilities, if they were asked for.
    top: Sequence[tuple[int, float]]


class Hypothesis(NamedTuple):
    score: float
    tokens: tuple[Token, ...]


class Sampler:
    """Draws one sequence's tokens. Row `row` of a seeded request always draws the same numbers.

    Unless it `scores`, it spares a softmax over the vocabulary, and its tokens' log-probabilities mean nothing.
    """

    def __init__(self, plan: Plan, rules: Rules, row: int, *, scores: bool = True) -> None:
        self._plan, self._rules, self._scores = plan, rules, scores
        self._topk = 0 if plan.sampling_method == "topp" else plan.topk
        self._topp = 1.0 if plan.sampling_method == "topk" else plan.topp
        self.output: list[int] = []
        if plan.samples:
            self._random = np.random.default_rng(None if plan.seed is None else [plan.seed % 2**64, row])

    def draw(self, logits: Array) -> Token:
        total = _log_total(logits) if self._scores else 0.0
        adjusted = self._rules.adjusted(logits, self.output)
        if adjusted[chosen := int(adjusted.argmax())] == -math.inf:
            raise _no_token_left(len(self.output))
        if self._plan.samples:
            chosen = self._sample(adjusted)
        self.output.append(chosen)
        return Token(chosen, float(logits[chosen]) - total, _alternatives(logits, total, self._plan))

    def _sample(self, logits: Array) -> int:
        ids = _best(logits, self._topk) if self._topk else None
        kept = logits if ids is None else logits[ids]
        # float32 cannot hold the smallest temperatures, and this one is as good as greedy.
        weights = np.exp((kept - kept.max()) / max(self._plan.temperature, 1e-10))
        _drop_unlikely(weights, self._topp, self._plan)
        mass = weights.cumsum(dtype=np.float64)
        place = mass.searchsorted(self._random.random() * mass[-1], "right")
        return int(place if ids is None else ids[place])


class BeamSearch:
    """Keeps `beam_size` sequences going, and the `beam_size` best that have ended in `finished`, best first.

    With `best_only`, it stops as soon as nothing can overtake the first of those.
    """

    def __init__(self, plan: Plan, rules: Rules, *, best_only: bool) -> None:
        self._plan, self._rules, self._best_only = plan, rules, best_only and not rules.may_raise_scores
        # Their scores are sums of log-probabilities, with no regard to length.
        self._live = [Hypothesis(0.0, ())]
        self.finished: list[Hypothesis] = []

    def advance(self, logits: Sequence[Array]) -> Children:
        """`logits` has a row for each sequence that is going on."""
        width, length = self._plan.beam_size, len(self._live[0].tokens) + 1
        outputs = [[token.id for token in beam.tokens] for beam in self._live]
        candidates = [
            found for parent, row in enumerate(logits) for found in self._candidates(parent, outputs[parent], row)
        ]
        if not candidates and not self.finished:
            raise _no_token_left(length - 1)
        candidates.sort(key=lambda candidate: -candidate[0])
        live, children = list[Hypothesis](), Children()
        for place, (_, score, parent, token) in enumerate(candidates):
            tokens = (*self._live[parent].tokens, token)
            if not self._rules.finish_reason([*outputs[parent], token.id]):
                live.append(Hypothesis(score, tokens))
                children.append((parent, token.id))
            elif place < width:
                self.finished.append(Hypothesis(score / self._divisor(length), tokens))
            if len(live) == width:
                break
        self.finished = sorted(self.finished, key=lambda hypothesis: -hypothesis.score)[:width]
        self._live = live
        return children if live and not self._settled(length) else []

    def _candidates(self, parent: int, output: list[int], logits: Array) -> list[tuple[float, float, int, Token]]:
        """Each with its merit in this step's contest, and its score."""
        plan, total = self._plan, _log_total(logits)
        # As in transformers, a search adjusts log-probabilities, where sampling adjusts logits.
        adjusted = self._rules.adjusted(logits - total, output)
        if plan.renormalize_logits and adjusted.max() > -math.inf:
            adjusted = adjusted - _log_total(adjusted)
        # Enough that a whole beam can go on, even if the best of them end.
        ids = _best(adjusted, plan.beam_size + len(self._rules.ends) + plan.beam_size * bool(plan.stop_strings))
        ids = ids[adjusted[ids] > -math.inf]
        top, divisor = _alternatives(logits, total, plan), self._divisor(len(output) + 1)
        found = []
        for rank, (id, gain, own) in enumerate(
            zip(ids.tolist(), adjusted[ids].tolist(), logits[ids].tolist(), strict=True)
        ):
            score = self._live[parent].score + gain
            found.append((score / divisor - plan.diverse_lambda * rank, score, parent, Token(id, own - total, top)))
        return found

    def _settled(self, length: int) -> bool:
        if not self.finished:
            return False
        plan, best = self._plan, max(beam.score for beam in self._live)
        now, at_most = best / self._divisor(length), best / self._divisor(self._rules.most_tokens)
        if self._best_only and max(now, at_most) <= self.finished[0].score:
            return True
        hope = at_most if plan.early_stopping == "never" and plan.length_penalty > 0 else now
        return len(self.finished) == plan.beam_size and (plan.early_stopping is True or hope <= self.finished[-1].score)

    def _divisor(self, length: int) -> float:
        offset = self._plan.length_offset
        return math.pow((offset + length) / (offset + 1), self._plan.length_penalty)


def _no_token_left(count: int) -> InvalidArgument:
    return InvalidArgument(
        f"after {counted(count, 'token')}, the settings forbid every token; relax no_repeat_ngram_size or "
        "min_tokens, or set ignore_generation_config"
    )


def _drop_unlikely(weights: Array, topp: float, plan: Plan) -> None:
    """Sets weights to 0, in transformers' order. The largest is 1, and each cut sees what the last one left."""
    if topp < 1:
        falling = np.sort(weights)[::-1]
        mass = falling.cumsum(dtype=np.float64)
        weights[weights < falling[mass.searchsorted(topp * mass[-1])]] = 0
    if plan.min_p:
        weights[weights < plan.min_p] = 0
    if plan.typical_p < 1:
        surprise, entropy = _surprise(weights)
        distance = abs(surprise - entropy)
        order = distance.argsort()
        mass = weights[order].cumsum(dtype=np.float64)
        weights[distance > distance[order[mass.searchsorted(plan.typical_p * mass[-1])]]] = 0
    if plan.epsilon_cutoff:
        weights[weights < min(plan.epsilon_cutoff * weights.sum(), weights.max())] = 0
    if plan.eta_cutoff:
        share = min(plan.eta_cutoff, math.sqrt(plan.eta_cutoff) * math.exp(-_surprise(weights)[1]))
        weights[weights < min(share * weights.sum(), weights.max())] = 0


def _surprise(weights: Array) -> tuple[Array, float]:
    """Each token's negative log-probability, and the mean of that, which is the entropy."""
    shares = weights / weights.sum()
    surprise = -np.log(np.maximum(shares, np.finfo(np.float32).tiny))
    return surprise, float(shares @ surprise)


def _log_total(logits: Array) -> float:
    """What to subtract from logits to get log-probabilities."""
    peak = float(logits[place := logits.argmax()])
    if not math.isfinite(peak):
        raise Internal(f"the model gave a logit of {peak}")
    return peak - float(log_softmax(logits)[place])


def _best(values: Array, count: int) -> Array:
    """The places of the largest values, largest first. Of equals, the earlier comes first."""
    if count <= _COLUMNS <= len(values):
        # `count` columns reach this floor, so no value below it is wanted. That spares sorting nearly all.
        peaks = values[: len(values) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(0)
        peaks.sort()
        places = (values >= peaks[-count]).nonzero()[0]
    else:
        places = np.arange(len(values))
    best: Array = places[(-values[places]).argsort(kind="stable")[:count]]
    return best


def _alternatives(logits: Array, total: float, plan: Plan) -> list[tuple[int, float]]:
    return [(int(id), float(logits[id]) - total) for id in _best(logits, plan.logprobs)] if plan.logprobs else []

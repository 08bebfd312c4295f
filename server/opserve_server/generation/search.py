"""Chooses tokens from logits, by sampling or by beam search. It knows no model, thread or text."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal
from opserve_server.generation.settings import Plan

# The sequences that go on: for each, the place of its parent among the last step's, and its new token.
Children: TypeAlias = list[tuple[int, int]]
_COLUMNS = 512
# Further below the peak, exp gives numbers too small to count, and is several times slower.
_NEGLIGIBLE = -80.0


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
    """Draws one sequence's tokens. Row `row` of a seeded request always draws the same numbers."""

    def __init__(self, plan: Plan, row: int) -> None:
        self._plan = plan
        self._topk = 0 if plan.sampling_method == "topp" else plan.topk
        self._topp = 1.0 if plan.sampling_method == "topk" else plan.topp
        self._counts = Counter[int]()
        if plan.temperature:
            self._random = np.random.default_rng(None if plan.seed is None else [plan.seed % 2**64, row])

    def draw(self, logits: Array) -> Token:
        plan, total = self._plan, _log_total(logits)
        adjusted = _penalised(logits, self._counts, plan)
        chosen = self._sample(adjusted) if plan.temperature else int(adjusted.argmax())
        self._counts[chosen] += 1
        return Token(chosen, float(logits[chosen]) - total, _alternatives(logits, total, plan))

    def _sample(self, logits: Array) -> int:
        ids = _best(logits, self._topk) if self._topk else None
        kept = logits if ids is None else logits[ids]
        # float32 cannot hold the smallest temperatures, and this one is as good as greedy.
        weights = np.exp((kept - kept.max()) / max(self._plan.temperature, 1e-10))
        if self._topp < 1:
            falling = np.sort(weights)[::-1]
            mass = falling.cumsum(dtype=np.float64)
            weights[weights < falling[mass.searchsorted(self._topp * mass[-1])]] = 0
        mass = weights.cumsum(dtype=np.float64)
        place = mass.searchsorted(self._random.random() * mass[-1], "right")
        return int(place if ids is None else ids[place])


class BeamSearch:
    """Keeps `beam_size` sequences going, and the `beam_size` best that have ended in `finished`, best first.

    With `best_only`, it stops as soon as nothing can overtake the first of those.
    """

    def __init__(self, plan: Plan, ends: Collection[int], most_tokens: int, *, best_only: bool) -> None:
        self._plan, self._ends, self._most_tokens, self._best_only = plan, ends, most_tokens, best_only
        self._penalises = bool(plan.presence_penalty or plan.frequency_penalty)
        # Their scores are sums of log-probabilities, with no regard to length.
        self._live = [Hypothesis(0.0, ())]
        self.finished: list[Hypothesis] = []

    def advance(self, logits: Sequence[Array]) -> Children:
        """`logits` has a row for each sequence that is going on."""
        width, length = self._plan.beam_size, len(self._live[0].tokens) + 1
        candidates = [found for parent, row in enumerate(logits) for found in self._candidates(parent, row)]
        candidates.sort(key=lambda candidate: -candidate[0])
        live, children = list[Hypothesis](), Children()
        for place, (_, score, parent, token) in enumerate(candidates):
            tokens = (*self._live[parent].tokens, token)
            if token.id not in self._ends and length < self._most_tokens:
                live.append(Hypothesis(score, tokens))
                children.append((parent, token.id))
            elif place < width:
                self.finished.append(Hypothesis(score / self._divisor(length), tokens))
            if len(live) == width:
                break
        self.finished = sorted(self.finished, key=lambda hypothesis: -hypothesis.score)[:width]
        self._live = live
        return children if live and not self._settled(length) else []

    def _candidates(self, parent: int, logits: Array) -> list[tuple[float, float, int, Token]]:
        """Each with its merit in this step's contest, and its score."""
        plan, beam, total = self._plan, self._live[parent], _log_total(logits)
        adjusted = _penalised(logits, Counter(token.id for token in beam.tokens), plan) if self._penalises else logits
        # Enough that a whole beam can go on, even if the best of them end.
        ids = _best(adjusted, plan.beam_size + len(self._ends))
        top, divisor = _alternatives(logits, total, plan), self._divisor(len(beam.tokens) + 1)
        found = []
        for rank, (id, logit, own) in enumerate(
            zip(ids.tolist(), adjusted[ids].tolist(), logits[ids].tolist(), strict=True)
        ):
            score = beam.score + logit - total
            found.append((score / divisor - plan.diverse_lambda * rank, score, parent, Token(id, own - total, top)))
        return found

    def _settled(self, length: int) -> bool:
        if not self.finished:
            return False
        best = max(beam.score for beam in self._live)
        now, at_most = best / self._divisor(length), best / self._divisor(self._most_tokens)
        if self._best_only and not self._penalises and max(now, at_most) <= self.finished[0].score:
            return True
        return len(self.finished) == self._plan.beam_size and now <= self.finished[-1].score

    def _divisor(self, length: int) -> float:
        return math.pow((5 + length) / 6, self._plan.length_penalty)


def _log_total(logits: Array) -> float:
    """What to subtract from logits to get log-probabilities."""
    peak = float(logits[logits.argmax()])
    if not math.isfinite(peak):
        raise Internal(f"the model gave a logit of {peak}")
    shifted = logits - peak
    shifted.clip(_NEGLIGIBLE, 0, out=shifted)
    return peak + math.log(np.einsum("i->", np.exp(shifted, out=shifted)))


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


def _penalised(logits: Array, counts: Counter[int], plan: Plan) -> Array:
    if not counts or not (plan.presence_penalty or plan.frequency_penalty):
        return logits
    adjusted = logits.copy()
    adjusted[list(counts)] -= plan.presence_penalty + plan.frequency_penalty * np.array(list(counts.values()))
    return adjusted


def _alternatives(logits: Array, total: float, plan: Plan) -> list[tuple[int, float]]:
    return [(int(id), float(logits[id]) - total) for id in _best(logits, plan.logprobs)] if plan.logprobs else []

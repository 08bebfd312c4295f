"""Applies a plan to one row, as transformers' logits processors and stopping criteria do."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opserve_protos.dtypes import Array
from opserve_server.generation.grammars import Guide
from opserve_server.generation.settings import Plan

# A gain that beats any score, and that float32 can still add up.
_LOG_OF_PLENTY = 40.0


class Rules:
    """`start` is the token that an encoder-decoder's output follows. A decoder's follows its `prompt`.

    `spell` gives a token's bytes.
    """

    def __init__(
        self,
        plan: Plan,
        prompt: Sequence[int],
        start: int | None,
        ends: Sequence[int],
        most_tokens: int,
        spell: Callable[[int], bytes],
        guide: Guide | None = None,
    ) -> None:
        self._guide = guide
        self._biased, self._biases = np.fromiter(plan.logit_bias, np.int64), np.array([*plan.logit_bias.values()])
        self._plan, self.ends, self.most_tokens, self._spell = plan, list(ends), most_tokens, spell
        self._prompt, self._lead = np.array(prompt, np.int64), list(prompt) if start is None else [start]
        self._least_tokens = plan.min_length - len(self._lead) if plan.min_tokens is None else plan.min_tokens
        self._forced_first = list(plan.forced_bos_token_id) if len(self._lead) == 1 else []
        self._forced_last = list(plan.forced_eos_token_id) if ends else []
        self._bad_words = [ids for ids in plan.bad_words_ids if len(ids) > 1 or ids[0] not in ends]
        self._stop_strings = [text.encode() for text in plan.stop_strings]
        self._counts_output = bool(plan.presence_penalty or plan.frequency_penalty)
        # Whether a longer sequence can have a larger sum than its start had.
        self.may_raise_scores = any(
            (self._counts_output, plan.sequence_bias, plan.logit_bias, plan.exponential_decay_length_penalty)
        )
        self._idle = not (
            self.may_raise_scores
            or guide
            or (plan.repetition_penalty, plan.encoder_repetition_penalty) != (1, 1)
            or plan.no_repeat_ngram_size
            or plan.encoder_no_repeat_ngram_size
            or self._least_tokens > 0
            or any((self._bad_words, self._forced_first, self._forced_last))
            or any((plan.suppress_tokens, plan.begin_suppress_tokens))
        )

    def adjusted(self, scores: Array, output: Sequence[int]) -> Array:
        """The scores of the token that follows `output`. The order of the steps is transformers'."""
        if self._idle:
            return scores
        plan, scores, count, history = self._plan, scores.copy(), len(output), [*self._lead, *output]
        scores[self._biased] += self._biases
        for ids, bias in plan.sequence_bias:
            if _leads_to(history, ids):
                scores[ids[-1]] += bias
        _discourage(scores, self._prompt, 1 / plan.encoder_repetition_penalty)
        _discourage(scores, history, plan.repetition_penalty)
        if self._counts_output and output:
            seen, times = np.unique(output, return_counts=True)
            scores[seen] -= plan.presence_penalty + plan.frequency_penalty * times

        scores[_followers(history, history, plan.no_repeat_ngram_size)] = -math.inf
        scores[_followers(self._prompt, history, plan.encoder_no_repeat_ngram_size)] = -math.inf
        scores[[ids[-1] for ids in self._bad_words if _leads_to(history, ids)]] = -math.inf
        if count < self._least_tokens:
            scores[self.ends] = -math.inf
        # A forced first token, such as BART's, comes before the text.
        if self._guide and count >= (skipped := bool(self._forced_first)):
            self._guide.mask(scores, list(output[skipped:]))
        for place, forced in ((0, self._forced_first), (self.most_tokens - 1, self._forced_last)):
            if forced and count == place:
                scores[:] = -math.inf
                scores[forced] = 0

        if (decay := plan.exponential_decay_length_penalty) and count > decay[0]:
            ends = [id for id in self.ends if scores[id] > -math.inf]
            scores[ends] += abs(scores[ends]) * math.expm1(min((count - decay[0]) * math.log(decay[1]), _LOG_OF_PLENTY))
        scores[list(plan.suppress_tokens)] = -math.inf
        if count == bool(self._forced_first):
            scores[list(plan.begin_suppress_tokens)] = -math.inf
        return scores

    def finish_reason(self, output: Sequence[int]) -> str:
        """Empty if `output` goes on. An end token that the limit forced is no sign that the model had finished."""
        at_limit = len(output) == self.most_tokens
        if not (at_limit and self._forced_last) and (output[-1] in self.ends or self._spells_a_stop(output)):
            return "stop"
        return "length" if at_limit else ""

    def _spells_a_stop(self, output: Sequence[int]) -> bool:
        """Whether one of `stop_strings` ends in the last token."""
        if not self._stop_strings:
            return False
        reach = max(map(len, self._stop_strings))
        pieces = list(map(self._spell, [*self._lead[-reach:], *output[-reach:]][-reach:]))
        text = b"".join(pieces)
        return any(stop in text[max(len(text) - len(pieces[-1]) - len(stop) + 1, 0) :] for stop in self._stop_strings)


def _leads_to(history: list[int], ids: Sequence[int]) -> bool:
    """Whether `history` ends with all of `ids` but the last."""
    return len(ids) == 1 or history[1 - len(ids) :] == list(ids[:-1])


def _discourage(scores: Array, ids: Sequence[int] | Array, factor: float) -> None:
    if factor != 1:
        places = np.asarray(ids)
        own = scores[places]
        scores[places] = np.where(own < 0, own * factor, own / factor)


def _followers(source: Sequence[int] | Array, history: list[int], size: int) -> Array:
    """The tokens that would make the end of `history` one of the n-grams of `source`."""
    if not 0 < size <= min(len(source), len(history) + 1):
        return np.empty(0, np.int64)
    ngrams = np.lib.stride_tricks.sliding_window_view(np.asarray(source), size)
    followers: Array = ngrams[(ngrams[:, :-1] == history[len(history) - size + 1 :]).all(1), -1]
    return followers

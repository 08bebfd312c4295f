"""Guesses a sequence's next tokens from an earlier place at which it said the same."""

from array import array
from collections.abc import Sequence

import numpy as np

# How many of the last tokens have to match, and how many are compared.
_LEAST_MATCH, _MOST_MATCH = 2, 8
# A run's cost hardly grows over its first few tokens, since it is spent on reading the weights.
_FIRST_SIZE, _MOST_SIZE = 3, 11
_LONGEST_REST = 32


class PromptLookup:
    """Guesses grow while they are right. After each that is wrong from its start, it rests for twice as long."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._tokens, self._start = array("q", prompt), len(prompt)
        self._guess: list[int] = []
        self._size, self._rest, self._resumes_at = _FIRST_SIZE, 0, 0

    def guess(self, output: Sequence[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow `output`, which is all that the sequence has made so far."""
        new = output[len(self._tokens) - self._start :]
        self._tokens.extend(new)
        if self._guess:
            self._learn(new)
        self._guess = self._look_up(min(self._size, most)) if len(self._tokens) >= self._resumes_at else []
        return self._guess

    def _learn(self, new: Sequence[int]) -> None:
        right = list(new[: len(self._guess)]) == self._guess
        self._size = min(2 * self._size - 1, _MOST_SIZE) if right else _FIRST_SIZE
        self._rest = 0 if new[0] == self._guess[0] else min(2 * self._rest or 1, _LONGEST_REST)
        self._resumes_at = len(self._tokens) + self._rest - 1

    def _look_up(self, size: int) -> list[int]:
        tokens = np.frombuffer(self._tokens, np.int64)
        ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
        while matched < min(_MOST_MATCH, len(tokens)):
            longer = ends[ends >= matched]
            if not len(longer := longer[tokens[longer - matched] == tokens[-1 - matched]]):
                break
            ends, matched = longer, matched + 1
        if matched < _LEAST_MATCH:
            return []
        # A match that is close behind is a loop, and goes round again.
        return list(np.resize(tokens[ends[-1] + 1 :][:size], size).tolist())

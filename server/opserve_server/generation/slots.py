"""Knows which tokens each slot of the cache holds, so that nothing is read or copied twice."""

import itertools
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from opserve_server.generation.model_runner import DecoderRunner, ModelRunner

# A hit shows in the time to the first token. If hits grew token by token, a caller could spell out another's prompt.
BLOCK = 16


@dataclass(slots=True)
class _Contents:
    # Only sequences of one scope share anything.
    scope: Hashable = None
    # A token's complement stands for it where no prompt may reuse its position.
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    last_used: int = 0

    @property
    def reusable(self) -> int:
        return int((np.frombuffer(self.tokens, np.int64) >= 0).sum())

    def shared_with(self, other: "_Contents") -> int:
        if self.scope != other.scope or not (length := min(len(self.tokens), len(other.tokens))):
            return 0
        differs = np.frombuffer(self.tokens, np.int64, length) != np.frombuffer(other.tokens, np.int64, length)
        return int(differs.argmax()) if differs.any() else length


class Slots:
    """A slot keeps its contents after its sequence ends, until another needs the room. Only a decoder reuses them."""

    def __init__(self, runner: ModelRunner, count: int) -> None:
        self._runner, self._decoder = runner, runner if isinstance(runner, DecoderRunner) else None
        self._contents = [_Contents() for _ in range(count)]
        self._clock = itertools.count(1)

    def __len__(self) -> int:
        return len(self._contents)

    def claim(self, prompt: Sequence[int], scope: Hashable, busy: Iterable[int]) -> tuple[int, int]:
        """A slot that is not `busy`, and how many of the prompt's tokens it now holds."""
        idle = sorted({*range(len(self))}.difference(busy))
        if not self._decoder:
            self._contents[idle[0]] = _Contents()
            return idle[0], 0
        for slot in idle:
            if not self._decoder.holds(slot):
                self._contents[slot] = _Contents()
        # The last token gives the logits, and a run of one token would round differently from a longer one.
        wanted = _Contents(scope, array("q", prompt[:-2]), next(self._clock))
        shared = [
            contents.shared_with(wanted) if self._decoder.holds(slot) else 0
            for slot, contents in enumerate(self._contents)
        ]
        source = shared.index(max(shared))
        hit = shared[source] // BLOCK * BLOCK

        def loss(slot: int) -> tuple[int, int]:
            """A chat's next turn takes the last one's slot. Otherwise, the slot that was used longest ago goes."""
            contents = self._contents[slot]
            continues = hit and shared[slot] >= hit and contents.reusable - shared[slot] < BLOCK
            return -1 if continues else contents.last_used, -shared[slot]

        target = min(idle, key=loss)
        if hit:
            self._contents[source].last_used = wanted.last_used
        self._contents[target] = _Contents()
        if shared[target] < hit:
            self._decoder.copy(source, target, shared[target], hit)
        del wanted.tokens[hit:]
        self._contents[target] = wanted
        return target, hit

    def add(self, slot: int, tokens: Sequence[int]) -> None:
        """Note the tokens that one run has put in a slot."""
        contents = self._contents[slot]
        reusable = len(tokens) > 1 or (self._decoder and self._decoder.precise)
        contents.tokens.extend(tokens if reusable else [~tokens[0]])
        contents.last_used = next(self._clock)

    def first_token(self, slot: int) -> int:
        """0 if the slot is empty."""
        token = next(iter(self._contents[slot].tokens), 0)
        return max(token, ~token)

    def fork(self, source: int, target: int) -> None:
        """Make `target` a copy of `source`."""
        original, start = self._contents[source], self._shared(source, target)
        self._contents[target] = _Contents()
        if not self._decoder:
            self._runner.move(source, target, len(original.tokens))
        elif start < len(original.tokens):
            self._decoder.copy(source, target, start, len(original.tokens))
        self._contents[target] = _Contents(original.scope, original.tokens[:], original.last_used)

    def exchange(self, source: int, target: int) -> None:
        """Move a sequence to `target`. A decoder's `source` then has what `target` had."""
        moved, displaced = self._contents[source], self._contents[target]
        start = self._shared(source, target)
        if not self._decoder or start == len(displaced.tokens):
            self.fork(source, target)
            del moved.tokens[start:]
            moved.scope, moved.last_used = displaced.scope, displaced.last_used
            return
        self._contents[source], self._contents[target] = _Contents(), _Contents()
        self._decoder.swap(source, target, start, max(len(moved.tokens), len(displaced.tokens)))
        self._contents[source], self._contents[target] = displaced, moved

    def _shared(self, first: int, second: int) -> int:
        if not (self._decoder and self._decoder.holds(first) and self._decoder.holds(second)):
            return 0
        return self._contents[first].shared_with(self._contents[second])

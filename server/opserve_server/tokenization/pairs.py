"""Joins two texts that are tokens already, so that a text which is in many pairs is tokenised once."""

from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers


@dataclass(frozen=True, slots=True)
class Pair:
    """As much of an Encoding as a model is given."""

    ids: list[int]
    type_ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)


class PairTemplate:
    """The special tokens that a tokenizer puts around a pair, found by having it encode one."""

    def __init__(self, compiled: tokenizers.CompiledTokenizer) -> None:
        bare, pair = compiled.encode("a", add_special_tokens=False).ids, compiled.encode(("a", "a"))
        self._ids, self._types, self._sample_length = pair.ids, pair.type_ids, len(bare)
        # How many come before the first text, and between the two.
        self.before = self._ids.index(bare[0])
        self._second = self._ids.index(bare[0], self.before + len(bare))
        self.between = self._second - self.before - len(bare)

    def join(self, first: Sequence[int], second: Sequence[int]) -> Pair:
        ids, types = self._ids.copy(), self._types.copy()
        for start, own in ((self._second, second), (self.before, first)):
            sample = slice(start, start + self._sample_length)
            ids[sample], types[sample] = own, [types[start]] * len(own)
        return Pair(ids, types)

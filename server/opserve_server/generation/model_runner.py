"""What the scheduler asks of a model. It knows nothing else about how, or where, the model runs."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal


class ModelRunner(Protocol):
    """A loaded model, with a cache that has one slot for each sequence or beam.

    One thread calls it at a time. Ids are below `vocabulary` and lengths fit the cache, so any exception is the
    model's or the machine's fault. It fails the sequences in that call, and the runner is used again.
    Logits are float32, and the caller may overwrite them.
    """

    # How many ids it takes, and how wide its logits are.
    vocabulary: int
    # What one position of one slot takes in the cache.
    token_bytes: int
    # The most tokens that one `prefill` is given. Only a DecoderRunner may read a prompt in parts.
    chunk: int

    def reserve(self, slots: int, length: int) -> None:
        """Make the cache, once, before any run, and take all of its memory.

        Raises StartupError if steps over that cache do not give the logits of one pass without it.
        """

    def prefill(self, slot: int, tokens: Sequence[int], start: int) -> Array:
        """Read part of a prompt into a slot that holds `start` tokens. Gives the next token's logits, [vocabulary].

        A model that encodes its prompt gives none: its first `step` is given the token that output starts from.
        """

    def step(self, tokens: Sequence[int], lengths: Sequence[int]) -> Array:
        """Add a token to each of the first slots, which hold `lengths` tokens. Gives logits, [slots, vocabulary]."""

    def move(self, source: int, target: int, length: int) -> None:
        """Make the slot `target` a copy of `source`, which holds `length` tokens."""

    def close(self) -> None: ...


@runtime_checkable
class DecoderRunner(ModelRunner, Protocol):
    """A position of its cache depends only on the tokens up to it, so sequences that begin alike can share some."""

    # Whether a token gets the same values, but for float32's rounding, from a `step` as from a `prefill`. If not, it
    # is only a `prefill` of two or more tokens that gives the same values however the prompt was divided.
    precise: bool
    # Whether a `step` of one slot gives noticeably other values than the same slot gets in a step of several.
    differs_alone: bool
    # Whether it is precise, and has `verify`. Known after `reserve`.
    verifies: bool

    def verify(self, slot: int, tokens: Sequence[int], start: int) -> Array:
        """As `prefill`, but gives the logits that follow each of the tokens, [tokens, vocabulary]."""

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        """Copy these positions. The slots are alike before `start`."""

    def swap(self, first: int, second: int, start: int, stop: int) -> None:
        """Exchange these positions. The slots are alike before `start`."""

    def holds(self, slot: int) -> bool:
        """False if what was put in the slot has been lost."""


def sound(logits: Array) -> Array:
    """Raises Internal for logits from which any token that was chosen would be arbitrary."""
    if not np.isfinite(logits.max()):
        raise Internal(
            "the model gave logits that are not finite; if it was exported at fp16, its values may not fit that, "
            "so convert it without --precision"
        )
    return logits

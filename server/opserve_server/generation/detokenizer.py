"""Turns a sequence's tokens into text as they come."""

import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from opserve_server.base.text_files import read_settings
from opserve_server.generation.search import Token
from opserve_server.generation.tool_calls import CallReader

# What a decoder gives for bytes that are not, or not yet, a character.
_UNFINISHED = "\ufffd"
_CONTEXT_TOKENS = 8
# What clean_up_tokenization_spaces takes the spaces out of, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# As far as the last space that none of those can reach across.
_CLEANABLE = re.compile(r"(.*(?<![ '])(?<! n)(?= ))?", re.DOTALL)


def cleans_up_spaces(tokenizer_file: Path, settings: dict[str, Any]) -> bool:
    """`settings` is tokenizer_config.json. transformers leaves the text of a BPE model alone unless it insists."""
    if not settings.get("clean_up_tokenization_spaces"):
        return False
    if tokenizer_file.suffix != ".json" or "merges" not in read_settings(tokenizer_file, {}).get("model", {}):
        return True
    return bool(settings.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"))


class Decodes(Protocol):
    def decode(self, ids: Sequence[int]) -> str: ...


class Detokenizer:
    """Holds back what may yet turn out to be half a character, or the start of a stop string.

    `context` is the ids that the text continues. They decide whether its first word has a space before it.
    `calls` takes calls of tools out of the text, so that no stop string can cut one.
    """

    def __init__(
        self,
        tokenizer: Decodes,
        stops: Sequence[str],
        context: Sequence[int],
        *,
        cleans_up: bool = False,
        calls: CallReader | None = None,
    ) -> None:
        self._tokenizer, self._stops, self._cleans_up = tokenizer, stops, cleans_up
        self.stopped, self.calls = False, calls
        # Ids whose text is known, which `_settled` counts, and then those whose text is not.
        self._ids = list(context[-_CONTEXT_TOKENS:])
        self._known = tokenizer.decode(self._ids)
        if self._known.endswith(_UNFINISHED):
            self._ids, self._known = [], ""
        self._settled = len(self._ids)
        # The text that has not been taken, and how much came before it.
        self._held, self._taken = "", 0
        self._undecoded: list[Token] = []
        # Each token that has not been taken, with where its text starts and ends.
        self._spans = deque[tuple[Token, int, int]]()

    def add(self, token: Token) -> None:
        self._ids.append(token.id)
        self._undecoded.append(token)
        text = self._tokenizer.decode(self._ids)
        if not text.endswith(_UNFINISHED) or any(stop in self._held + text[len(self._known) :] for stop in self._stops):
            self._settle(text)

    def take(self, *, last: bool) -> tuple[str, list[Token]]:
        """The text that is new and certain, and the tokens that made it."""
        if last and (self._undecoded or (self.calls and not self.stopped)):
            self._settle(self._tokenizer.decode(self._ids), last=True)
        certain = len(self._held) - (0 if last else self._doubtful())
        if self._cleans_up and not last and (cleanable := _CLEANABLE.match(self._held, 0, certain)):
            certain = cleanable.end()
        text, self._held = self._held[:certain], self._held[certain:]
        self._taken += certain
        tokens = []
        while self._spans and (last or self._spans[0][2] <= self._taken):
            token, start, _ = self._spans.popleft()
            tokens += [token] if start < self._taken or not self.stopped else []
        for spaced in _SPACED if self._cleans_up else ():
            text = text.replace(spaced, spaced.strip())
        return text, tokens

    def _settle(self, text: str, *, last: bool = False) -> None:
        new, start = text[len(self._known) :], self._taken + len(self._held)
        # Tokens with no text would be no context for the next.
        if new:
            del self._ids[: self._settled]
            self._known, self._settled = self._tokenizer.decode(self._ids), len(self._ids)
        new = self.calls.sift(new, last=last) if self.calls else new
        self._spans.extend((token, start, start + len(new)) for token in self._undecoded)
        self._undecoded.clear()
        before, self._held = len(self._held), self._held + new
        found = [self._held.find(stop, max(before - len(stop), 0)) for stop in self._stops]
        if found := [place for place in found if place >= 0]:
            self._held, self.stopped = self._held[: min(found)], True

    def _doubtful(self) -> int:
        """The length of the longest ending that a stop string begins with."""
        held = self._held
        for start in range(len(held) if self._stops else 0):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return len(held) - start
        return 0

"""Keeps a chat's messages as text, so that only its template makes the tokens that give the chat its structure."""

import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any

from opserve_server.tokenization.tokenizer import Tokenizer

# Lone surrogates, which no message can hold, since it comes as UTF-8.
_STAND_INS = range(0xD800, 0xE000)
_NO_CHARACTER = "\U0003fffd"


class ControlTokens:
    """The special tokens, and those other added tokens that are `listed`, or else that the `template` spells.

    `hide` swaps the first character of each one in a message for a stand-in. Whatever the rendered chat still spells is
    then the template's own, and `encode` puts the characters back.
    """

    def __init__(self, tokenizer: Tokenizer, template: str, listed: Collection[str] | None) -> None:
        self._compiled = tokenizer.compiled
        added = {token.content: (id, token.special) for id, token in self._compiled.added_tokens.items()}
        self._ids = {
            text: id
            for text, (id, special) in added.items()
            if special or (text in template and not text.isspace() if listed is None else text in listed)
        }
        self._texts = {id: text for text, id in self._ids.items()}
        # Ordinary text gives this one too, for a character that the vocabulary lacks.
        self._unknown = {id: self._texts.pop(id) for id in {*self._plain(_NO_CHARACTER)} if id in self._texts}
        self._written = re.compile(f"({_any_of(self._ids)})")
        # A message may also end in the middle of a token, for the next one to finish it.
        self._spelt = re.compile(rf"(?={_any_of(self._ids, unfinished=True)})\S")
        # A model's own answers hold tokens such as </think>, and its template looks for them.
        specials = [text for text in self._ids if added[text][1]]
        self._spelt_in_answers = re.compile(rf"(?={_any_of(specials, unfinished=True)})\S")
        self._restored = dict(zip(_STAND_INS, {text[0] for text in self._ids}, strict=False))
        self._stand_in = {letter: chr(code) for code, letter in self._restored.items()}

    def hide(self, message: dict[str, Any]) -> dict[str, Any]:
        """A tool's description is hidden as a user's message is."""
        pattern = self._spelt_in_answers if message.get("role") == "assistant" else self._spelt

        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {hidden(key): hidden(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(hidden, value))
            return pattern.sub(lambda found: self._stand_in[found[0]], value) if isinstance(value, str) else value

        return dict(hidden(message))

    def encode(self, chat: str) -> list[int]:
        """`chat` is what the template made of hidden messages."""
        pieces = [piece.translate(self._restored) for piece in self._written.split(chat)]
        texts, tokens = pieces[::2], pieces[1::2]
        if (ids := self._with_only("".join(pieces), tokens)) is not None:
            return ids
        ids = []
        for before, text, after in zip(["", *tokens], texts, [*tokens, ""], strict=True):
            # Its neighbours decide whether a text keeps the spaces at its ends, and whether it gains one.
            framed = self._with_only(before + text + after, filter(None, (before, after)))
            ids += self._as_text(text) if framed is None else framed[bool(before) : len(framed) - bool(after)]
            ids += [self._ids[after]] if after else []
        return ids

    def _with_only(self, text: str, tokens: Iterable[str]) -> list[int] | None:
        """The usual ids of `text`, if `tokens` are the only control tokens among them."""
        ids = self._compiled.encode(text, add_special_tokens=False).ids
        texts = self._texts | {id: token for id, token in self._unknown.items() if token in text}
        return ids if [texts[id] for id in ids if id in texts] == list(tokens) else None

    def _as_text(self, text: str) -> list[int]:
        """The tokenizer may still find a control token: one that is not special, or one of its vocabulary's pieces."""
        ids = self._plain(text)
        spelt = {id: self._letters(self._texts[id]) for id in self._texts.keys() & ids}
        return [part for id in ids for part in spelt.get(id, (id,))]

    def _letters(self, token: str) -> list[int]:
        # A lookup spares each letter the space that a tokenizer may put before a text.
        found = ((letter, self._compiled.token_to_id(letter) if letter.isascii() else None) for letter in token)
        return [part for letter, id in found for part in (self._plain(letter) if id is None else [id])]

    def _plain(self, text: str) -> list[int]:
        return self._compiled.encode(text, add_special_tokens=False, encode_special_tokens=True).ids


def _any_of(words: Iterable[str], *, unfinished: bool = False) -> str:
    """A pattern for the longest of `words`, as a tree, since a model may have thousands that start alike."""

    def rest(endings: list[str], *others: str) -> str:
        branches = [
            re.escape(letter) + rest([ending[1:] for ending in group], *[r"\s*\Z"] * unfinished)
            for letter, group in itertools.groupby(filter(None, endings), lambda ending: ending[0])
        ]
        return f"(?:{'|'.join([*branches, *others, *[''] * ('' in endings)])})"

    ordered = sorted(words)
    return rest(ordered) if ordered else "(?!)"

"""Finds where in a text each of its tokens came from, which tokenizers 1 does not record.

Tokens are matched against the text in order. Both are first folded, so that whatever a normaliser
may change (case, accents, width, spaces, control characters) does not count.
"""

import bisect
import codecs
import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opserve_protos.errors import Unimplemented
from opserve_server.tokenization.text_tokenizer import TextTokenizer
from opserve_server.tokenization.tokenizer import spelling

_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002ceaf\U0002f800-\U0002fa1f]")
# Where sentencepiece and GPT-2 split a text before they look for tokens. They read what `_as_ascii` gives.
_SPACED_WORD = re.compile(r"\s*\S+|\s+")
_BYTE_LEVEL_WORD = re.compile(r"'(?:[sdmt]|ll|ve|re)| ?[A-Za-z]+| ?\d+| ?[^\sA-Za-z\d]+|\s+(?!\S)|\s+")


@dataclass(frozen=True, slots=True)
class Token:
    """`text[start:end]` is the token's text, which is empty for one that is only a space or an accent."""

    start: int
    end: int
    # Whether it carries on the word of the token before.
    continues: bool


class Aligner:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._compiled, model = tokenizer.compiled, tokenizer.model
        self._cuts_the_start = tokenizer.truncation_side == "left"
        self._wordpiece = model["type"] == "WordPiece"
        # Only BERT's normaliser drops private-use and unassigned characters.
        dropped = ("Mn", "Z", "C") if self._wordpiece else ("Mn", "Z", "Cc", "Cf")
        self._fold = functools.lru_cache(2**14)(functools.partial(_folded, dropped))
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._suffix = model.get("end_of_word_suffix") or ""
        self._byte_level = bool(model.get("byte_level"))
        self._added = self._compiled.added_tokens.keys()
        unknown = model.get("unk_token")
        self._unknown_id = self._compiled.token_to_id(unknown) if unknown else model.get("unk_id")
        bare, whole = self._compiled.encode("a", add_special_tokens=False).ids, self._compiled.encode("a").ids
        # How many special tokens the tokenizer puts on each side of a text.
        self.before = whole.index(bare[0])
        self.after = len(whole) - len(bare) - self.before

    def align(self, text: str, ids: Sequence[int]) -> list[Token]:
        """`ids` are the text's own tokens, or what a cut has left of them."""
        if not self._cuts_the_start:
            return self._from_the_start(text, ids)
        whole = self._compiled.encode(text, add_special_tokens=False).ids
        return self._from_the_start(text, whole)[len(whole) - len(ids) :]

    def word_ids(self, text: str, tokens: Sequence[Token]) -> list[int]:
        """Tokens have the same number if the tokenizer took them from one word, by its own idea of a word."""
        if self._wordpiece:
            return list(itertools.accumulate(int(not token.continues) for token in tokens))
        pattern = _BYTE_LEVEL_WORD if self._byte_level else _SPACED_WORD
        ends = [word.end() for word in pattern.finditer("".join(map(_as_ascii, text)))]
        return [bisect.bisect(ends, token.start) for token in tokens]

    def _from_the_start(self, text: str, ids: Sequence[int]) -> list[Token]:
        names = self._compiled.decode_tokens(ids)
        pieces, unfinished = self._pieces(ids, names)
        cursor, tokens = _Cursor(text, self._fold), list[Token]()
        for place, token_id in enumerate(ids):
            found = cursor.take(pieces[place], unfinished[place])
            if found is None and token_id == self._unknown_id:
                following = next(filter(None, pieces[place + 1 :]), "")
                found = self._unknown_word(cursor) if self._wordpiece else cursor.take_until(following)
            if found is None:
                raise Unimplemented(
                    f"the tokenizer rewrites the text near character {cursor.place}, so its tokens have no offsets"
                )
            start, end = found
            if self._wordpiece:
                continues = names[place].startswith(self._prefix) and names[place] != self._prefix
            else:
                continues = 0 < start < end and not any(map(_ends_word, text[start - 1 : start + 1]))
            tokens.append(Token(start, end, continues))
        return tokens

    def _pieces(self, ids: Sequence[int], names: list[str]) -> tuple[list[str], list[bool]]:
        """Each token's folded text, and whether it also has some bytes of the letter after that."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces, unfinished, waiting = [], [False] * len(ids), list[int]()
        for place, (token_id, name) in enumerate(zip(ids, names, strict=True)):
            if text := decoder.decode(self._spelling(token_id, name)):
                while waiting:
                    unfinished[waiting.pop()] = bool(self._fold(text[0]))
            if decoder.getstate()[0]:
                waiting.append(place)
            pieces.append("".join(map(self._fold, text)))
        return pieces, unfinished

    def _spelling(self, token_id: int, name: str) -> bytes:
        if token_id in self._added:
            return name.encode()
        return spelling(name.removeprefix(self._prefix).removesuffix(self._suffix) or name, self._byte_level)

    def _unknown_word(self, cursor: "_Cursor") -> tuple[int, int] | None:
        """WordPiece gives up on a whole word at a time."""
        text = cursor.text
        while (start := cursor.place) < len(text):
            end = start + 1
            if not _ends_word(text[start]):
                while end < len(text) and not _ends_word(text[end]):
                    end += 1
            cursor.move_to(end)
            if self._unknown_id in self._compiled.encode(text[start:end], add_special_tokens=False).ids:
                return start, end
        return None


class _Cursor:
    def __init__(self, text: str, fold: Callable[[str], str]) -> None:
        self.text, self._fold = text, fold
        self.move_to(0)

    def move_to(self, place: int, rest: str = "") -> None:
        # One character can fold to several. `rest` is what no token has taken of the one before `place`.
        self.place, self._rest = place, rest

    def take(self, piece: str, unfinished: bool = False) -> tuple[int, int] | None:
        """Move past `piece`, if it comes next. `unfinished` means that it also has some bytes of what follows."""
        text, place, ahead = self.text, self.place, self._rest
        start = place - 1 if ahead else self._next_letter(place) if piece or unfinished else place
        while len(ahead) < len(piece) and place < len(text):
            ahead += self._fold(text[place])
            place += 1
        if not ahead.startswith(piece):
            return None
        self.move_to(place, ahead[len(piece) :])
        if unfinished:
            return start, min(self._next_letter(place) + 1, len(text))
        # An accent belongs with its letter.
        while piece and place < len(text) and unicodedata.category(text[place]) == "Mn":
            place += 1
        return (start, place) if piece else (place, place)

    def take_until(self, following: str) -> tuple[int, int]:
        """Move past a run of characters that the vocabulary lacks."""
        text = self.text
        start = self.place - 1 if self._rest else self._next_letter(self.place)
        for end in range(start, len(text)):
            self.move_to(end)
            if text[end].isspace() or (following and self.take(following)):
                break
        else:
            end = len(text)
        self.move_to(end)
        return start, end

    def _next_letter(self, place: int) -> int:
        while place < len(self.text) and not self._fold(self.text[place]):
            place += 1
        return place


def _folded(dropped: tuple[str, ...], character: str) -> str:
    """`dropped` are Unicode categories."""
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(
        part for part in plain if not unicodedata.category(part).startswith(dropped) and part not in "\u2581\ufffd"
    )


def _as_ascii(character: str) -> str:
    """One of the same kind, since `re` cannot name Unicode's categories."""
    if character.isascii():
        return character
    return "\t" if character.isspace() else {"L": "a", "N": "0"}.get(unicodedata.category(character)[0], "!")


@functools.lru_cache(2**14)
def _ends_word(character: str) -> bool:
    """BERT's rule: a space, or a character that is a word by itself."""
    category = unicodedata.category(character)
    return category[0] in "PZ" or character in string.punctuation + "\t\n\r" or bool(_IDEOGRAPH.match(character))

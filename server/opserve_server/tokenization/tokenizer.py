"""Loads a tokenizer.json, or a WordPiece vocab.txt, with the files that transformers reads beside it."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import tokenizers

from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError, explaining
from opserve_server.base.load_cache import cached_per_load
from opserve_server.base.text_files import Unsupported, read_text
from opserve_server.tokenization.tokenizer_classes import apply_class, from_vocabulary, piece_ids
from opserve_server.tokenization.tokenizer_config import TokenizerConfig, read_tokenizer_config

# A tokenizer.json, in the format of tokenizers 1.
Document: TypeAlias = dict[str, Any]

_MODELS = ("BPE", "Unigram", "WordLevel", "WordPiece")
# In GPT-2's alphabet a byte that prints stands for itself, and the others take the letters from 256 on.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTING} | {
    chr(letter): byte for letter, byte in enumerate(sorted({*range(256)} - {*_PRINTING}), 256)
}


@dataclass(frozen=True)
class Tokenizer:
    # Neither pads nor truncates unless a call asks it to.
    compiled: tokenizers.CompiledTokenizer
    # Whether its tokens spell bytes, in GPT-2's alphabet.
    byte_level: bool

    def decode(self, ids: Sequence[int]) -> str:
        return self.compiled.decode(ids, skip_special_tokens=True)

    def bytes_of(self, id: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        return spelling(self.compiled.id_to_token(id) or "", self.byte_level)


def spelling(token: str, byte_level: bool) -> bytes:
    if byte_level and all(letter in _BYTE_OF for letter in token):
        return bytes(_BYTE_OF[letter] for letter in token)
    if fallback := re.fullmatch("<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(fallback[1])
    return token.replace("\u2581", " ").encode()


@cached_per_load
def load_tokenizer(file: Path) -> Tokenizer:
    document = read_document(file, read_tokenizer_config(file.parent), lowercase=None)
    return Tokenizer(compile_document(document, file), (document["decoder"] or {}).get("type") == "ByteLevel")


def read_document(file: Path, config: TokenizerConfig, lowercase: bool | None) -> Document:
    """The tokenizer as transformers would build it. `lowercase` is for a vocab.txt, which does not record it."""
    with explaining(f"cannot read the tokenizer {file}: ", catch=OSError):
        text = read_text(file)
    try:
        if file.suffix.lower() == ".json":
            editable = tokenizers.Tokenizer.from_str(text)
            apply_class(editable, config)
        else:
            editable = from_vocabulary(text, config, lowercase)
        document: Document = json.loads(editable.to_str())
        if (kind := document["model"].get("type")) not in _MODELS:
            raise ValueError(f"its model is {shown(kind)}; expected one of {listed(_MODELS)}")
    except ValueError as fault:
        if _is_whole(file, text):
            raise Unsupported(f"cannot load the tokenizer {file.name}: {fault}") from None
        raise StartupError(f"cannot load the tokenizer {file}: {fault}") from None
    _add_tokens(document, config)
    return document


def compile_document(document: Document, file: Path) -> tokenizers.CompiledTokenizer:
    # Published files often pad and cut every text to the length that training happened to use.
    plain = document | {"padding": None, "truncation": None}
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(plain)).compile()
    except ValueError as fault:
        raise Unsupported(f"cannot load the tokenizer {file.name}: {fault}") from None


def _add_tokens(document: Document, config: TokenizerConfig) -> None:
    """Adds those that only the side files list."""
    ids = piece_ids(document)
    added = {token["content"]: token for token in document["added_tokens"]}
    extra = {name: tokenizers.AddedToken(name, special=True) for name in config.special_tokens if name in ids}
    extra = {name: token for name, token in extra.items() if name not in added}
    # The older files have no flags for a token, so those in tokenizer.json stand.
    flagged = "added_tokens_decoder" in config.fields
    extra |= {token.content: token for token in config.added if flagged or token.content not in added}
    ids |= {name: token["id"] for name, token in added.items()}
    free_ids = itertools.count(max(ids.values(), default=-1) + 1)
    for name, token in extra.items():
        added[name] = token.__getstate__() | {"id": ids[name] if name in ids else next(free_ids)}
        added[name]["special"] |= name in config.special_tokens
    document["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])


def _is_whole(file: Path, text: str) -> bool:
    try:
        return bool(json.loads(text) if file.suffix.lower() == ".json" else text.partition("\n")[0].strip())
    except ValueError:
        return False

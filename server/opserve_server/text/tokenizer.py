"""Loads a tokenizer.json, or a WordPiece vocab.txt, with the files that transformers reads beside it."""

import copy
import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from opserve_server.faults import StartupError
from opserve_server.text.settings_files import Unsupported
from opserve_server.text.tokenizer_classes import apply_class, from_vocabulary
from opserve_server.text.tokenizer_config import TokenizerConfig, read_tokenizer_config

# In GPT-2's alphabet a byte that prints stands for itself, and the others take the letters from 256 on.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTING} | {
    chr(letter): byte for letter, byte in enumerate(sorted({*range(256)} - {*_PRINTING}), 256)
}


@dataclass(frozen=True)
class Tokenizer:
    # Neither pads nor truncates unless a call asks it to.
    compiled: tokenizers.CompiledTokenizer
    pad_id: int
    max_length: int | None
    # Whether its tokens spell bytes, in GPT-2's alphabet.
    byte_level: bool

    def decode(self, ids: Sequence[int]) -> str:
        return self.compiled.decode(ids, skip_special_tokens=True)

    def bytes_of(self, id: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        token = self.compiled.id_to_token(id) or ""
        if self.byte_level and all(letter in _BYTE_OF for letter in token):
            return bytes(_BYTE_OF[letter] for letter in token)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(fallback[1])
        return token.replace("\u2581", " ").encode()


@functools.cache
def load_tokenizer(file: Path, lowercase: bool | None) -> Tokenizer:
    """`lowercase` is for a vocab.txt, which does not record it."""
    config = read_tokenizer_config(file.parent)
    editable, compiled = read_tokenizer(file, config, lowercase)
    byte_level = isinstance(editable.decoder, tokenizers.decoders.ByteLevel)
    return Tokenizer(compiled, find_pad_id(editable, compiled, config), config.max_length, byte_level)


def read_tokenizer(
    file: Path, config: TokenizerConfig, lowercase: bool | None
) -> tuple[tokenizers.Tokenizer, tokenizers.CompiledTokenizer]:
    """The tokenizer as transformers would build it. Only the first of the two keeps the file's padding and cut."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix.lower() == ".json":
            editable = tokenizers.Tokenizer.from_str(text)
            apply_class(editable, config)
        else:
            editable = from_vocabulary(text, config, lowercase)
        compiled = _compile(editable)
        known = {token.content for token in compiled.added_tokens.values()}
        # The older files have no flags for a token, so those in tokenizer.json stand.
        flagged = "added_tokens_decoder" in config.fields
        changes = editable.add_tokens([token for token in config.added if flagged or token.content not in known])
        known |= {token.content for token in config.added}
        unmarked = [
            name for name in config.special_tokens if name not in known and compiled.token_to_id(name) is not None
        ]
        changes += editable.add_special_tokens(unmarked)
        return editable, _compile(editable) if changes else compiled
    except UnicodeDecodeError as fault:
        raise StartupError(f"the tokenizer {file} is not UTF-8 text (at byte {fault.start})") from None
    except OSError as fault:
        raise StartupError(f"cannot read the tokenizer {file}: {fault.strerror}") from None
    except ValueError as fault:
        if _is_whole(file, text):
            raise Unsupported(f"cannot load the tokenizer {file.name}: {fault}") from None
        raise StartupError(f"cannot load the tokenizer {file}: {fault}") from None


def find_pad_id(editable: tokenizers.Tokenizer, compiled: tokenizers.CompiledTokenizer, config: TokenizerConfig) -> int:
    saved = editable.padding.pad_token if editable.padding else None
    ids = [compiled.token_to_id(name) for name in (config.token("pad_token"), saved) if name]
    # MPNet's vocabulary has both, and pads with the earlier one.
    usual = [id for name in ("[PAD]", "<pad>") if (id := compiled.token_to_id(name)) is not None]
    return next((id for id in ids if id is not None), min(usual, default=0))


def _compile(editable: tokenizers.Tokenizer) -> tokenizers.CompiledTokenizer:
    """Published files often pad and cut every text to the length that training happened to use."""
    plain = copy.copy(editable)
    plain.padding = plain.truncation = None
    return plain.compile()


def _is_whole(file: Path, text: str) -> bool:
    try:
        return bool(json.loads(text) if file.suffix.lower() == ".json" else text.partition("\n")[0].strip())
    except ValueError:
        return False

"""Loads a tokenizer.json, or makes BERT's tokenizer from a WordPiece vocab.txt."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from opserve_protos.wording import listed
from opserve_server.faults import StartupError
from opserve_server.text.settings_files import read_settings

_BERT_REQUIRED = ("[CLS]", "[SEP]", "[UNK]")
_BERT_SPECIAL = (*_BERT_REQUIRED, "[PAD]", "[MASK]")
# transformers writes 1e30 for "no limit".
_UNLIMITED = 10**9
# In GPT-2's alphabet a byte that prints stands for itself, and the others take the letters from 256 on.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTING} | {
    chr(letter): byte for letter, byte in enumerate(sorted({*range(256)} - {*_PRINTING}), 256)
}


class ForeignTokenizer(StartupError):
    """The file is whole, but is not a tokenizer of a kind that we can run."""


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
    settings = read_settings(file.parent / "tokenizer_config.json", {})
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix.lower() == ".json":
            editable = tokenizers.Tokenizer.from_str(text)
        else:
            editable = _wordpiece(text, settings, lowercase)
        # Published files often pad and cut every text to the length that training happened to use.
        padding, editable.padding, editable.truncation = editable.padding, None, None
        compiled = editable.compile()
    except UnicodeDecodeError as fault:
        raise StartupError(f"the tokenizer {file} is not UTF-8 text (at byte {fault.start})") from None
    except OSError as fault:
        raise StartupError(f"cannot read the tokenizer {file}: {fault.strerror}") from None
    except ValueError as fault:
        kind = ForeignTokenizer if _is_whole(file, text) else StartupError
        raise kind(f"cannot load the tokenizer {file}: {fault}") from None

    pad_token = settings.get("pad_token")
    pad_token = pad_token.get("content") if isinstance(pad_token, dict) else pad_token
    pad_ids = (compiled.token_to_id(token) for token in (pad_token, "[PAD]", "<pad>") if token)
    pad_id = padding.pad_id if padding else next((found for found in pad_ids if found is not None), 0)
    longest = settings.get("model_max_length")
    byte_level = isinstance(editable.decoder, tokenizers.decoders.ByteLevel)
    return Tokenizer(compiled, pad_id, int(longest) if longest and longest < _UNLIMITED else None, byte_level)


def _is_whole(file: Path, text: str) -> bool:
    try:
        return bool(json.loads(text) if file.suffix.lower() == ".json" else text.partition("\n")[0].strip())
    except ValueError:
        return False


def _wordpiece(text: str, settings: dict[str, Any], lowercase: bool | None) -> tokenizers.Tokenizer:
    # A token's id is its line's number. Not splitlines(): Chinese vocabularies have U+2028 as a token.
    tokens = [line.strip(" \t") for line in text.rstrip("\n \t").split("\n")]
    if not tokens[0]:
        raise ValueError("line 1 is blank, which would shift every id")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if missing := [token for token in _BERT_REQUIRED if token not in vocabulary]:
        raise ValueError(f"it lacks {listed(missing)}; expected a WordPiece vocabulary, one token on each line")
    if lowercase is None:
        cased = any(re.fullmatch("[A-Z][A-Za-z]*", token) for token in tokens)
        lowercase = bool(settings.get("do_lower_case", not cased))

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, max_input_chars_per_word=100))
    tokenizer.add_special_tokens([token for token in _BERT_SPECIAL if token in vocabulary])
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=lowercase,
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    start, separator = [vocabulary["[CLS]"]], [vocabulary["[SEP]"]]
    single: list[dict[str, Any]] = [{"ids": start}, {"seq": "A"}, {"ids": separator}]
    pair = [*single, {"seq": "B", "type_id": 1}, {"ids": separator, "type_id": 1}]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single, pair)
    return tokenizer

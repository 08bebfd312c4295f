"""The tokenizer for a model that does not generate. What a caller's text spells never becomes a special token.

Turning off the matching of special tokens is not enough, since a sentencepiece vocabulary also holds `</s>` as an
ordinary piece. So each special token gets a random name in place of its own, which only our own prompts use.
"""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from opserve_protos.wording import listed
from opserve_server.base.errors import StartupError
from opserve_server.base.load_cache import cached_per_load
from opserve_server.tokenization.tokenizer import Document, compile_document, read_document
from opserve_server.tokenization.tokenizer_classes import PADS_ON_THE_LEFT, check_class
from opserve_server.tokenization.tokenizer_config import Side, read_tokenizer_config


@dataclass(frozen=True)
class TextTokenizer:
    # Neither pads nor truncates unless a call asks it to.
    compiled: tokenizers.CompiledTokenizer
    pad_id: int
    max_length: int | None
    truncation_side: Side
    padding_side: Side
    # Whether the model is told which text of a pair each token is from.
    gives_segments: bool
    # The "model" of its tokenizer.json, without the vocabulary.
    model: Mapping[str, Any]
    _hidden_names: Mapping[str, str]

    def as_template(self, text: str) -> str:
        """`text`, rewritten so that the special tokens that it spells count as such."""
        names = sorted(self._hidden_names, key=len, reverse=True)
        pattern = "|".join(map(re.escape, names))
        return re.sub(pattern, lambda found: self._hidden_names[found[0]], text) if names else text

    def prefix_length(self, prompt: str) -> int:
        """How many tokens come before a text that follows `prompt`, as sentence-transformers counts them."""
        ids = self.compiled.encode(prompt).ids
        last = self.compiled.added_tokens.get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)


@cached_per_load
def load_text_tokenizer(
    file: Path, lowercase: bool | None, lower_first: bool, spellable: tuple[str, ...], fills_masks: bool
) -> TextTokenizer:
    """`lowercase` is for a vocab.txt, and `lower_first` puts a text in small letters before any other step.

    A text may still spell the special tokens in `spellable`, and the mask token if the model `fills_masks`.
    """
    config = read_tokenizer_config(file.parent)
    check_class(config)
    document = read_document(file, config, lowercase)
    # A token of one character, such as CLIP's "!" for padding, is the only way to write that character.
    added = document["added_tokens"]
    special = {token["content"] for token in added if token["special"] and len(token["content"]) > 1}
    if unknown := set(spellable) - special:
        raise StartupError(
            f"special_tokens has {listed(sorted(unknown))}; the tokenizer's are {listed(sorted(special))}"
        )
    masks = {config.token("mask_token"), "[MASK]", "<mask>"} if fills_masks else set()
    names = {name: secrets.token_hex(12) for name in special - set(spellable) - masks}

    _rename(document, names)
    if lower_first:
        first = document["normalizer"] or {"normalizers": []}
        document["normalizer"] = {
            "type": "Sequence",
            "normalizers": [{"type": "Lowercase"}, *first.get("normalizers", [first])],
        }
    compiled = compile_document(document | {"role_to_token": None}, file)
    inputs = config.fields.get("model_input_names")

    def ids_of(*tokens: str | None) -> list[int]:
        return [id for token in tokens if token and (id := compiled.token_to_id(names.get(token, token))) is not None]

    # MPNet's vocabulary has both of the usual names, and pads with the earlier one.
    pads = ids_of(config.token("pad_token"), (document["padding"] or {}).get("pad_token"))
    pads += sorted(ids_of("[PAD]", "<pad>"))
    return TextTokenizer(
        compiled,
        next(iter(pads), 0),
        config.max_length,
        config.side("truncation_side", "right", document["truncation"]),
        config.side("padding_side", "left" if config.kind in PADS_ON_THE_LEFT else "right", document["padding"]),
        "token_type_ids" in inputs if inputs else config.kind != "DistilBert",
        {key: value for key, value in document["model"].items() if key not in ("vocab", "merges")},
        names,
    )


def _rename(document: Document, names: Mapping[str, str]) -> None:
    """Every token keeps its id."""
    for token in document["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    model = document["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): id for piece, id in model["vocab"].items()}
    else:
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if names.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]

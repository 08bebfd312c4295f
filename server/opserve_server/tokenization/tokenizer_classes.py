"""What each of transformers' tokenizer classes does with a vocabulary.

A class takes the vocabulary from tokenizer.json, but builds the other parts again from tokenizer_config.json.
So where the two files disagree, the second one wins.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import tokenizers
from tokenizers import normalizers, piece_normalizers, pre_tokenizers, processors

from opserve_protos.wording import listed
from opserve_server.base.text_files import Unsupported
from opserve_server.tokenization.tokenizer_config import TokenizerConfig

_WORDPIECE = {
    *("Bert", "BertLegacy", "ConvBert", "DistilBert", "DPRContextEncoder", "DPRQuestionEncoder", "Electra"),
    *("LayoutLM", "Lxmert", "MobileBert", "MPNet", "Realm", "RetriBert", "SqueezeBert"),
    # PaddleNLP's.
    *("Ernie", "ErnieGram", "NeZha", "PPMiniLM", "RobertaChinese", "Skep", "TinyBert"),
}
_BYTE_LEVEL = {"Bart", "CodeGen", "Deberta", "GPT2", "Longformer", "Roberta"}
# These split text in Python, so a tokenizer.json beside them is not what transformers runs.
_IN_PYTHON = {
    *("Bartpho", "BertGeneration", "BertJapanese", "Bertweet", "BioGpt", "BlenderbotSmall", "ByT5", "Canine", "Clvp"),
    *("Cpm", "CpmAnt", "CTRL", "Esm", "Flaubert", "FSMT", "GPTNeoXJapanese", "GPTSw3", "M2M100", "Marian", "MyT5"),
    *("Perceiver", "Phobert", "PLBart", "ProphetNet", "RoCBert", "RoFormer", "Siglip", "SpeechT5", "Tapas", "XLM"),
}
PADS_ON_THE_LEFT = {"CodeLlama", "Cohere", "Ergo", "Gemma", "Llama", "Siglip2", "XLNet"}
_BERT_TOKENS = {
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "unk_token": "[UNK]",
    "pad_token": "[PAD]",
    "mask_token": "[MASK]",
}
_MPNET_TOKENS = _BERT_TOKENS | {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
_Part = dict[str, Any]


def check_class(config: TokenizerConfig) -> None:
    """Refuses a tokenizer that is code, and not data."""
    code = config.fields.get("auto_map")
    if code and (isinstance(code, list) or "AutoTokenizer" in code):
        raise Unsupported("auto_map in tokenizer_config.json names the model's own code, which opserve does not run")
    if config.kind in _IN_PYTHON:
        raise Unsupported(f"{config.kind_origin}, which splits text with Python code that opserve lacks")


def from_vocabulary(text: str, config: TokenizerConfig, lowercase: bool | None) -> tokenizers.Tokenizer:
    """`text` is a vocab.txt."""
    if config.kind and config.kind not in _WORDPIECE:
        raise Unsupported(f"{config.kind_origin}, but opserve reads a vocab.txt only as BERT's or MPNet's WordPiece")
    # A token's id is its line's number. Not splitlines(): Chinese vocabularies have U+2028 as a token.
    tokens = [line.strip(" \t") for line in text.rstrip("\n \t").split("\n")]
    if not tokens[0]:
        raise ValueError("line 1 is blank, which would shift every id")
    starts = {token[:1] for token in tokens if len(token) > 2}
    if "\u2581" in starts and "#" not in starts:
        raise Unsupported("vocab.txt holds sentencepiece's pieces, which need a tokenizer.json")
    if lowercase is None:
        cased = any(re.fullmatch("[A-Z][A-Za-z]*", token) for token in tokens)
        lowercase = bool(config.fields.get("do_lower_case", bool(config.kind and config.saved) or not cased))
    # MPNet's vocabulary is BERT's, after markers of its own.
    mpnet = config.kind == "MPNet" or (not config.kind and tokens[:3] == ["<s>", "<pad>", "</s>"])
    unknown = config.token("unk_token") or _BERT_TOKENS["unk_token"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    model = tokenizers.models.WordPiece(vocabulary, unk_token=unknown, max_input_chars_per_word=100)
    tokenizer = tokenizers.Tokenizer(model)
    _as_wordpiece(tokenizer, config, vocabulary.get, lowercase, mpnet)
    return tokenizer


def apply_class(tokenizer: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """Edits what a tokenizer.json gave. Any class that is not named here takes the file as it is."""
    if not config.saved:
        return
    kind, fields, model = config.kind, config.fields, tokenizer.model
    if kind in _WORDPIECE and isinstance(model, tokenizers.models.WordPiece):
        lowercase = bool(fields.get("do_lower_case", True))
        document = json.loads(tokenizer.to_str())
        ids = piece_ids(document) | {token["content"]: token["id"] for token in document["added_tokens"]}
        _as_wordpiece(tokenizer, config, ids.get, lowercase, kind == "MPNet")
    elif kind in _BYTE_LEVEL:
        tokenizer.piece_normalizer = piece_normalizers.PrefixSpace() if fields.get("add_prefix_space") else None
    elif kind in ("Albert", "Camembert", "DebertaV2", "T5", "XLMRoberta"):
        _as_sentencepiece(tokenizer, kind, fields)


def piece_ids(document: dict[str, Any]) -> dict[str, int]:
    """The vocabulary of a tokenizer.json. Compiling it would tell too, but takes a second for a large one."""
    vocabulary = document["model"]["vocab"]
    return dict(vocabulary) if isinstance(vocabulary, dict) else {piece: id for id, (piece, _) in enumerate(vocabulary)}


def _as_wordpiece(
    tokenizer: tokenizers.Tokenizer,
    config: TokenizerConfig,
    id_of: Callable[[str], int | None],
    lowercase: bool,
    mpnet: bool,
) -> None:
    names = {key: config.token(key) or name for key, name in (_MPNET_TOKENS if mpnet else _BERT_TOKENS).items()}
    if missing := [names[key] for key in ("cls_token", "sep_token", "unk_token") if id_of(names[key]) is None]:
        raise ValueError(f"it lacks {listed(missing)}; expected a WordPiece vocabulary, one token on each line")
    tokenizer.add_special_tokens([name for name in names.values() if id_of(name) is not None])
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.fields.get("tokenize_chinese_chars", True),
        strip_accents=config.fields.get("strip_accents"),
        lowercase=lowercase,
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    start, separator = ({"ids": [id_of(names[key])]} for key in ("cls_token", "sep_token"))
    single: list[_Part] = [start, {"seq": "A"}, separator]
    second: list[_Part] = [{"seq": "B"}, separator]
    second = [separator, *second] if mpnet else [part | {"type_id": 1} for part in second]
    tokenizer.post_processor = processors.TemplateProcessing(single, single + second)


def _as_sentencepiece(tokenizer: tokenizers.Tokenizer, kind: str, fields: dict[str, Any]) -> None:
    saved = json.loads(tokenizer.normalizer.__getstate__()) if tokenizer.normalizer else {}
    steps = [step for step in saved.get("normalizers", [saved]) if step.get("type") == "Precompiled"][:1]
    lower: list[_Part] = [{"type": "Lowercase"}] if fields.get("do_lower_case", kind == "Albert") else []
    prefix = "always" if kind == "T5" or fields.get("add_prefix_space") is not False else "first"
    if prefix == "first" and kind != "DebertaV2":
        raise Unsupported(f"add_prefix_space in tokenizer_config.json is false, which opserve lacks for {kind}")
    if fields.get("split_by_punct"):
        raise Unsupported("split_by_punct in tokenizer_config.json is true, which opserve lacks")
    splits: list[_Part] = [{"type": "WhitespaceSplit"}]
    if kind == "Albert":
        accents: list[_Part] = [] if fields.get("keep_accents") else [{"type": "NFKD"}, {"type": "StripAccents"}]
        steps = [_replace("``|''", '"'), *accents, *lower, *steps]
    elif kind == "DebertaV2":
        strip = {"type": "Strip", "strip_left": False, "strip_right": True}
        plain = [_replace(r"\s{2,}|[\n\r\t]", " "), {"type": "NFC"}, strip]
        steps = [*lower, *([*steps, strip, _replace(" {2,}", " ")] if steps else plain)]
        splits = []
    splits.append({"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": prefix, "split": True})
    # Written in the format that transformers saves, which the library turns into its present parts.
    document: _Part = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": steps} if steps else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0.0]]},
    }
    parts = tokenizers.Tokenizer.from_str(json.dumps(document))
    tokenizer.normalizer, tokenizer.pre_tokenizer = parts.normalizer, parts.pre_tokenizer
    tokenizer.piece_normalizer = parts.piece_normalizer


def _replace(pattern: str, content: str) -> _Part:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}

"""What transformers reads beside a vocabulary: tokenizer_config.json, and the older files that it replaced."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenizers import AddedToken

from opserve_protos.wording import shown
from opserve_server.base.text_files import Unsupported, read_settings

Side = Literal["left", "right"]

# transformers writes 1e30 for "no limit".
_UNLIMITED = 10**9
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# The class that transformers picks for a model_type when no file names one, less "Tokenizer".
_CLASS_OF_MODEL = {
    **dict.fromkeys(("bert", "convbert", "distilbert", "electra", "ernie", "layoutlm", "megatron-bert"), "Bert"),
    **dict.fromkeys(("mobilebert", "nezha", "nomic_bert", "squeezebert"), "Bert"),
    **dict.fromkeys(("bart", "data2vec-text", "ibert", "longformer", "roberta", "roberta-prelayernorm"), "Roberta"),
    **dict.fromkeys(("xlm-roberta", "xlm-roberta-xl", "xmod"), "XLMRoberta"),
    **{name.lower(): name for name in ("Albert", "Camembert", "Deberta", "GPT2", "MPNet", "T5", "XLNet", "XLM")},
    **{name.lower(): name for name in ("CpmAnt", "Esm", "Flaubert", "Funnel", "ProphetNet", "RoFormer", "Tapas")},
    **{"deberta-v2": "DebertaV2", "roc_bert": "RoCBert", "splinter": "Splinter"},
}


@dataclass(frozen=True)
class TokenizerConfig:
    fields: dict[str, Any]
    # The tokenizer's class, less "Tokenizer" and "Fast". Empty if nothing names one.
    kind: str
    # The field that named the class, for messages.
    kind_origin: str
    # Whether there is a tokenizer_config.json, so that what it leaves out has its class's default.
    saved: bool
    # Tokens beyond the vocabulary, in the order of their ids.
    added: list[AddedToken]
    special_tokens: list[str]

    def token(self, key: str) -> str | None:
        return token_text(self.fields.get(key))

    @property
    def max_length(self) -> int | None:
        longest = self.fields.get("model_max_length", self.fields.get("max_len"))
        return int(longest) if longest and longest < _UNLIMITED else None

    def side(self, key: str, default: Side, saved: dict[str, Any] | None = None) -> Side:
        """`saved` is the padding or the truncation of a tokenizer.json."""
        side: Side = self.fields.get(key) or (saved or {}).get("direction", default).lower()
        if side not in ("left", "right"):
            raise Unsupported(f'{key} in tokenizer_config.json is {shown(side)}; expected "left" or "right"')
        return side


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    fields = read_settings(folder / "tokenizer_config.json", {})
    saved = bool(fields)
    if "added_tokens_decoder" in fields:
        added = {
            int(id): AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token})
            for id, token in fields["added_tokens_decoder"].items()
        }
    else:
        fields |= read_settings(folder / "special_tokens_map.json", {})
        special = _special_tokens(fields)
        listed = read_settings(folder / "added_tokens.json", {})
        added = {id: AddedToken(content, special=content in special) for content, id in listed.items()}

    model = read_settings(folder / "config.json", {})
    if name := fields.get("tokenizer_class") or model.get("tokenizer_class"):
        kind, origin = name.removesuffix("Fast").replace("Tokenizer", ""), f"tokenizer_class is {shown(name)}"
    else:
        kind = _CLASS_OF_MODEL.get(model.get("model_type", ""), "")
        origin = f"model_type is {shown(model.get('model_type'))}, whose tokenizer_class is {kind}Tokenizer"
    return TokenizerConfig(fields, kind, origin, saved, [added[id] for id in sorted(added)], _special_tokens(fields))


def _special_tokens(fields: dict[str, Any]) -> list[str]:
    tokens = [value for key, value in fields.items() if key.endswith("_token")]
    for key in _TOKEN_LISTS:
        more = fields.get(key) or ()
        tokens += more.values() if isinstance(more, dict) else more
    return list(filter(None, map(token_text, tokens)))


def token_text(token: object) -> str | None:
    """A token is saved as its text, or as an object with its flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None

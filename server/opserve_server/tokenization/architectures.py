"""What a model's config.json says about the tokens that it takes."""

from dataclasses import dataclass
from pathlib import Path

from opserve_server.base.text_files import read_settings

# These number their positions from one past the padding's id, and so use fewer than max_position_embeddings.
_PAST_THE_PADDING = {
    *("camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "markuplm", "mpnet", "roberta"),
    *("roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}
_LIMITS = ("max_position_embeddings", "n_positions", "max_seq_len")


@dataclass(frozen=True)
class Architecture:
    # The transformers class that the model was saved from.
    name: str
    pad_id: int | None
    first_position: int
    max_length: int | None
    # Whether a token sees only those before it.
    causal: bool


def read_architecture(folder: Path) -> Architecture:
    whole = read_settings(folder / "config.json", {})
    config = whole | (whole.get("text_config") or {})
    name, pad_id = str((whole.get("architectures") or [""])[0]), config.get("pad_token_id")
    first = 0
    # PaddleNLP's models of the same names count from 0.
    if config.get("model_type") in _PAST_THE_PADDING and "paddlenlp_version" not in config:
        first = 2 if pad_id is None or config["model_type"] == "mpnet" else pad_id + 1
    # XLNet writes -1 for no limit.
    limit = next((config[key] - first for key in _LIMITS if isinstance(config.get(key), int) and config[key] > 0), None)
    return Architecture(name, pad_id, first, limit, name.endswith("ForCausalLM") and config.get("is_causal", True))

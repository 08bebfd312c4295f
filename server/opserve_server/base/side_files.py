"""The files beside a graph that say how to use it, as patterns. Every copy, download and export keeps them."""

from pathlib import Path

# A tokenizer is read from the first of these that a folder has.
VOCABULARIES = ("tokenizer.json", "vocab.txt")
_TOKENIZER = (*VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_SENTENCE_CONFIG = "sentence_*_config.json"

TOKENIZER_FILES = (*_TOKENIZER, "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "label.txt",
    "labels.txt",
    "modules.json",
    "config_sentence_transformers.json",
    _SENTENCE_CONFIG,
    # sentence-transformers keeps each module in a folder such as 2_Dense.
    "[0-9]*_*/config.json",
    # Folder 0 is the transformer itself, whose weights are in the graph.
    "[1-9]*_*/model.safetensors",
    *(f"0_*/{name}" for name in (_SENTENCE_CONFIG, *_TOKENIZER)),
)


def tokenizer_in(folder: Path) -> Path | None:
    return next((folder / name for name in VOCABULARIES if (folder / name).is_file()), None)

"""What a model's sentence-transformers files say about its texts, its embedding and its scores.

Each reader raises Unsupported only for a field that changes its own part.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from opserve_protos.wording import listed, shown
from opserve_server.base.json_files import Unsupported, read_settings
from opserve_server.ops.vector_layers import Layer, normalized, read_layer
from opserve_server.tokenization.architectures import read_architecture

_MODEL_FILE = "config_sentence_transformers.json"
_POOLING_FOLDER = "1_Pooling"
# Older files have a switch for each mode. Several modes are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TOKENIZER_OVERRIDES = ("tokenizer_args", "processor_kwargs")
_TRANSFORMER_FIELDS = {
    *("max_seq_length", "do_lower_case", "modality_config", *_TOKENIZER_OVERRIDES),
    # These shaped the graph when it was exported.
    *("transformer_task", "module_output_name", "unpad_inputs", "backend"),
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
}


class Module(NamedTuple):
    # The class's name, with its package unless it is one of sentence-transformers' own.
    kind: str
    folder: Path


@dataclass(frozen=True)
class TextRecipe:
    max_length: int | None
    lowercase: bool
    prompts: dict[str, str]
    default_prompt: str
    # Whether the prompt's tokens count in the pooling.
    include_prompt: bool


def read_modules(folder: Path) -> list[Module]:
    modules = []
    for entry in read_settings(folder / "modules.json", []):
        kind = entry["type"]
        own = kind.startswith("sentence_transformers.")
        modules.append(Module(kind.rpartition(".")[2] if own else kind, folder / entry.get("path", "")))
    return modules


def transformer_folder(folder: Path) -> Path:
    """Where the tokenizer and config.json are. The oldest layout has them in 0_Transformer."""
    inner = next((module.folder for module in read_modules(folder) if module.kind == "Transformer"), folder)
    return inner if inner.is_dir() else folder


def read_text_recipe(folder: Path) -> TextRecipe:
    modules = read_modules(folder)
    if modules and modules[0].kind not in ("Transformer", "MLMTransformer"):
        raise Unsupported(
            f"modules.json starts with {shown(modules[0].kind)}; opserve reads text only as a Transformer"
        )
    file, fields = _transformer_fields(folder)
    overrides = {key: value for name in _TOKENIZER_OVERRIDES for key, value in (fields.get(name) or {}).items()}
    unknown = [key for key, value in fields.items() if value and key not in _TRANSFORMER_FIELDS]
    unknown += overrides.keys() - {"model_max_length", "trust_remote_code"}
    if "message" in (fields.get("modality_config") or ()):
        unknown.append("modality_config.message")
    if unknown:
        raise Unsupported(f"{file} sets {listed(unknown)}, which opserve cannot follow")

    model = read_settings(folder / _MODEL_FILE, {})
    if (kind := model.get("model_type")) not in (None, "SentenceTransformer", "CrossEncoder", "SparseEncoder"):
        raise Unsupported(f"model_type in {_MODEL_FILE} is {shown(kind)}, which marks its texts in ways of its own")
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    if (default := model.get("default_prompt_name")) is not None and default not in prompts:
        raise Unsupported(f"default_prompt_name in {_MODEL_FILE} is {shown(default)}, which its prompts lack")
    return TextRecipe(
        max_length=overrides.get("model_max_length") or fields.get("max_seq_length"),
        lowercase=bool(fields.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(default or "", ""),
        include_prompt=_pooling_fields(folder).get("include_prompt", True),
    )


def read_pooling(folder: Path) -> tuple[tuple[str, ...], list[Layer]]:
    """The modes, and the layers after them. With no such files: sentence-transformers' own choice, normalised."""
    modules, fields = read_modules(folder), _pooling_fields(folder)
    named = fields.get("pooling_mode") or [mode for key, mode in _SWITCHES.items() if fields.get(key)]
    usual = "lasttoken" if not fields and read_architecture(folder).causal else "mean"
    modes = (named,) if isinstance(named, str) else tuple(named or [usual])
    if not modules:
        return modes, [normalized]

    if (kind := read_settings(folder / _MODEL_FILE, {}).get("model_type")) not in (None, "SentenceTransformer"):
        raise Unsupported(f"model_type in {_MODEL_FILE} is {shown(kind)}, which gives no single vector for a text")
    modules = [module for module in modules if module.kind != "Dropout"]
    if (kinds := [module.kind for module in modules])[:2] != ["Transformer", "Pooling"]:
        raise Unsupported(f"modules.json lists {listed(kinds)}; opserve needs a Transformer first, and then a Pooling")
    if not fields:
        raise Unsupported(f"modules.json lists a Pooling, but {modules[1].folder.name}/config.json is missing")
    file, transformer = _transformer_fields(folder)
    text = (transformer.get("modality_config") or {}).get("text", {})
    if (output := text.get("method_output_name", "last_hidden_state")) != "last_hidden_state":
        raise Unsupported(f'method_output_name in {file} is {shown(output)}; opserve pools only "last_hidden_state"')
    return modes, [read_layer(*module) for module in modules[2:]]


def read_truncate_dim(folder: Path) -> int | None:
    width: int | None = read_settings(folder / _MODEL_FILE, {}).get("truncate_dim")
    return width


def read_score_activation(folder: Path) -> str | None:
    """The name of a cross-encoder's activation in torch.nn. Empty if it names none, and None for another model."""
    model, config = read_settings(folder / _MODEL_FILE, {}), read_settings(folder / "config.json", {})
    crosses = model.get("model_type") == "CrossEncoder"
    if crosses and (later := [module.kind for module in read_modules(folder)[1:]]):
        raise Unsupported(f"modules.json has {listed(later)} after the cross-encoder's Transformer")
    named = {
        f"activation_fn in {_MODEL_FILE}": model.get("activation_fn"),
        "sentence_transformers.activation_fn in config.json": (config.get("sentence_transformers") or {}).get(
            "activation_fn"
        ),
        "sbert_ce_default_activation_function in config.json": config.get("sbert_ce_default_activation_function"),
    }
    for field, path in named.items():
        if path:
            name: str = path.rpartition(".")[2]
            if not path.startswith("torch.") or name not in ("Identity", "Sigmoid", "Softmax"):
                raise Unsupported(f"{field} is {shown(path)}; opserve has torch's Identity, Sigmoid and Softmax")
            return name
    return "" if crosses else None


def _transformer_fields(folder: Path) -> tuple[str, dict[str, Any]]:
    """Early releases named the file after the architecture."""
    inner = transformer_folder(folder)
    for file in (inner / "sentence_bert_config.json", *sorted(inner.glob("sentence_*_config.json"))):
        if fields := read_settings(file, {}):
            return file.name, fields
    return "", {}


def _pooling_fields(folder: Path) -> dict[str, Any]:
    folders = (module.folder for module in read_modules(folder) if module.kind == "Pooling")
    return read_settings(next(folders, folder / _POOLING_FOLDER) / "config.json", {})

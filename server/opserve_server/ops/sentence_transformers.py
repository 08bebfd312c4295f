"""What a model's sentence-transformers files say about its texts, its embedding and its scores.

Each reader raises Unsupported only for a field that changes its own part.
"""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import Unsupported, read_settings
from opserve_server.tokenization.architectures import read_architecture

_MODEL_FILE = "config_sentence_transformers.json"
_POOLING_FOLDER = "1_Pooling"
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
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
# From float32 [rows, width] to the same, at any width.
Layer: TypeAlias = Callable[[Array], Array]

_WEIGHTS = "model.safetensors"
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# torch's defaults.
_NORM_EPSILON, _LAYER_NORM_EPSILON = 1e-12, 1e-5
_erf = np.vectorize(math.erf, otypes=[np.float32])
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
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
    default_prompt_name: str | None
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
        default_prompt_name=default,
        include_prompt=_pooling_fields(folder).get("include_prompt", True),
    )


def read_pooling(folder: Path) -> tuple[tuple[str, ...], list[Layer]]:
    """The modes, and the layers after them. With no such files: sentence-transformers' own choice, normalised."""
    modules, fields = read_modules(folder), _pooling_fields(folder)
    named = fields.get("pooling_mode") or [mode for key, mode in _SWITCHES.items() if fields.get(key)]
    usual = "lasttoken" if not fields and read_architecture(folder).causal else "mean"
    modes = (named,) if isinstance(named, str) else tuple(named or [usual])
    for mode in set(modes).difference(known := _SWITCHES.values()):
        raise Unsupported(f"pooling_mode is {shown(mode)}{suggestion(mode, known)}; expected {listed(known)}")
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
    return modes, [_read_layer(*module) for module in modules[2:]]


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


def normalized(vectors: Array) -> Array:
    lengths: Array = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _NORM_EPSILON)
    return vectors / lengths


def _read_layer(kind: str, folder: Path) -> Layer:
    """A module that follows the pooling, which an exported transformer lacks."""
    if kind not in ("Normalize", "Dense", "LayerNorm"):
        raise Unsupported(
            f"modules.json lists {shown(kind)}; after a Pooling, opserve has Dense, LayerNorm and Normalize"
        )
    fields = read_settings(folder / "config.json", {})
    for key in ("module_input_name", "module_output_name"):
        if fields.get(key) not in (None, "sentence_embedding"):
            raise Unsupported(f'{key} in {folder.name}/config.json is {shown(fields[key])}, not "sentence_embedding"')
    if kind == "Normalize":
        return normalized
    if not (fields and (folder / _WEIGHTS).is_file()):
        raise Unsupported(
            f"modules.json lists a {kind}, but {folder.name} lacks its config.json or {_WEIGHTS}; "
            "opserve convert writes them from the original model"
        )
    weights = _read_safetensors(folder / _WEIGHTS)
    if kind == "LayerNorm":
        return functools.partial(_layer_norm, weights["norm.weight"], weights["norm.bias"])
    return _dense(fields, weights, folder)


def _dense(fields: dict[str, Any], weights: dict[str, Array], folder: Path) -> Layer:
    path = fields.get("activation_function", "torch.nn.Tanh")
    activation = _ACTIVATIONS.get(path.rpartition(".")[2]) if path.startswith("torch.") else None
    if activation is None:
        raise Unsupported(
            f"activation_function in {folder.name}/config.json is {shown(path)}; "
            f"opserve has torch's {listed(_ACTIVATIONS)}"
        )
    matrix, bias, shortcut = weights["linear.weight"].T, weights.get("linear.bias", 0), weights.get("residual.weight")

    def dense(vectors: Array) -> Array:
        result = activation(vectors @ matrix + bias)
        if fields.get("use_residual"):
            result = result + (vectors if shortcut is None else vectors @ shortcut.T)
        return result

    return dense


def _layer_norm(scale: Array, bias: Array, vectors: Array) -> Array:
    centred = vectors - vectors.mean(1, keepdims=True)
    result: Array = centred / np.sqrt(centred.var(1, keepdims=True) + _LAYER_NORM_EPSILON) * scale + bias
    return result


def _read_safetensors(file: Path) -> dict[str, Array]:
    """https://huggingface.co/docs/safetensors/index#format"""
    data, weights = file.read_bytes(), {}
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                values = np.frombuffer(data[start + begin : start + end], dtypes.TO_NUMPY[_FLOATS[entry["dtype"]]])
                weights[name] = values.reshape(entry["shape"]).astype(np.float32)
    except (ValueError, KeyError) as fault:
        raise StartupError(f"{file} is not a whole safetensors file of floats: {fault}") from None
    return weights

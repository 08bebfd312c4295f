"""The sentence-transformers modules that follow the pooling, which an exported transformer lacks."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.base.json_files import Unsupported, read_settings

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


def normalized(vectors: Array) -> Array:
    lengths: Array = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _NORM_EPSILON)
    return vectors / lengths


def read_layer(kind: str, folder: Path) -> Layer:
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

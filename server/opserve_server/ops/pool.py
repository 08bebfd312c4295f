"""The `pool` op: one vector for each row, from a vector for each token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.config.parsing import parse
from opserve_server.faults import StartupError
from opserve_server.ops.base import Context, Op, Setup, Signature, Tensors
from opserve_server.text.roles import role_of
from opserve_server.text.sentence_transformers import read_recipe

POOLED_OUTPUT = "pooled_output"
_TOKEN_VECTORS = ("last_hidden_state", "token_embeddings", "sequence_output")
_TINY = 1e-12


def _weighted(vectors: Array, weights: Array, power: float = 1) -> Array:
    total: Array = (weights[:, np.newaxis] @ vectors)[:, 0]
    return total / np.maximum(weights.sum(1, keepdims=True), _TINY) ** power  # type: ignore[no-any-return]


def _at(vectors: Array, places: Array) -> Array:
    return vectors[np.arange(len(vectors)), places]


# Each takes vectors [rows, tokens, width] and a float mask [rows, tokens]. The names are sentence-transformers'.
_MODES: dict[str, Callable[[Array, Array], Array]] = {
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda vectors, mask: _weighted(vectors, mask, 0.5),
    "weightedmean": lambda vectors, mask: _weighted(vectors, mask * np.arange(1, mask.shape[1] + 1, dtype="f")),
    "max": lambda vectors, mask: np.where(mask[..., np.newaxis] > 0, vectors, -np.inf).max(1),
    "cls": lambda vectors, mask: _at(vectors, mask.argmax(1)),
    "lasttoken": lambda vectors, mask: _at(vectors, -1 - mask[:, ::-1].argmax(1)),
}


@dataclass(frozen=True, kw_only=True)
class _Options:
    input: str | None = None
    mask: str | None = None
    mode: tuple[str, ...] | None = None
    normalize: bool | None = None
    # The model whose sentence-transformers files give the defaults.
    source: str | None = None


def token_vectors(specs: Mapping[str, TensorSpec]) -> str | None:
    """Which of `specs` holds an encoder's vector for each token."""
    fitting = [name for name, spec in specs.items() if dtypes.is_float(spec.dtype) and len(spec.shape or ()) == 3]
    if known := [name for name in _TOKEN_VECTORS if name in fitting]:
        return known[0]
    others = [
        name
        for name in fitting
        if "logits" not in name and role_of(name) is None and -1 not in (specs[name].shape or ())[2:]
    ]
    return others[0] if len(others) == 1 else None


class Pool(Op):
    _built_in = _skippable = _ignores_padding = True

    def __init__(self, setup: Setup) -> None:
        options = parse(_Options, setup.options, "")
        recipe = read_recipe(setup._files.model(options.source).folder if options.source else setup.model_dir)
        if recipe.foreign_modules and not options.mode:
            raise StartupError(
                f"modules.json lists {listed(recipe.foreign_modules)}, which the ONNX file lacks, so pooling "
                'would not give this model\'s embedding; set "mode" to pool anyway'
            )
        self._modes = options.mode or recipe.modes
        for mode in self._modes:
            if mode not in _MODES:
                raise StartupError(f"mode is {shown(mode)}{suggestion(mode, _MODES)}; expected {listed(_MODES)}")
        self._normalize = recipe.normalize if options.normalize is None else options.normalize
        self._input, self._mask = options.input or "", options.mask or ""

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        self._input = self._input or token_vectors(incoming) or _TOKEN_VECTORS[0]
        self._mask = self._mask or next((name for name in incoming if role_of(name) == "mask"), "")
        known = incoming.get(self._input)
        takes = [TensorSpec(self._input, known.dtype if known else "float32", (-1, -1, -1))]
        if self._mask:
            takes.append(incoming.get(self._mask) or TensorSpec(self._mask, "int64", (-1, -1)))
        width = known.shape[-1] if known and known.shape else -1
        return Signature(takes, [TensorSpec(POOLED_OUTPUT, "float32", (-1, max(width * len(self._modes), -1)))])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        vectors = inputs[self._input].astype(np.float32, copy=False)
        mask = np.ones(vectors.shape[:2], np.float32)
        if self._mask in inputs:
            if inputs[self._mask].size != mask.size:
                raise InvalidArgument(
                    f"cannot pool {shown(self._input)} of shape {list(vectors.shape)} with {shown(self._mask)} of "
                    f"shape {list(inputs[self._mask].shape)}"
                )
            mask[:] = inputs[self._mask].reshape(mask.shape)
        if mask.size:
            pooled = np.concatenate([_MODES[mode](vectors, mask) for mode in self._modes], axis=1)
        else:
            pooled = np.zeros((len(vectors), vectors.shape[2] * len(self._modes)), np.float32)
        if self._normalize:
            pooled /= np.maximum(np.sqrt(np.square(pooled).sum(1, keepdims=True)), _TINY)
        return {POOLED_OUTPUT: pooled}

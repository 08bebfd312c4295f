"""The `pool` op: one vector for each row, from a vector for each token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_common.vectors import shortened
from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import shown
from opserve_server.base.config.parsing import as_mapping, parse
from opserve_server.base.config.schema import Count, TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import Unsupported
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Neighbours, Op, Setup, Signature, Tensors
from opserve_server.ops.labels.scores import parameter
from opserve_server.ops.sentence_transformers import (
    Layer,
    PoolingMode,
    normalized,
    read_modules,
    read_pooling,
    read_truncate_dim,
)
from opserve_server.ops.unavailable import unavailable
from opserve_server.runtime.input_roles import input_roles, role_of

POOLED_OUTPUT = "pooled_output"
# The names under which a graph gives vectors that it has pooled itself.
ROW_VECTORS = ("sentence_embedding", "text_embeds", "embeddings", "embedding")
# From text_reader: how many tokens at the start of each row to leave out.
PROMPT_LENGTH = TensorSpec("unpooled_tokens", "int64", (-1,), optional=True)
_TOKEN_VECTORS = ("last_hidden_state", "token_embeddings", "sequence_output")
_TINY = 1e-12


def _weighted(vectors: Array, weights: Array, power: float = 1) -> Array:
    total: Array = (weights[:, np.newaxis] @ vectors)[:, 0]
    return total / np.maximum(weights.sum(1, keepdims=True), _TINY) ** power  # type: ignore[no-any-return]


def _at(vectors: Array, places: Array) -> Array:
    return vectors[np.arange(len(vectors)), places]


# Each takes vectors [rows, tokens, width] and, as floats [rows, tokens], a mask and each token's place from 1.
# The names are sentence-transformers'.
_MODES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "mean": lambda vectors, mask, _: _weighted(vectors, mask),
    "mean_sqrt_len_tokens": lambda vectors, mask, _: _weighted(vectors, mask, 0.5),
    "weightedmean": lambda vectors, mask, places: _weighted(vectors, mask * places),
    "max": lambda vectors, mask, _: np.where(mask[..., np.newaxis] > 0, vectors, -np.inf).max(1),
    "cls": lambda vectors, mask, _: _at(vectors, mask.argmax(1)),
    "lasttoken": lambda vectors, mask, _: _at(vectors, -1 - mask[:, ::-1].argmax(1)),
}


@dataclass(frozen=True, kw_only=True)
class _Options:
    input: str | None = None
    mask: str | None = None
    mode: tuple[PoolingMode, ...] | None = None
    normalize: bool | None = None
    dimensions: Count | None = None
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


def row_vectors(specs: Mapping[str, TensorSpec]) -> str | None:
    """Which of `specs` holds a vector that the graph has pooled."""
    fitting = {name for name, spec in specs.items() if dtypes.is_float(spec.dtype) and len(spec.shape or ()) == 2}
    return next((name for name in ROW_VECTORS if name in fitting), None)


class Pool(Op):
    shares_process = True
    exact_signature = row_wise = skippable = ignores_padding = True
    request_parameters = ("dimensions",)

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        roles, outputs = input_roles(model.inputs), model.outputs
        # Any other input could be a mask that pooling would miss.
        others = [name for name, spec in model.inputs.items() if name not in roles and not spec.optional]
        if model.settings.dimensions:
            return DefaultStep("postprocess")
        if not roles or others or POOLED_OUTPUT in outputs:
            return None
        if row_vectors(outputs):
            return DefaultStep("postprocess") if token_vectors(outputs) or read_truncate_dim(model.folder) else None
        try:
            return DefaultStep("postprocess") if token_vectors(outputs) and read_pooling(model.folder) else None
        except Unsupported as fault:
            return unavailable({POOLED_OUTPUT: "float32"}, fault)

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        source, inputs = neighbours.options_of("infer", "before", "source", "inputs").values()
        masks = (
            parse(TensorConfig, data, f"inputs.{name}")
            for name, data in as_mapping(inputs, "inputs").items()
            if role_of(name) == "mask"
        )
        mask = next(masks, TensorConfig()).alias
        return {"source": source, "mask": mask, "dimensions": neighbours.settings.dimensions}

    def __init__(self, setup: Setup) -> None:
        self._options = options = parse(_Options, setup.options, "")
        self._folder = setup.files.model(options.source).folder if options.source else setup.model_dir
        self._input, self._mask = options.input or "", options.mask or ""
        self._width = None if options.mode else read_truncate_dim(self._folder)

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        pooled = None if self._options.mode or self._input else row_vectors(incoming)
        self._modes, self._layers = ((), []) if pooled else self._recipe()
        if self._options.normalize is not None:
            self._layers = [layer for layer in self._layers if layer is not normalized]
        self._input = pooled or self._input or token_vectors(incoming) or _TOKEN_VECTORS[0]
        self._mask = "" if pooled else self._mask or next((name for name in incoming if role_of(name) == "mask"), "")
        known = incoming.get(self._input)
        takes = [TensorSpec(self._input, known.dtype if known else "float32", (-1, -1) if pooled else (-1, -1, -1))]
        if self._mask:
            takes.append(incoming.get(self._mask) or TensorSpec(self._mask, "int64", (-1, -1)))
        width = known.shape[-1] if known and known.shape else -1
        if width > 0:
            width = self._finish(np.zeros((1, width * (len(self._modes) or 1)), np.float32)).size
        if dimensions := self._options.dimensions:
            if 0 < width < dimensions:
                raise StartupError(f"dimensions is {dimensions}, but the model's vectors have only {width} values")
            width = dimensions
        # Callers take the graph's own name for the embedding, so it is shortened too.
        self._names = [POOLED_OUTPUT, *([pooled] if pooled and (self._width or dimensions) else [])]
        return Signature(takes, [TensorSpec(name, "float32", (-1, width)) for name in self._names])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        vectors = inputs[self._input].astype(np.float32, copy=False)
        pooled = self._finish(self._pool(vectors, inputs) if self._modes else vectors)
        if dimensions := parameter(self._options, "dimensions", ctx):
            if dimensions > (width := min(pooled.shape[1], self._options.dimensions or dimensions)):
                raise InvalidArgument(f"the parameter dimensions is {dimensions}, but the model gives only {width}")
            pooled = shortened(pooled, dimensions)
        return dict.fromkeys(self._names, pooled)

    def _recipe(self) -> tuple[tuple[str, ...], list[Layer]]:
        if not self._options.mode:
            try:
                return read_pooling(self._folder)
            except Unsupported as fault:
                raise StartupError(f'{fault}. To pool in a way of your own, set "mode"') from None
        kinds = [module.kind for module in read_modules(self._folder)]
        return self._options.mode, [normalized] if "Normalize" in kinds or not kinds else []

    def _pool(self, vectors: Array, inputs: Tensors) -> Array:
        mask = np.ones(vectors.shape[:2], np.float32)
        if self._mask in inputs:
            if inputs[self._mask].size != mask.size:
                raise InvalidArgument(
                    f"cannot pool {shown(self._input)} of shape {list(vectors.shape)} with {shown(self._mask)} of "
                    f"shape {list(inputs[self._mask].shape)}"
                )
            mask[:] = inputs[self._mask].reshape(mask.shape)
        if not mask.size:
            return np.zeros((len(vectors), vectors.shape[2] * len(self._modes)), np.float32)
        places = (np.arange(1, vectors.shape[1] + 1) - (mask > 0).argmax(1, keepdims=True)).astype(np.float32)
        if PROMPT_LENGTH.name in inputs:
            mask *= places > inputs[PROMPT_LENGTH.name][:, np.newaxis]
        return np.concatenate([_MODES[mode](vectors, mask, places) for mode in self._modes], axis=1)

    def _finish(self, pooled: Array) -> Array:
        for layer in self._layers:
            pooled = layer(pooled)
        pooled = np.ascontiguousarray(pooled[:, : self._width])
        return normalized(pooled) if self._options.normalize else pooled

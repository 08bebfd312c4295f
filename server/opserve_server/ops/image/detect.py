"""The `detect` op: boxes, labels and scores, from a DETR's guess for each of its queries."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.ragged import PaddedSpec
from opserve_protos.wording import listed, shown
from opserve_server.base.config.parsing import parse
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_settings
from opserve_server.ops.image.image_reader import REGIONS
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Neighbours, Op, Setup, Signature, Tensors
from opserve_server.ops.labels.scores import LABEL_TYPES, Probability, find_labels, parameter
from opserve_server.ops.unavailable import unavailable

_LOGITS, _BOXES = TensorSpec("logits", "float32", (-1, -1, -1)), TensorSpec("pred_boxes", "float32", (-1, -1, 4))
# Their last class is "no object". Later relatives give each class a sigmoid, under the same names.
_MODEL_TYPES = ("detr", "table-transformer", "yolos")


@dataclass(frozen=True, kw_only=True)
class _Options:
    threshold: Probability = 0.5
    labels: tuple[str, ...] | None = None
    label_file: str | None = None
    # The model whose files name the classes.
    source: str | None = None


class Detect(Op):
    """Rows with fewer boxes than others are padded at the end, with the id -1."""

    exact_signature = skippable = shares_process = True
    request_parameters = ("threshold",)

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        if not model.outputs.keys() >= {_LOGITS.name, _BOXES.name}:
            return None
        try:
            if (kind := read_settings(model.folder / "config.json", {}).get("model_type")) not in _MODEL_TYPES:
                raise StartupError(f"its model_type is {shown(kind)}, and detect reads only {listed(_MODEL_TYPES)}")
            find_labels(None, None, model.folder)
        except StartupError as fault:
            return unavailable({"boxes": "float32", **LABEL_TYPES}, fault)
        return DefaultStep("postprocess")

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        return neighbours.options_of("infer", "before", "source")

    def __init__(self, setup: Setup) -> None:
        self._options = options = parse(_Options, setup.options, "")
        folder = setup.files.model(options.source).folder if options.source else setup.model_dir
        self._labels = find_labels(
            options.labels, setup.files.file(options.label_file) if options.label_file else None, folder
        )

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        classes = (incoming.get(_LOGITS.name, _LOGITS).shape or (-1,))[-1]
        self._labels.expect(max(classes - 1, -1), StartupError)
        gives = [PaddedSpec(name, dtype, (-1, -1)) for name, dtype in LABEL_TYPES.items()]
        takes = [_LOGITS, _BOXES, *([REGIONS] if REGIONS.name in incoming else [])]
        return Signature(takes, [PaddedSpec("boxes", "float32", (-1, -1, 4)), *gives])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        threshold, logits = parameter(self._options, "threshold", ctx), inputs[_LOGITS.name].astype(np.float64)
        self._labels.expect(logits.shape[-1] - 1)
        if not (np.isfinite(logits).all() and np.isfinite(inputs[_BOXES.name]).all()):
            raise InvalidArgument("the model's outputs are not finite for these pixels, so they have no boxes")
        chances = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))[..., :-1]
        scores = chances.max(-1)
        best = np.argsort(-scores, 1, kind="stable")[:, : (scores > threshold).sum(1).max(initial=0)]
        at = np.arange(len(scores))[:, np.newaxis], best
        kept = scores[at] > threshold
        centres, sizes = np.split(inputs[_BOXES.name][at], 2, -1)
        boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)
        if REGIONS.name in inputs:
            near, far = (np.tile(corner[:, np.newaxis], 2) for corner in np.split(inputs[REGIONS.name], 2, -1))
            boxes = near + boxes * (far - near)
        ids = np.where(kept, chances.argmax(-1)[at], -1)
        return {
            "boxes": np.where(kept[..., np.newaxis], boxes, 0).astype(np.float32),
            "labels": self._labels.of(ids),
            "label_ids": ids,
            "scores": np.where(kept, scores[at], 0).astype(np.float32),
        }

"""The `classify` op: the best labels for each row, from a score for each class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.ragged import PaddedSpec
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import Count
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Setup, Signature, Tensors
from opserve_server.ops.labels.scores import (
    LABEL_TYPES,
    Labeller,
    LabelNames,
    Probability,
    ScoreOptions,
    labelling_step,
    parameter,
)

CANDIDATES = "candidate_labels"
_MULTI_LABEL_THRESHOLD = 0.5


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(ScoreOptions):
    top_k: Count | None = None
    threshold: Probability | None = None
    separator: Annotated[str, Meta(min_length=1)] = "##"


class Classify(Labeller):
    """Rows with fewer labels than others are padded at the end, with the id -1."""

    request_parameters: ClassVar[Sequence[str]] = ("activation", "top_k", "threshold")
    _schema = ClassifyOptions

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        return labelling_step(model, ("ForSequenceClassification", "ForImageClassification"), rank=2)

    def __init__(self, setup: Setup) -> None:
        self._options = parse(self._schema, setup.options, "")
        self._find_model(self._options, setup)
        paths = [name.split(self._options.separator) for name in self._labels.names]
        self._depth = max(map(len, paths), default=1)
        # The last row is the padding's.
        self._paths = np.array([path + [""] * (self._depth - len(path)) for path in (*paths, [])], object)

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        gives: list[TensorSpec] = [PaddedSpec(name, dtype, (-1, -1)) for name, dtype in LABEL_TYPES.items()]
        if self._depth > 1:
            gives.append(PaddedSpec("label_levels", "string", (-1, -1, self._depth)))
        scores = self._find_scores(incoming, rank=2)
        classes = (incoming.get(scores.name, scores).shape or (-1,))[-1]
        multi_label = self._activation(classes) == "sigmoid" and classes != 1
        if multi_label or self._options.threshold is not None or (self._options.top_k or 1) > 1:
            gives.append(TensorSpec("label_counts", "int64", (-1,), optional=True))
        return Signature([scores], gives)

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        activation, top_k, threshold = (parameter(self._options, key, ctx) for key in Classify.request_parameters)
        if ctx.parameters.get(CANDIDATES) is not None:
            raise InvalidArgument(
                f'the parameter {CANDIDATES} needs a model with a class named "entailment", such as one trained on MNLI'
            )
        raw = inputs[self._input]
        probabilities, multi_label = self._probabilities(raw, activation)
        if threshold is None and multi_label and raw.shape[1] > 1:
            threshold = _MULTI_LABEL_THRESHOLD
        top_k = top_k or (1 if threshold is None else None)
        # By the raw scores, since probabilities near 0 or 1 round to ties.
        result = ranked(raw, probabilities.astype(np.float32), self._labels, top_k, threshold, ctx)
        return result | {"label_levels": self._paths[result["label_ids"]]} if self._depth > 1 else result


def ranked(
    by: Array, scores: Array, labels: LabelNames, top_k: int | None, threshold: float | None, ctx: Context
) -> dict[str, Array]:
    ids = np.argsort(-by.astype(np.float64), axis=1, kind="stable")[:, :top_k]
    scores = np.take_along_axis(scores, ids, axis=1)
    if threshold is not None:
        kept = scores > threshold
        width = kept.sum(1).max(initial=0)
        ids, scores = np.where(kept, ids, -1)[:, :width], np.where(kept, scores, 0)[:, :width]
    result = {"labels": labels.of(ids), "label_ids": ids, "scores": scores}
    return result | {"label_counts": (ids >= 0).sum(1)} if "label_counts" in ctx.fetch else result

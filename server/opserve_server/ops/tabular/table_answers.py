"""The `table_answers` op: names a tabular model's classes, and lets no answer through that is not a number."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_server.base.config.parsing import parse
from opserve_server.base.table_schema import SCHEMA_FILE, read_schema
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Neighbours, Op, Setup, Signature, Tensors


@dataclass(frozen=True, kw_only=True)
class _Options:
    # The model that gives the answers, as an infer step names it.
    source: str | None = None


class TableAnswers(Op):
    exact_signature = row_wise = shares_process = True
    request_parameters = ()

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        return DefaultStep("postprocess") if (model.folder / SCHEMA_FILE).is_file() else None

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        return neighbours.options_of("infer", "before", "source")

    def __init__(self, setup: Setup) -> None:
        source = parse(_Options, setup.options, "").source
        self._classes = read_schema(setup.files.model(source).folder if source else setup.model_dir).classes

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        self._names = [name for name in ["probabilities" if self._classes else "prediction"] if name in incoming]
        takes = [incoming[name] for name in self._names]
        return Signature(takes, [replace(spec, labels=self._classes) for spec in takes])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        for name in self._names:
            for row, *_ in np.argwhere(~np.isfinite(inputs[name])):
                raise InvalidArgument(
                    f"the model has no finite answer for row {row}; a value may be too large, or outside the "
                    "domain of a step such as a logarithm"
                )
        return {name: inputs[name] for name in self._names}

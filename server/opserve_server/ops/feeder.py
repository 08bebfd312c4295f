"""What the ops that prepare a model's inputs share: each finds that model, and fits its tensors to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from opserve_protos.metadata import TensorSpec
from opserve_server.base.config.schema import TensorConfig
from opserve_server.ops.interface import Neighbours, Op, Setup
from opserve_server.runtime.signature import input_specs


@dataclass(frozen=True, kw_only=True)
class FeederOptions:
    # The model that the tensors are for, as an infer step names it.
    source: str | None = None
    inputs: dict[str, TensorConfig] = field(default_factory=dict)


class Feeder(Op):
    shares_process = True
    exact_signature = True
    request_parameters: ClassVar[Sequence[str]] = ()
    # What it takes the model's inputs to be when it knows of no model.
    _specs: Mapping[str, TensorSpec] = {}

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        return neighbours.next_model()

    def _find_model(self, options: FeederOptions, setup: Setup) -> None:
        self._model = model = setup.files.model(options.source) if options.source else None
        self._folder = model.folder if model else setup.model_dir
        if model:
            self._specs = input_specs(model, options.inputs)


def any_rows(spec: TensorSpec) -> TensorSpec:
    """A feeder gives as many rows as it gets, even for a model whose batch size is fixed."""
    return replace(spec, shape=(-1, *(spec.shape or (-1, -1))[1:]), batch_axis=True)

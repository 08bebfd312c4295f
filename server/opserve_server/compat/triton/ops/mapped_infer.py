"""Runs an ONNX model under other names and shapes. A config.pbtxt's models and ensemble steps become this op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.tensors import array_from_bytes
from opserve_protos.wording import listed, shown
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import Shape
from opserve_server.base.errors import StartupError
from opserve_server.compat.triton.ops.tensor_map import Outside, TensorMap
from opserve_server.ops.infer import Infer
from opserve_server.ops.interface import Context, Setup, Signature, Tensors


@dataclass(frozen=True, kw_only=True)
class _Sample:
    dtype: str
    shape: Shape = ()
    random: bool = False
    data: bytes | None = None


@dataclass(frozen=True, kw_only=True)
class _Warmup:
    name: str
    # How many copies of each sample to stack, if the model has a batch axis.
    rows: int | None = None
    count: int
    inputs: dict[str, _Sample]


@dataclass(frozen=True, kw_only=True)
class _Options:
    # By the model's names. The rest of its tensors are hidden; with None, all show as they are.
    takes: dict[str, Outside] | None = None
    gives: dict[str, Outside] | None = None
    warmups: tuple[_Warmup, ...] = ()
    infer: dict[str, object] = field(default_factory=dict, metadata={"rest": True})


class MappedInfer(Infer):
    def __init__(self, setup: Setup) -> None:
        options = parse(_Options, setup.options, "")
        super().__init__(
            replace(setup, options=options.infer, demand=lambda fetch: self._map.own_demand(setup.demand(fetch)))
        )
        own = super().signature({})
        self._map = TensorMap(own, options.takes, options.gives, setup.options)
        self.row_wise &= all(spec.batch_axis for spec in (*self._map.signature.takes, *self._map.signature.gives))
        for warmup in options.warmups:
            self._warm_up(warmup, {spec.name: spec for spec in own.takes})

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return self._map.signature

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        results = super().run_many([(self._map.inwards(inputs), ctx) for inputs, ctx in requests])
        return [result if isinstance(result, Exception) else self._map.outwards(result) for result in results]

    def _warm_up(self, warmup: _Warmup, specs: Mapping[str, TensorSpec]) -> None:
        try:
            inputs = {name: _made_from(sample, name, warmup.rows) for name, sample in warmup.inputs.items()}
            for name, array in inputs.items():
                if name not in specs:
                    raise StartupError(f"the model has no input {shown(name)}; it has {listed(specs)}")
                link = self._map.takes.get(name)
                if link and link.reshape and shapes_agree(array.shape, link.reshape[1]):
                    inputs[name] = link.inwards(array)
            for _ in range(warmup.count):
                if isinstance(result := super().run_many([(inputs, Context("warmup", {}))])[0], Exception):
                    raise result
        except (StartupError, ServingError, ValueError) as fault:
            raise StartupError(f"model_warmup {shown(warmup.name)} failed: {fault}") from None


def _made_from(sample: _Sample, name: str, rows: int | None) -> Array:
    if sample.data is not None:
        try:
            row = array_from_bytes(sample.dtype, list(sample.shape), sample.data)
        except ValueError as fault:
            raise StartupError(f"the input_data_file of {shown(name)} {fault}") from None
    elif sample.dtype == "string":
        row = np.full(sample.shape, "", object)
    else:
        # From 0 to 1, since a larger integer may not be a valid id.
        values = np.random.default_rng(0).random(sample.shape) if sample.random else np.zeros(sample.shape)
        row = np.asarray(values if dtypes.is_float(sample.dtype) else np.rint(values)).astype(sample.dtype)
    return row if rows is None else np.stack([row] * rows)

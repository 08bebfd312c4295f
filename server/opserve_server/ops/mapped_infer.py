"""Runs an ONNX model under other names and shapes. A config.pbtxt's models and ensemble steps become this op."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, ServingError
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.tensors import array_from_bytes
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.config.parsing import parse
from opserve_server.config.schema import Shape, TensorConfig
from opserve_server.faults import StartupError
from opserve_server.ops.base import Context, Demand, Setup, Signature, Tensors
from opserve_server.ops.infer import Infer
from opserve_server.runtime.session import StopSignal

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Outside:
    """One of the model's tensors, as the pipeline sees it."""

    name: str
    # If it is reshaped. The sizes of -1 stand, in order, for those in the model's shape.
    shape: Shape | None = None
    optional: bool = False
    labels: tuple[str, ...] = ()
    # What an ensemble says of it, as one of its own outputs.
    promised: TensorConfig = field(default_factory=TensorConfig)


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
    takes: dict[str, _Outside] | None = None
    gives: dict[str, _Outside] | None = None
    warmups: tuple[_Warmup, ...] = ()
    infer: dict[str, object] = field(default_factory=dict, metadata={"rest": True})


@dataclass(frozen=True)
class _Link:
    outside: TensorSpec
    # The shapes that the configuration gives it inside the model and outside, if they differ.
    reshape: tuple[Shape, Shape] | None

    def inwards(self, array: Array) -> Array:
        return _reshaped(array, self.reshape[1], self.reshape[0]) if self.reshape else array

    def outwards(self, array: Array) -> Array:
        return _reshaped(array, *self.reshape) if self.reshape else array


class MappedInfer(Infer):
    def __init__(self, setup: Setup) -> None:
        options = parse(_Options, setup.options, "")
        super().__init__(replace(setup, options=options.infer))
        own = super().signature({})
        self._takes = _links(own.takes, options.takes, setup.options["inputs"], "input")
        self._gives = _links(own.gives, options.gives, setup.options["outputs"], "output")
        for spec in own.takes:
            if not spec.optional and spec.name not in self._takes:
                raise StartupError(f"the model takes {spec}, but the configuration gives it only {listed(self._takes)}")
            if not spec.optional and options.takes and options.takes[spec.name].optional:
                _log.warning("the configuration says that %s is optional, but the model needs it", shown(spec.name))
        self._hidden = frozenset(spec.name for spec in own.gives if spec.name not in self._gives)
        self._demand = lambda fetch: Demand()
        for warmup in options.warmups:
            self._warm_up(warmup, {spec.name: spec for spec in own.takes})

    def _own_demand(self, fetch: tuple[str, ...]) -> Demand:
        """The pipeline speaks of outputs by its names, and Infer by the model's."""

        def own(names: frozenset[str]) -> frozenset[str]:
            return self._hidden | {name for name, link in self._gives.items() if link.outside.name in names}

        outside = self._demand(fetch)
        return Demand(own(outside.unwanted), own(outside.read_under_mask))

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return Signature(*([link.outside for link in links.values()] for links in (self._takes, self._gives)))

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        results = super().run_many([(self._inwards(inputs), ctx) for inputs, ctx in requests])
        return [result if isinstance(result, Exception) else self._outwards(result) for result in results]

    def _inwards(self, inputs: Tensors) -> Tensors:
        links = self._takes.items()
        return {name: link.inwards(inputs[link.outside.name]) for name, link in links if link.outside.name in inputs}

    def _outwards(self, outputs: Tensors) -> Tensors | Exception:
        links = self._gives.items()
        for name, link in links:
            stated = link.reshape[0] if link.reshape else link.outside.shape
            if name in outputs and not shapes_agree(outputs[name].shape, stated):
                return Internal(
                    f"the model gave output {shown(name)} the shape {list(outputs[name].shape)}, "
                    f"but its configuration says {list(stated or ())}"
                )
        return {link.outside.name: link.outwards(outputs[name]) for name, link in links if name in outputs}

    def _warm_up(self, warmup: _Warmup, specs: Mapping[str, TensorSpec]) -> None:
        try:
            inputs = {name: _made_from(sample, name, warmup.rows) for name, sample in warmup.inputs.items()}
            for name, array in inputs.items():
                if name not in specs:
                    raise StartupError(f"the model has no input {shown(name)}; it has {listed(specs)}")
                link = self._takes.get(name)
                if link and link.reshape and shapes_agree(array.shape, link.reshape[1]):
                    inputs[name] = link.inwards(array)
            for _ in range(warmup.count):
                ctx = Context("warmup", {}, (), None, StopSignal(), [], True)
                if isinstance(result := super().run_many([(inputs, ctx)])[0], Exception):
                    raise result
        except (StartupError, ServingError, ValueError) as fault:
            raise StartupError(f"model_warmup {shown(warmup.name)} failed: {fault}") from None


def _links(
    specs: Sequence[TensorSpec],
    mapped: Mapping[str, _Outside] | None,
    configs: Mapping[str, Mapping[str, Shape]],
    role: str,
) -> dict[str, _Link]:
    own = {spec.name: spec for spec in specs}
    if mapped is None:
        return {name: _Link(spec, None) for name, spec in own.items()}
    links = {}
    for name, outside in mapped.items():
        if name not in own:
            raise StartupError(f"the model has no {role} {shown(name)}{suggestion(name, own)}; it has {listed(own)}")
        spec = replace(own[name], name=outside.name, shape=outside.shape or own[name].shape, labels=outside.labels)
        reshape = (configs[name]["shape"], outside.shape) if outside.shape else None
        links[name] = _Link(_as_promised(spec, outside.promised), reshape)
    return links


def _as_promised(spec: TensorSpec, promised: TensorConfig) -> TensorSpec:
    if promised.dtype is None:
        return spec
    if promised.dtype != spec.dtype or not shapes_agree(promised.shape, spec.shape):
        raise StartupError(f"it gives {spec}, but the ensemble says {promised.dtype} {list(promised.shape or ())}")
    shape = tuple(map(max, spec.shape, promised.shape)) if spec.shape and promised.shape else promised.shape
    return replace(spec, shape=shape, batch_axis=promised.batch_axis)


def _reshaped(array: Array, given: Shape, wanted: Shape) -> Array:
    open_sizes = (size for size, declared in zip(array.shape, given, strict=True) if declared == -1)
    return array.reshape([next(open_sizes) if size == -1 else size for size in wanted])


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

"""Shows a model's tensors under the names and shapes that a config.pbtxt, or an ensemble around it, gives them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.schema import Shape, TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Demand, Signature, Tensors

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outside:
    """One of the model's tensors, as the pipeline sees it."""

    name: str
    # If it is reshaped. The sizes of -1 stand, in order, for those in the model's shape.
    shape: Shape | None = None
    optional: bool = False
    labels: tuple[str, ...] = ()
    # What an ensemble says of it, as one of its own outputs.
    promised: TensorConfig = field(default_factory=TensorConfig)


@dataclass(frozen=True)
class _Link:
    outside: TensorSpec
    # The shapes that the configuration gives it inside the model and outside, if they differ.
    reshape: tuple[Shape, Shape] | None

    def inwards(self, array: Array) -> Array:
        return _reshaped(array, self.reshape[1], self.reshape[0]) if self.reshape else array

    def outwards(self, array: Array) -> Array:
        return _reshaped(array, *self.reshape) if self.reshape else array


class TensorMap:
    """`takes` and `gives` go by the model's names, and hide the rest of its tensors; with None, all show as they are.

    `options` has the step's "inputs" and "outputs". Raises StartupError.
    """

    def __init__(
        self,
        own: Signature,
        takes: Mapping[str, Outside] | None,
        gives: Mapping[str, Outside] | None,
        options: Mapping[str, Any],
    ) -> None:
        self.takes = _links(own.takes, takes, options["inputs"], "input")
        self._gives = _links(own.gives, gives, options["outputs"], "output")
        for spec in own.takes:
            if not spec.optional and spec.name not in self.takes:
                raise StartupError(f"the model takes {spec}, but the configuration gives it only {listed(self.takes)}")
            if not spec.optional and takes and takes[spec.name].optional:
                _log.warning("the configuration says that %s is optional, but the model needs it", shown(spec.name))
        self._hidden = frozenset(spec.name for spec in own.gives if spec.name not in self._gives)
        self.signature = Signature(*([link.outside for link in links.values()] for links in (self.takes, self._gives)))

    def own_demand(self, outside: Demand) -> Demand:
        """The pipeline speaks of outputs by its names, and the model by its own."""

        def own(names: frozenset[str]) -> frozenset[str]:
            return self._hidden | {name for name, link in self._gives.items() if link.outside.name in names}

        return Demand(own(outside.unwanted), own(outside.read_under_mask))

    def inwards(self, inputs: Tensors) -> Tensors:
        links = self.takes.items()
        return {name: link.inwards(inputs[link.outside.name]) for name, link in links if link.outside.name in inputs}

    def outwards(self, outputs: Tensors) -> Tensors | Internal:
        links = self._gives.items()
        for name, link in links:
            stated = link.reshape[0] if link.reshape else link.outside.shape
            if name in outputs and not shapes_agree(outputs[name].shape, stated):
                return Internal(
                    f"the model gave output {shown(name)} the shape {list(outputs[name].shape)}, "
                    f"but its configuration says {list(stated or ())}"
                )
        return {link.outside.name: link.outwards(outputs[name]) for name, link in links if name in outputs}


def _links(
    specs: Sequence[TensorSpec],
    mapped: Mapping[str, Outside] | None,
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

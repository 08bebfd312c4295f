"""Shows a model's tensors under the names and shapes that a config.pbtxt, or an ensemble around it, gives them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from opserve_protos.errors import Internal
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.errors import StartupError
from opserve_server.compat.triton.format.files import CONFIG_FILE
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.format.tensors import Declared
from opserve_server.ops.interface import Demand, Signature, Tensors

_log = logging.getLogger(__name__)


class _Link(NamedTuple):
    outside: TensorSpec
    stated: Declared


class TensorMap:
    """Hides the tensors that the member's lists or maps leave out; with neither, all show. Raises StartupError.

    Without `checks_shapes`, an output that is not reshaped passes in any shape.
    """

    def __init__(self, own: Signature, member: Member, *, checks_shapes: bool = True) -> None:
        self._checks_shapes = checks_shapes
        self._takes = _links(own.takes, member.inputs, member.input_map, member.ends, "input")
        self._gives = _links(own.gives, member.outputs, member.output_map, member.ends, "output")
        for spec in own.takes:
            if not spec.optional and spec.name not in self._takes:
                raise StartupError(f"the model takes {spec}, but the configuration gives it only {listed(self._takes)}")
            if not spec.optional and self._takes[spec.name].stated.optional:
                _log.warning("the configuration says that %s is optional, but the model needs it", shown(spec.name))
        self._hidden = frozenset(spec.name for spec in own.gives if spec.name not in self._gives)
        self.signature = Signature(*([link.outside for link in links.values()] for links in (self._takes, self._gives)))

    def own_demand(self, outside: Demand) -> Demand:
        """The pipeline speaks of outputs by its names, and the model by its own."""

        def own(names: frozenset[str]) -> frozenset[str]:
            return self._hidden | {name for name, link in self._gives.items() if link.outside.name in names}

        return Demand(own(outside.unwanted), own(outside.read_under_mask))

    def inwards(self, inputs: Tensors) -> Tensors:
        links = self._takes.items()
        return {name: stated.inwards(inputs[spec.name]) for name, (spec, stated) in links if spec.name in inputs}

    def outwards(self, outputs: Tensors) -> Tensors | Internal:
        links = self._gives.items()
        for name, (spec, stated) in links:
            shape = stated.model_shape if stated.reshaped else spec.shape if self._checks_shapes else None
            if name in outputs and not shapes_agree(outputs[name].shape, shape):
                return Internal(
                    f"the model gave output {shown(name)} the shape {list(outputs[name].shape)}, "
                    f"but its configuration says {list(shape or ())}"
                )
        return {spec.name: stated.outwards(outputs[name]) for name, (spec, stated) in links if name in outputs}


def stated_signature(member: Member) -> Signature:
    """For a model whose tensors only its configuration can tell. Raises StartupError."""

    def spec(name: str, stated: Declared) -> TensorSpec:
        if stated.dtype is None or stated.shape is None:
            raise StartupError(f"the {CONFIG_FILE} must give {shown(name)} a data_type and dims")
        return TensorSpec(name, stated.dtype, stated.model_shape, bool(stated.batch_axis), stated.optional)

    if not member.outputs:
        raise StartupError(f"the {CONFIG_FILE} must list the model's inputs and outputs")
    return Signature(*([spec(*each) for each in side.items()] for side in (member.inputs, member.outputs)))


def _links(
    specs: Sequence[TensorSpec],
    tensors: Mapping[str, Declared],
    names: Mapping[str, str] | None,
    ends: Mapping[str, Declared],
    role: str,
) -> dict[str, _Link]:
    own, links = {spec.name: spec for spec in specs}, {}
    for name, outside in ({name: name for name in tensors or own} if names is None else names).items():
        if name not in own:
            raise StartupError(f"the model has no {role} {shown(name)}{suggestion(name, own)}; it has {listed(own)}")
        stated, end = tensors.get(name, Declared()), ends.get(outside, Declared())
        if end.reshaped:
            if not shapes_agree(end.model_shape, stated.shape) or stated.shape is None:
                raise StartupError(
                    f"the ensemble reshapes {shown(outside)} to other dims than the model's {CONFIG_FILE} has"
                )
            stated = replace(stated, shape=end.shape)
        spec = replace(own[name], name=outside, shape=stated.shape if stated.reshaped else own[name].shape)
        if role == "output":
            spec = _as_promised(replace(spec, labels=end.labels or stated.labels), end)
        links[name] = _Link(spec, stated)
    return links


def _as_promised(spec: TensorSpec, promised: Declared) -> TensorSpec:
    """`promised` is what an ensemble says of the tensor, if it is one of its outputs."""
    if promised.dtype is None:
        return spec
    if promised.dtype != spec.dtype or not shapes_agree(promised.shape, spec.shape):
        raise StartupError(f"it gives {spec}, but the ensemble says {promised.dtype} {list(promised.shape or ())}")
    shape = tuple(map(max, spec.shape, promised.shape)) if spec.shape and promised.shape else promised.shape
    return replace(spec, shape=shape, batch_axis=promised.batch_axis)

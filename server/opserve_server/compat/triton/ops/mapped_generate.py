"""Generates under a config.pbtxt's names and types, such as LightSeq's "src_ids:0" and "trg_ids:0"."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from opserve_protos import dtypes
from opserve_protos.errors import InvalidArgument, ServingError
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.wording import shown
from opserve_server.base.config.parsing import fields_of
from opserve_server.base.errors import StartupError
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.format.tensors import Declared
from opserve_server.compat.triton.ops.tensor_map import TensorMap
from opserve_server.generation.sequences import OUTPUTS
from opserve_server.generation.settings import Settings
from opserve_server.ops.interface import Context, Demand, Setup, Signature, Tensors
from opserve_server.ops.text.generate import Generate

# The types that hold each of ours without loss, for any vocabulary.
_STAND_INS = {"int64": ("int32", "int64", "uint32", "uint64"), "float32": ("float32", "float64"), "string": ("string",)}


class _Alias(NamedTuple):
    """One of the op's tensors, as the file states it."""

    own: TensorSpec
    stated: TensorSpec


class MappedGenerate(Generate):
    ragged_inputs = frozenset()
    _lightseq_defaults = True

    def __init__(self, setup: Setup) -> None:
        member: Member = setup.options["member"]
        stated = {
            key: text.string_value for key, text in member.config.parameters.items() if key in fields_of(Settings)
        }
        options = stated | {"source": setup.options["source"]}
        super().__init__(replace(setup, options=options, demand=lambda fetch: self._own_demand(setup.demand(fetch))))
        own = super().signature({})
        self._inputs = _aliases(own.takes, member.inputs, "input")
        self._results = _aliases(own.gives, member.outputs, "output")
        takes = [replace(alias.stated, optional=len(self._inputs) > 1) for alias in self._inputs]
        self._map = TensorMap(Signature(takes, [alias.stated for alias in self._results]), member)

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return self._map.signature

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        with self._faults_in_stated_names():
            return self._outwards(super().run(self._inwards(inputs), ctx))

    def stream(self, inputs: Tensors, ctx: Context) -> Iterator[Tensors]:
        with self._faults_in_stated_names():
            for part in super().stream(self._inwards(inputs), ctx):
                yield self._outwards(part)

    def _own_demand(self, outside: Demand) -> Demand:
        unwanted = self._map.own_demand(outside).unwanted
        wanted = {alias.own.name for alias in self._results if alias.stated.name not in unwanted}
        return Demand(frozenset(spec.name for spec in OUTPUTS) - wanted)

    def _inwards(self, inputs: Tensors) -> Tensors:
        return _converted(self._map.inwards(inputs), [(stated, own) for own, stated in self._inputs])

    def _outwards(self, outputs: Tensors) -> Tensors:
        result = self._map.outwards(_converted(outputs, self._results))
        if isinstance(result, ServingError):
            raise result
        return result

    @contextlib.contextmanager
    def _faults_in_stated_names(self) -> Iterator[None]:
        try:
            yield
        except InvalidArgument as fault:
            message = str(fault)
            for own, stated in self._inputs:
                message = message.replace(shown(own.name), shown(stated.name))
            raise type(fault)(message) from None


def _converted(tensors: Tensors, pairs: Sequence[tuple[TensorSpec, TensorSpec]]) -> Tensors:
    return {new.name: tensors[old.name].astype(dtypes.TO_NUMPY[new.dtype]) for old, new in pairs if old.name in tensors}


def _aliases(specs: Sequence[TensorSpec], configs: Mapping[str, Declared], role: str) -> list[_Alias]:
    """A name that the op lacks stands for its first tensor of that sort: ids, text or scores."""
    if not configs:
        return [_Alias(spec, spec) for spec in specs]
    aliases: dict[str, _Alias] = {}
    for name, config in configs.items():
        named = [spec for spec in specs if spec.name == name]
        fitting = [spec for spec in named or specs if config.dtype in _STAND_INS[spec.dtype]]
        if not (fitting := fitting if config.dtype else named):
            has = ", ".join(map(str, named or specs))
            raise StartupError(f"{role} {shown(name)} is {config.dtype or 'of no type'}, but the model has {has}")
        own = fitting[0]
        if own.name in aliases:
            raise StartupError(
                f"{role}s {shown(aliases[own.name].stated.name)} and {shown(name)} would both be the model's {own}; "
                f"give one the name of another of its {role}s, or remove it"
            )
        aliases[own.name] = _Alias(own, _stated(own, name, config, role))
    return list(aliases.values())


def _stated(own: TensorSpec, name: str, config: Declared, role: str) -> TensorSpec:
    shape = config.model_shape or own.shape or ()
    # LightSeq's files count the rows among an output's dims, though max_batch_size has put them there already.
    if own.name == "ids" and shape[:2] == (-1, -1) and len(shape) == 4:
        shape = shape[1:]
    if not shapes_agree(shape, own.shape):
        advice = "; add reshape { shape: [] } to it" if shape[1:] == (1,) and own.shape == (-1,) else ""
        raise StartupError(f"{role} {shown(name)} has the shape {list(shape)}, but it is the model's {own}{advice}")
    return replace(own, name=name, dtype=config.dtype or own.dtype, shape=shape)

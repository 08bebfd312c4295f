"""Works out, at start-up, which tensors flow between steps, and so what the model takes and gives."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from opserve_protos import dtypes
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.schema import StepConfig
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Demand, Op, Signature
from opserve_server.runtime.input_roles import with_fillable_marked


@dataclass(eq=False)
class Stage:
    """A step, ready to run."""

    name: str
    config: StepConfig
    # Every stage that leads to this one, in running order.
    earlier: list["Stage"]
    op: Op = field(init=False)
    # Every stage that this one leads to. The last is the response.
    later: list["Stage"] = field(default_factory=list)
    # Those whose results it sees, later ones laid over earlier ones.
    sees: list["Stage"] = field(default_factory=list)
    sees_request: bool = True
    # For a response, the stage that each on-demand output comes from.
    on_demand_sources: dict[str, "Stage"] = field(default_factory=dict)
    declared: bool = True
    # What is known of the tensors that reach it.
    incoming: dict[str, TensorSpec] = field(default_factory=dict)
    takes: Sequence[TensorSpec] = ()
    # What it takes that has not been checked on the way in.
    unchecked: list[TensorSpec] = field(default_factory=list)
    # After `rename`.
    gives: dict[str, TensorSpec] = field(default_factory=dict)
    # Pairs of stages, in branches that meet here, whose results must not share a name.
    conflicts: list[tuple["Stage", "Stage"]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.demand = functools.lru_cache(64)(self._demand)

    def _demand(self, fetch: tuple[str, ...]) -> Demand:
        # An op may ask while it loads, and one without an exact signature may read anything.
        if not self.later or not all(other.op.exact_signature for other in self.later):
            return Demand()
        own_names = {new: old for old, new in self.config.rename.items()}
        unfetched = self.gives.keys() - set(fetch or self.later[-1].gives)

        def unread(by: list[Stage]) -> frozenset[str]:
            taken = {spec.name for other in by for spec in other.takes}
            return frozenset(own_names.get(name, name) for name in unfetched - taken)

        return Demand(unread(self.later), unread([other for other in self.later if not other.op.ignores_padding]))

    def is_used(self, fetch: tuple[str, ...]) -> bool:
        return not self.declared or len(self.demand(fetch).unwanted) < len(self.gives)

    @property
    def follows_model(self) -> bool:
        return any(stage.op.runs_model for stage in self.earlier)


class Wiring:
    """Takes the stages one at a time, in running order. Raises StartupError."""

    def __init__(self) -> None:
        self.inputs: dict[str, TensorSpec] = {}
        self.outputs: dict[str, TensorSpec] = {}
        self.undeclared_outputs = False
        # The reader's list of what callers send, if it has one.
        self._listed: Sequence[str] | None = None
        self.stages: list[Stage] = []

    def add(self, stage: Stage) -> None:
        self.stages.append(stage)
        stage.sees = stage.earlier
        for other in stage.earlier:
            other.later.append(stage)
            other.demand.cache_clear()
        if not stage.earlier:
            self._listed = stage.op.listed_tensors
        if stage.op.is_response and stage.op.listed_tensors is None:
            # Unless it has a list, a response offers what the models give and what is made from that.
            from_models = [other for other in stage.earlier if other.op.runs_model or other.follows_model]
            stage.sees, stage.sees_request = from_models or stage.earlier, False
        produced = {name: spec for other in stage.sees for name, spec in other.gives.items()}
        incoming = (self.inputs if stage.sees_request else {}) | produced
        if stage.op.is_response:
            for other in reversed(stage.earlier):
                for spec in other.op.on_demand_outputs:
                    if spec.name not in incoming:
                        incoming[spec.name], stage.on_demand_sources[spec.name] = spec, other
        stage.incoming = incoming
        signature = stage.op.signature(dict(incoming))
        stage.declared = signature is not None
        if not isinstance(signature, Signature | None):
            raise StartupError(f"its signature method returned {shown(signature)}, not a Signature")
        self._find_conflicts(stage)
        stage.takes = signature.takes if signature else ()
        for spec in stage.takes:
            self._connect(stage, spec, produced)
        stage.gives = self._renamed(stage, signature.gives if signature else (), incoming)
        if stage.op.is_response:
            self._finish(stage, stage.op.listed_tensors, incoming)

    def _connect(self, stage: Stage, wanted: TensorSpec, produced: dict[str, TensorSpec]) -> None:
        name = wanted.name
        # An op with no signature may give anything, or change what it is given.
        uncertain = any(not other.declared for other in stage.earlier)
        given = produced.get(name) or self.inputs.get(name)
        if uncertain or given is not None:
            stage.unchecked.append(wanted)
        if given is not None:
            if not uncertain and not (can_cast(given.dtype, wanted.dtype) and shapes_agree(given.shape, wanted.shape)):
                raise StartupError(f"it takes {wanted}, but gets {given}")
            if name not in produced and not uncertain:
                # A missing value is allowed if the reader allows it, or every other step that takes the input.
                reader, *others = ([spec for spec in other.takes if spec.name == name] for other in self.stages)
                nullable = any(spec.nullable for spec in reader) or all(
                    spec.nullable for specs in others for spec in specs
                )
                self.inputs[name] = replace(_stricter(given, wanted), nullable=nullable)
        elif name in self._listed if self._listed is not None else wanted.optional or not stage.follows_model:
            self.inputs[name] = replace(wanted, id_limit=None) if uncertain else wanted
        elif not uncertain and not wanted.optional:
            known = [*self.inputs, *produced]
            raise StartupError(
                f"it takes {shown(name)}{suggestion(name, known)}, but the steps before it give {listed(known)}. "
                'Use "rename" on the step that should give it or, if callers send it, list all that they '
                'send under the reader\'s "inputs"'
            )

    def _find_conflicts(self, stage: Stage) -> None:
        for first, second in itertools.combinations(stage.sees, 2):
            if first in second.earlier:
                continue
            stage.conflicts += [(first, second)] if not (first.declared and second.declared) else []
            if shared := first.gives.keys() & second.gives.keys():
                raise StartupError(name_conflict(first, second, shared))

    def _renamed(
        self, stage: Stage, gives: Sequence[TensorSpec], incoming: dict[str, TensorSpec]
    ) -> dict[str, TensorSpec]:
        rename = stage.config.rename
        specs = {spec.name: spec for spec in gives}
        for name in rename:
            if stage.declared and name not in specs:
                raise StartupError(f"rename has {shown(name)}{suggestion(name, specs)}, but it gives {listed(specs)}")
            if not stage.declared and name in incoming:
                specs[name] = incoming[name]
        renamed = {rename.get(name, name): replace(spec, name=rename.get(name, name)) for name, spec in specs.items()}
        if len(renamed) < len(specs):
            raise StartupError("rename gives two of its tensors one name")
        return renamed

    def _finish(self, stage: Stage, names: Sequence[str] | None, incoming: dict[str, TensorSpec]) -> None:
        if stage.config.rename:
            raise StartupError('a response cannot "rename"; do it on the step that gives the tensor')
        self.inputs, self.outputs = with_fillable_marked(self.inputs), stage.gives
        unknown = [name for name in names or () if name not in incoming]
        uncertain = any(not other.declared for other in stage.sees)
        self.undeclared_outputs = uncertain and (names is None or bool(unknown))
        if unknown and not uncertain:
            raise StartupError(
                f"it offers {shown(unknown[0])}{suggestion(unknown[0], incoming)}, "
                f"but the steps before it give {listed(incoming)}"
            )
        if not self.outputs and not self.undeclared_outputs:
            raise StartupError("no step gives a tensor to send back")
        if untyped := [name for name in self._listed or () if name not in self.inputs]:
            raise StartupError(
                f'no step declares the reader\'s input {shown(untyped[0])}; check its name, or give it a "dtype" '
                'and a "shape"'
            )


def can_cast(given: str, wanted: str) -> bool:
    """Whether a step that takes `wanted` may be given `given`: nothing but a float's last digits is lost."""
    if given == wanted:
        return True
    if dtypes.is_float(wanted):
        return dtypes.is_float(given) or dtypes.is_integer(given) or given == "bool"
    return dtypes.is_integer(wanted) and (dtypes.is_integer(given) or given == "bool")


def name_conflict(first: Stage, second: Stage, shared: set[str]) -> str:
    return f'steps {shown(first.name)} and {shown(second.name)} both give {listed(sorted(shared))}; "rename" one'


def _stricter(first: TensorSpec, second: TensorSpec) -> TensorSpec:
    """An input that two steps take has to suit both."""
    shape = first.shape
    if first.shape is not None and second.shape is not None:
        shape = tuple(map(max, first.shape, second.shape))
    id_limit = min(filter(None, (first.id_limit, second.id_limit)), default=None)
    return replace(first, shape=shape, optional=first.optional and second.optional, id_limit=id_limit)

"""Runs a model that has sequence_batching: gives it its control inputs, and carries its state from step to step."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, InvalidArgument, Overloaded
from opserve_protos.messages import SequenceId, SequenceStep
from opserve_protos.metadata import TensorSpec
from opserve_protos.tensors import array_from_bytes
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.format.sequences import Control, State, direct_slots
from opserve_server.compat.triton.ops.mapped_infer import MappedInfer
from opserve_server.compat.triton.ops.python_backend.job import Job
from opserve_server.compat.triton.ops.python_backend.op import PythonModel
from opserve_server.ops.interface import Context, Demand, Op, Setup, Signature, Tensors

_Kind = pb.SequenceBatching.Control.Kind


class Sequenced(Op):
    """Goes before the op of a backend, among a class's bases. That op sees these tensors like any others."""

    stateful = True
    # Another model's crash must not cost it its sequences.
    shares_process = False

    def __init__(self, setup: Setup) -> None:
        member: Member = setup.options["member"]
        states: Sequence[State] = setup.options["states"]
        takes, gives = member.input_map or {}, member.output_map or {}
        self._batch = (1,) if member.config.max_batch_size else ()
        # All by the names that the backend's op shows.
        self._controls: dict[str, Control] = {takes.get(c.name, c.name): c for c in setup.options["controls"]}
        self._first = {takes.get(s.input_name, s.input_name): _first_value(s, self._batch) for s in states}
        self._sources = {takes.get(s.input_name, s.input_name): gives.get(s.output_name, s.output_name) for s in states}
        self._hidden = {gives.get(name, name) for name in setup.options["hidden"]}

        def demand(fetch: tuple[str, ...]) -> Demand:
            outside, kept = setup.demand(fetch), set(self._sources.values())
            return Demand(outside.unwanted - kept, outside.read_under_mask - kept)

        super().__init__(replace(setup, demand=demand))

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        own = super().signature(incoming) or Signature()
        added = [*self._controls, *self._first]
        for names, specs in ((added, own.takes), (self._sources.values(), own.gives)):
            known = [spec.name for spec in specs]
            if missing := set(names).difference(known):
                raise StartupError(f"sequence_batching has {shown(min(missing))}, but the model has {listed(known)}")
        return Signature(
            [spec for spec in own.takes if spec.name not in added],
            [spec for spec in own.gives if spec.name not in self._hidden],
        )

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        completed = [self._completed(inputs, ctx) for inputs, ctx in requests]
        sound = [
            (inputs, ctx) for inputs, (_, ctx) in zip(completed, requests, strict=True) if isinstance(inputs, dict)
        ]
        results = iter(super().run_many(sound) if sound else ())
        return [
            inputs if isinstance(inputs, Exception) else self._kept(next(results), ctx)
            for inputs, (_, ctx) in zip(completed, requests, strict=True)
        ]

    def _completed(self, inputs: Tensors, ctx: Context) -> dict[str, Array] | InvalidArgument:
        assert ctx.sequence
        try:
            controls = {name: self._value(control, ctx.sequence) for name, control in self._controls.items()}
        except InvalidArgument as error:
            return error
        return {**inputs, **controls, **self._first, **ctx.state}

    def _kept(self, result: Tensors | Exception, ctx: Context) -> Tensors | Exception:
        if isinstance(result, Exception):
            return result
        for name, source in self._sources.items():
            if source not in result:
                return Internal(f"the model did not give its state {shown(source)}")
            # A view would keep the state of its whole batch alive.
            ctx.state[name] = result[source].copy()
        return {name: array for name, array in result.items() if name not in self._hidden}

    def _value(self, control: Control, step: SequenceStep) -> Array:
        shape, dtype = (*self._batch, 1), dtypes.TO_NUMPY[control.dtype]
        if control.kind != _Kind.CONTROL_SEQUENCE_CORRID:
            flags: dict[int, bool] = {_Kind.CONTROL_SEQUENCE_START: step.start, _Kind.CONTROL_SEQUENCE_END: step.end}
            # The other flag is READY, which a step always is.
            return np.full(shape, control.values[flags.get(control.kind, True)], dtype)
        is_text = control.dtype == "string"
        if isinstance(step.id, str) != is_text or (isinstance(step.id, int) and step.id > np.iinfo(dtype).max):
            expected = "a text" if is_text else f"a whole number up to {np.iinfo(dtype).max}"
            raise InvalidArgument(f"the sequence's id is {shown(step.id)}; the model takes {expected}")
        return np.full(shape, step.id, dtype)


class SequencedInfer(Sequenced, MappedInfer):
    pass


class SequencedPython(Sequenced, PythonModel):
    """Its code may keep state itself, so a sequence stays on one instance, and in one slot of its batches."""

    def __init__(self, setup: Setup) -> None:
        self._places: dict[SequenceId, tuple[int, int]] = {}
        self._placing = threading.Lock()
        # By the model's own names: the value of each flag in an empty slot.
        self._idle_flags = {each.name: each.values[False] for each in setup.options["controls"] if each.values}
        super().__init__(setup)

    def forget(self, sequence_id: SequenceId) -> None:
        with self._placing:
            self._places.pop(sequence_id, None)

    def stream(self, inputs: Tensors, ctx: Context) -> Iterator[Tensors]:
        if isinstance(completed := self._completed(inputs, ctx), Exception):
            raise completed
        return super().stream(completed, ctx)

    def _job(self, inputs: Tensors, ctx: Context) -> Job:
        assert ctx.sequence
        job = super()._job(inputs, ctx)
        try:
            job.instance, job.slot = self._place_of(ctx.sequence.id)
        except Overloaded as error:
            job.end(error)
        return job

    def _place_of(self, sequence_id: SequenceId) -> tuple[int, int]:
        """A new sequence gets the lowest free slot of the instance that has the fewest."""
        with self._placing:
            if sequence_id not in self._places:
                taken = set(self._places.values())
                loads = Counter(instance for instance, _ in taken)
                instance = min(range(len(self._instances)), key=loads.__getitem__)
                if 0 < direct_slots(self._config) <= loads[instance]:
                    raise Overloaded(f"all {len(taken)} slots of the model hold a sequence; try again later")
                slot = next(slot for slot in itertools.count() if (instance, slot) not in taken)
                self._places[sequence_id] = instance, slot
            return self._places[sequence_id]

    def _arranged(self, batch: list[Job]) -> list[Job]:
        """As in Triton's direct strategy, a request that is not READY fills each empty slot before the last step."""
        if not direct_slots(self._config):
            return batch
        by_slot = {job.slot: job for job in batch}
        return [by_slot.get(slot) or self._filler(batch[0]) for slot in range(max(by_slot) + 1)]

    def _filler(self, like: Job) -> Job:
        inputs = {
            name: np.full_like(array, self._idle_flags.get(name, "" if array.dtype.kind in "OT" else 0))
            for name, array in like.inputs.items()
        }
        return Job(inputs, Context("", {}), like.wanted)


def _first_value(state: State, batch: tuple[int, ...]) -> Array:
    shape = [*batch, *state.first_dims]
    try:
        if state.first_data is not None:
            return array_from_bytes(state.dtype, shape, state.first_data)
    except ValueError as fault:
        raise StartupError(f"the data_file of state {shown(state.input_name)} {fault}") from None
    value = np.full(shape, "" if state.dtype == "string" else 0, dtypes.TO_NUMPY[state.dtype])
    # Every sequence starts from this one array.
    value.flags.writeable = False
    return value

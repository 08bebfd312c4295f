"""Passes a batch of requests through a pipeline."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opserve_protos.dtypes import Array
from opserve_protos.errors import (
    DeadlineExceeded,
    Internal,
    InvalidArgument,
    SendAlone,
    SequenceLost,
    ServingError,
    error_from_code,
)
from opserve_protos.messages import Request, SequenceId, SequenceStep
from opserve_protos.ragged import OFFSETS, joined_names
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import DeviceLost, describe, without_folders
from opserve_server.base.worker_protocol import OutOfMemory
from opserve_server.ops.interface import Context, LastPart, Op, Tensors, Unbatch
from opserve_server.runtime.session import StopSignal
from opserve_server.worker.pipeline.unbatch import join_rows, split_rows
from opserve_server.worker.pipeline.validation import (
    OpChecks,
    Watched,
    as_tensors,
    check_declared,
    check_text,
    checked_input,
    misspelt_parameter,
)
from opserve_server.worker.pipeline.wiring import Stage, Wiring, name_conflict

_log = logging.getLogger(__name__)


class Outputs(dict[str, Array]):
    """A request's tensors by name, and the rows whose text was cut to make them."""

    truncated_rows: tuple[int, ...] = ()
    parameters: Mapping[str, Any] = {}
    # Whether it only says that a stream has ended, and is no part of it.
    is_end = False


Outcome = Outputs | ServingError
# Called with each part of a request that streams, and with None for a step that gave none.
Report = Callable[[Outputs | None], None]


@dataclass(slots=True)
class _RequestState:
    """One request on its way through the stages."""

    inputs: Tensors
    ctx: Context
    results: dict[Stage, Tensors] = field(default_factory=dict)
    error: ServingError | None = None
    # Whether it holds a part of a stream, which may have any rows.
    is_part: bool = False
    # Tensors from users' ops that look misspelt, until a later op reads them.
    unread: dict[str, Internal] = field(default_factory=dict)
    # What each stateful op keeps for its sequence.
    kept: dict[Stage, dict[str, Any]] | None = None

    def mark_read(self, name: str) -> None:
        self.unread.pop(name, None)

    def ctx_for(self, stage: Stage) -> Context:
        return replace(self.ctx, state=self.kept[stage]) if self.kept and stage in self.kept else self.ctx


class Pipeline:
    """`run` may be called from several threads at once."""

    def __init__(self, wiring: Wiring, device: str) -> None:
        self.stages = stages = wiring.stages
        self.wiring = wiring
        self.device = device
        self.idempotent = all(stage.op.idempotent for stage in stages)
        self.stateful = any(stage.op.stateful for stage in stages)
        self._sequences: dict[SequenceId, dict[Stage, dict[str, Any]]] = {}
        self.batching = {stage.name: said for stage in stages if (said := stage.op.describe_batching())}
        self.slots = max((said.slots for said in self.batching.values()), default=0)
        # The index of the last step that can stream. Any before it run whole.
        self._streaming = max(
            (n for n, stage in enumerate(stages) if stage.op.streams and type(stage.op).stream is not Op.stream),
            default=None,
        )
        self.streams = self._streaming is not None
        # Every step between the reader and the response has to take them. `checked_input` knows only dense tensors.
        taken = [stage.op.ragged_inputs - {spec.name for spec in stage.unchecked} for stage in stages[1:-1]]
        self._ragged_inputs = frozenset.intersection(*taken or [frozenset()])
        self._checks = {stage: OpChecks(stage, wiring.inputs) for stage in stages if not stage.op.exact_signature}
        read = [stage.op.request_parameters for stage in stages]
        # Empty if some step may read any.
        self._parameters = [] if None in read else sorted({name for names in read for name in names or ()})
        # If set, it is called with the name and the result of each step.
        self.trace: Callable[[str, Tensors], None] | None = None

    def run(
        self, requests: Sequence[Request], stop: StopSignal, wide: bool = True, report: Report = lambda part: None
    ) -> tuple[list[Outcome], list[float], list[int]]:
        """An outcome for each request, the seconds that each stage took, and the rows in each run of a model.

        A request that fails drops out, and the others go on. If the pipeline streams, a batch is one request.
        """
        seconds, batch_rows = [0.0] * len(self.stages), list[int]()
        states, progress = [], functools.partial(report, None)
        for request in requests:
            fetch = self._fetched(request)
            ctx = Context(
                request.request_id,
                request.parameters,
                fetch,
                request.deadline,
                stop,
                batch_rows,
                wide,
                progress,
                sequence=request.sequence,
                team=request.caller.team,
            )
            states.append(_begin(request.inputs, ctx))
            if not self._ragged_inputs.issuperset(joined_names(request.inputs, self.wiring.inputs)):
                states[-1].error = Unbatch("")
            if request.parameters and self._parameters:
                states[-1].error = misspelt_parameter(request.parameters, self._parameters) or states[-1].error
            if self.stateful and request.sequence:
                self._resume(states[-1], request.sequence)
        if self._streaming is not None and requests and requests[0].stream:
            outcomes = [self._stream(states[0], self._streaming, seconds, report)]
        else:
            self._run_stages(states, seconds)
            outcomes = [self._outcome(state, seconds) for state in states]
        for place, request in enumerate(requests):
            if request.sequence and request.sequence.end:
                self.forget(request.sequence.id)
            if len(request.member_ids) > 1 and not _splits_by_rows(request, outcomes[place]):
                outcomes[place] = SendAlone("the answer does not split into its members' rows")
        return outcomes, seconds, batch_rows

    def forget(self, sequence_id: SequenceId) -> None:
        for stage in self._sequences.pop(sequence_id, ()):
            try:
                stage.op.forget(sequence_id)
            except Exception:
                _log.exception("step %s failed to forget a sequence", shown(stage.name))

    def close(self) -> None:
        for stage in reversed(self.stages):
            try:
                stage.op.close()
            except Exception:
                _log.exception("step %s failed to close", shown(stage.name))

    def _resume(self, state: _RequestState, step: SequenceStep) -> None:
        if step.start:
            self._sequences[step.id] = {stage: {} for stage in self.stages if stage.op.stateful}
        state.kept = self._sequences.get(step.id)
        if state.kept is None:
            state.error = SequenceLost(f"sequence {shown(step.id)} is not open; start it again from its first step")

    def _fetched(self, request: Request) -> tuple[str, ...]:
        """An output's offsets come with it, whether or not they are named."""
        outputs = self.wiring.outputs
        if all(name in outputs for name in request.fetch):
            return request.fetch
        return tuple(dict.fromkeys(name if name in outputs else name.removesuffix(OFFSETS) for name in request.fetch))

    def _run_stages(
        self, states: list[_RequestState], seconds: list[float], start: int = 0, end: int | None = None
    ) -> None:
        now = time.monotonic()
        for index, stage in enumerate(self.stages[start:end], start):
            for state in states:
                if state.ctx.run_options.terminate or (state.ctx.deadline or now) < now:
                    state.error = state.error or DeadlineExceeded("the request's timeout passed while it ran")
            self._run_stage(stage, [state for state in states if state.error is None])
            began, now = now, time.monotonic()
            seconds[index] += now - began

    def _run_stage(self, stage: Stage, states: list[_RequestState]) -> None:
        entering, arguments = [], []
        for state in states:
            if stage.op.skippable and not stage.is_used(state.ctx.fetch):
                state.results[stage] = {}
                continue
            try:
                if state.unread and stage is self.stages[-1]:
                    raise state.unread.popitem()[1]
                inputs = _inputs_of(stage, state)
                arguments.append((Watched(inputs, state.mark_read) if state.unread else inputs, state.ctx_for(stage)))
                entering.append((state, inputs))
            except (ServingError, MemoryError) as error:
                _fail(state, stage, error)
        for (state, inputs), result in zip(entering, _call(stage, arguments), strict=True):
            if isinstance(result, BaseException):
                _fail(state, stage, result)
                continue
            try:
                state.results[stage] = tensors = _accepted(stage, result)
                if self.trace:
                    self.trace(stage.name, tensors)
                if checks := self._checks.get(stage):
                    checks.check(tensors, inputs, state.unread, state.is_part)
            except Exception as failure:
                _fail(state, stage, failure)

    def _stream(self, state: _RequestState, index: int, seconds: list[float], report: Report) -> Outcome:
        stage, begun = self.stages[index], False
        last = Outputs()
        last.is_end = True
        self._run_stages([state], seconds, end=index)
        state.is_part = True
        began, elsewhere = time.monotonic(), sum(seconds)
        try:
            with contextlib.closing(_parts(stage, state)) as parts:
                for part in parts:
                    state.results[stage], is_last = _accepted(stage, part), isinstance(part, LastPart)
                    if is_last and not part:
                        last = Outputs()
                        last.parameters = state.ctx.reply_parameters
                        break
                    self._run_stages([state], seconds, start=index + 1)
                    if state.error:
                        break
                    outputs = _outputs(state.results[self.stages[-1]], state.ctx)
                    if is_last:
                        last = outputs
                        break
                    report(outputs)
                    begun = True
        except BaseException as failure:
            _fail(state, stage, failure)
        seconds[index] = time.monotonic() - began - (sum(seconds) - elsewhere)
        if begun and isinstance(state.error, Unbatch):
            return InvalidArgument(state.error.message)
        return self._outcome(state, seconds) if state.error else last

    def _outcome(self, state: _RequestState, seconds: list[float]) -> Outcome:
        if not isinstance(state.error, Unbatch):
            return state.error or _outputs(state.results[self.stages[-1]], state.ctx)
        joined = [self.wiring.inputs[name] for name in joined_names(state.inputs, self.wiring.inputs)]
        try:
            if self.stateful:
                raise InvalidArgument(state.error.message or "a step of a sequence cannot have ragged rows")
            if not joined and not self.idempotent:
                raise state.error
            split = split_rows(state.inputs, self.wiring.inputs, {stage.op.first_position_id for stage in self.stages})
            rows = [_begin(row, replace(state.ctx, truncated_rows=set())) for row in split]
            self._run_stages(rows, seconds)
            for number, row in enumerate(rows):
                if row.error:
                    raise type(row.error)(f"in row {number}: {row.error.message}")
            results = [row.results[self.stages[-1]] for row in rows]
            state.ctx.mark_truncated(number for number, row in enumerate(rows) if row.ctx.truncated_rows)
            return _outputs(join_rows(results, self.wiring.outputs, joined), state.ctx)
        except Exception as failure:
            return _as_error(failure, "the joining of its rows", state.ctx)


def _splits_by_rows(group: Request, outcome: Outcome) -> bool:
    """The sender of a group gives each member an equal share of every output, and nothing else."""
    if isinstance(outcome, ServingError):
        return True
    rows = {array.shape[:1] for array in (*group.inputs.values(), *outcome.values())}
    return len(rows) == 1 and not (outcome.truncated_rows or outcome.parameters)


def _outputs(tensors: Tensors, ctx: Context) -> Outputs:
    outputs = Outputs(tensors)
    if ctx.truncated_rows:
        outputs.truncated_rows = tuple(sorted(ctx.truncated_rows))
    if ctx.reply_parameters:
        outputs.parameters = dict(ctx.reply_parameters)
        ctx.reply_parameters.clear()
    return outputs


def _begin(inputs: Tensors, ctx: Context) -> _RequestState:
    for array in inputs.values():
        array.flags.writeable = False
    return _RequestState(inputs, ctx)


def _parts(stage: Stage, state: _RequestState) -> Generator[Tensors, None, None]:
    if state.error is None:
        yield from stage.op.stream(_inputs_of(stage, state), state.ctx_for(stage))


def _inputs_of(stage: Stage, state: _RequestState) -> dict[str, Array]:
    results = state.results
    for first, second in stage.conflicts:
        if shared := results[first].keys() & results[second].keys():
            raise Internal(name_conflict(first, second, shared))
    inputs = dict(state.inputs) if stage.sees_request else {}
    for other in stage.sees:
        inputs.update(results[other])
    for name, other in stage.on_demand_sources.items():
        if name in results[other]:
            inputs.setdefault(name, results[other][name])
    for spec in stage.unchecked:
        if spec.name in inputs:
            maker = next((other for other in reversed(stage.sees) if spec.name in results[other]), None)
            inputs[spec.name] = checked_input(inputs[spec.name], spec, stage, maker, state.inputs.get(spec.name))
        elif not spec.optional:
            raise Internal(f"step {shown(stage.name)} takes {shown(spec.name)}, but got only {listed(inputs)}")
    if not stage.op.takes_bytes:
        check_text(inputs, stage)
    if not stage.op.exact_signature:
        for array in inputs.values():
            array.flags.writeable = False
    return inputs


def _call(stage: Stage, arguments: Sequence[tuple[Tensors, Context]]) -> Sequence[Any]:
    if not arguments:
        return ()
    try:
        results = list(stage.op.run_many(arguments))
        if len(results) != len(arguments):
            raise ValueError(f"run_many gave {len(results)} results for {len(arguments)} requests")
    # Not just Exception: sys.exit() in an op would end this thread, and leave its callers waiting.
    except BaseException as failure:
        if len(arguments) == 1 or not stage.op.idempotent or stage.op.stateful:
            return [failure] * len(arguments)
        return [result for alone in arguments for result in _call(stage, [alone])]
    return results


def _accepted(stage: Stage, result: Any) -> Tensors:
    tensors: dict[str, Array] = result if stage.op.exact_signature else as_tensors(result, stage.name)
    if rename := stage.config.rename:
        tensors = {rename.get(name, name): tensors[name] for name in tensors}
    if stage.declared and not stage.op.exact_signature:
        check_declared(tensors, stage.gives.values(), stage.name)
    return tensors


def _fail(state: _RequestState, stage: Stage, failure: BaseException) -> None:
    unbatch = isinstance(failure, Unbatch) and failure
    state.error = unbatch or _as_error(failure, f"step {shown(stage.name)}", state.ctx)
    state.error.step = stage.name


def _as_error(failure: BaseException, place: str, ctx: Context) -> ServingError:
    error: ServingError
    if isinstance(failure, DeviceLost):
        raise failure
    if isinstance(failure, MemoryError | OutOfMemory):
        error = OutOfMemory(f"in {place}")
    elif isinstance(failure, ServingError):
        # A user's subclass must not travel: the server would have to import it.
        error = error_from_code(failure.code, failure.message, reason=failure.reason)
    else:
        error = Internal(f"{place} failed: {without_folders(describe(failure))}")
    if isinstance(error, Internal):
        _log.error("%s", error, exc_info=failure, extra={"request_id": ctx.request_id})
    # These would keep the request's tensors alive until the next collection.
    failure.__traceback__ = failure.__context__ = None
    return error

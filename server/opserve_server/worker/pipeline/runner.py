"""Passes a batch of requests through a pipeline."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opserve_protos.dtypes import Array
from opserve_protos.errors import DeadlineExceeded, Internal, InvalidArgument, ServingError, error_from_code
from opserve_protos.messages import Request
from opserve_protos.metadata import TensorSpec
from opserve_protos.ragged import OFFSETS, joined_names
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.errors import DeviceLost, describe, without_folders
from opserve_server.base.worker_protocol import OutOfMemory
from opserve_server.ops.interface import Context, Op, Tensors, Unbatch
from opserve_server.runtime.session import StopSignal
from opserve_server.worker.pipeline.op_checks import WatchedTensors, check_row_counts, unused_tensor
from opserve_server.worker.pipeline.unbatch import join_rows, split_rows
from opserve_server.worker.pipeline.validation import as_tensors, check_declared, check_ids, conformed
from opserve_server.worker.pipeline.wiring import Stage, Wiring, demand_on, readers_of, rivalry

_log = logging.getLogger(__name__)


class Outputs(dict[str, Array]):
    """A request's tensors by name, and the rows whose text was cut to make them."""

    truncated_rows: tuple[int, ...] = ()


Outcome = Outputs | ServingError
# Called with each part of a request that streams, and with None for a step that gave none.
Report = Callable[[Outputs | None], None]


@dataclass(slots=True)
class _Passage:
    """One request on its way through the stages."""

    inputs: Tensors
    ctx: Context
    results: dict[Stage, Tensors] = field(default_factory=dict)
    error: ServingError | None = None
    # Whether it holds a part of a stream, which may have any rows.
    is_part: bool = False
    # Tensors from users' ops that look misspelt, until a later op reads them.
    unread: dict[str, Stage] = field(default_factory=dict)


class Pipeline:
    """`run` may be called from several threads at once."""

    def __init__(self, stages: Sequence[Stage], wiring: Wiring, device: str) -> None:
        self.stages = stages
        self.wiring = wiring
        self.device = device
        self.idempotent = all(stage.op.idempotent for stage in stages)
        self.slots = max(stage.op._slots for stage in stages)
        # The place of the last step that can stream. Any before it run whole.
        self._streaming = max(
            (n for n, stage in enumerate(stages) if type(stage.op).stream is not Op.stream), default=None
        )
        self.streams = self._streaming is not None
        # Every step between the reader and the response has to take them. `conform` knows only plain tensors.
        taken = [stage.op._takes_offsets - {spec.name for spec in stage.unchecked} for stage in stages[1:-1]]
        self._takes_offsets = frozenset.intersection(*taken or [frozenset()])
        self._readers = {stage: readers_of(stage, stages) for stage in stages if not stage.op._built_in}
        for stage in stages:
            stage.op._demand = functools.lru_cache(64)(functools.partial(demand_on, stage, stages))

    def run(
        self, requests: Sequence[Request], stop: StopSignal, wide: bool = True, report: Report = lambda part: None
    ) -> tuple[list[Outcome], list[float], list[int]]:
        """An outcome for each request, the seconds that each stage took, and the rows in each run of a model.

        A request that fails drops out, and the others go on. If the pipeline streams, a batch is one request.
        """
        seconds, batch_rows = [0.0] * len(self.stages), list[int]()
        passages, progress = [], functools.partial(report, None)
        for request in requests:
            fetch = self._fetched(request)
            ctx = Context(
                request.request_id, request.parameters, fetch, request.deadline, stop, batch_rows, wide, progress
            )
            passages.append(_begin(request.inputs, ctx))
            if not self._takes_offsets.issuperset(joined_names(request.inputs, self.wiring.inputs)):
                passages[-1].error = Unbatch("")
        if self._streaming is not None and requests and requests[0].stream:
            return [self._stream(passages[0], self._streaming, seconds, report)], seconds, batch_rows
        self._pass(passages, seconds)
        return [self._outcome(passage, seconds) for passage in passages], seconds, batch_rows

    def close(self) -> None:
        for stage in reversed(self.stages):
            try:
                stage.op.close()
            except Exception:
                _log.exception("step %s failed to close", shown(stage.name))

    def _fetched(self, request: Request) -> tuple[str, ...]:
        """An output's offsets come with it, whether or not they are named."""
        outputs = self.wiring.outputs
        if all(name in outputs for name in request.fetch):
            return request.fetch
        return tuple(dict.fromkeys(name if name in outputs else name.removesuffix(OFFSETS) for name in request.fetch))

    def _pass(self, passages: list[_Passage], seconds: list[float], start: int = 0, end: int | None = None) -> None:
        now = time.monotonic()
        for place, stage in enumerate(self.stages[start:end], start):
            for passage in passages:
                if passage.ctx._stop.terminate or (passage.ctx.deadline or now) < now:
                    passage.error = passage.error or DeadlineExceeded("the request's timeout passed while it ran")
            self._run_stage(stage, [passage for passage in passages if passage.error is None])
            began, now = now, time.monotonic()
            seconds[place] += now - began

    def _run_stage(self, stage: Stage, passages: list[_Passage]) -> None:
        entering, arguments = [], []
        for passage in passages:
            if stage.op._skippable and len(stage.op._demand(passage.ctx.fetch).unwanted) == len(stage.gives):
                passage.results[stage] = {}
                continue
            try:
                if passage.unread and stage is self.stages[-1]:
                    name, maker = passage.unread.popitem()
                    raise unused_tensor(name, maker.name, sorted(self._readers[maker].names))
                view = _view(stage, passage)
                arguments.append((WatchedTensors(view, passage.unread) if passage.unread else view, passage.ctx))
                entering.append((passage, view))
            except (ServingError, MemoryError) as error:
                _fail(passage, stage, error)
        for (passage, view), result in zip(entering, _call(stage, arguments), strict=True):
            if isinstance(result, BaseException):
                _fail(passage, stage, result)
                continue
            try:
                passage.results[stage] = tensors = _accepted(stage, result)
                if not stage.op._built_in:
                    self._check_use(stage, passage, tensors.keys() - view.keys())
                    if not stage.op.changes_rows and not passage.is_part:
                        check_row_counts(tensors, view, self.wiring.inputs | stage.incoming | stage.gives, stage.name)
            except Exception as failure:
                _fail(passage, stage, failure)

    def _check_use(self, stage: Stage, passage: _Passage, new_names: set[str]) -> None:
        readers = self._readers[stage]
        for name in () if readers.reply else new_names - readers.names:
            if not readers.undeclared and name not in stage.gives:
                raise unused_tensor(name, stage.name, sorted(readers.names))
            # A later op may read it for some requests only, so it must also resemble a name that is used.
            if name not in stage.gives and suggestion(name, readers.names - passage.results[stage].keys()):
                passage.unread[name] = stage

    def _stream(self, passage: _Passage, place: int, seconds: list[float], report: Report) -> Outcome:
        stage, begun = self.stages[place], False
        self._pass([passage], seconds, end=place)
        passage.is_part = True
        began, elsewhere = time.monotonic(), sum(seconds)
        try:
            with contextlib.closing(_parts(stage, passage)) as parts:
                for passage.results[stage] in parts:
                    self._pass([passage], seconds, start=place + 1)
                    if passage.error:
                        break
                    report(_outputs(passage.results[self.stages[-1]], passage.ctx))
                    begun = True
        except BaseException as failure:
            _fail(passage, stage, failure)
        seconds[place] = time.monotonic() - began - (sum(seconds) - elsewhere)
        if begun and isinstance(passage.error, Unbatch):
            return InvalidArgument(passage.error.message)
        return self._outcome(passage, seconds) if passage.error else Outputs()

    def _outcome(self, passage: _Passage, seconds: list[float]) -> Outcome:
        if not isinstance(passage.error, Unbatch):
            return passage.error or _outputs(passage.results[self.stages[-1]], passage.ctx)
        joined = [self.wiring.inputs[name] for name in joined_names(passage.inputs, self.wiring.inputs)]
        try:
            if not joined and not self.idempotent:
                raise passage.error
            rows = [
                _begin(row, replace(passage.ctx, _truncated_rows=set()))
                for row in split_rows(passage.inputs, self.wiring.inputs)
            ]
            self._pass(rows, seconds)
            for number, row in enumerate(rows):
                if row.error:
                    raise type(row.error)(f"in row {number}: {row.error.message}")
            results = [row.results[self.stages[-1]] for row in rows]
            passage.ctx.mark_truncated(number for number, row in enumerate(rows) if row.ctx._truncated_rows)
            return _outputs(join_rows(results, self.wiring.outputs, joined), passage.ctx)
        except Exception as failure:
            return _as_error(failure, "the joining of its rows", passage.ctx)


def _outputs(tensors: Tensors, ctx: Context) -> Outputs:
    outputs = Outputs(tensors)
    if ctx._truncated_rows:
        outputs.truncated_rows = tuple(sorted(ctx._truncated_rows))
    return outputs


def _begin(inputs: Tensors, ctx: Context) -> _Passage:
    for array in inputs.values():
        array.flags.writeable = False
    return _Passage(inputs, ctx)


def _parts(stage: Stage, passage: _Passage) -> Generator[Tensors, None, None]:
    if passage.error is None:
        parts = iter(stage.op.stream(_view(stage, passage), passage.ctx))
        try:
            for part in parts:
                yield _accepted(stage, part)
        finally:
            if isinstance(parts, Generator):
                parts.close()


def _view(stage: Stage, passage: _Passage) -> dict[str, Array]:
    results = passage.results
    for first, second in stage.rivals:
        if shared := results[first].keys() & results[second].keys():
            raise Internal(rivalry(first, second, shared))
    view = dict(passage.inputs) if stage.sees_request else {}
    for other in stage.sees:
        view.update(results[other])
    for name, other in stage.reporters.items():
        if name in results[other]:
            view.setdefault(name, results[other][name])
    for spec in stage.unchecked:
        if spec.name in view:
            view[spec.name] = _taken(view[spec.name], spec, stage, passage)
        elif not spec.optional:
            raise Internal(f"step {shown(stage.name)} takes {shown(spec.name)}, but got only {listed(view)}")
    if not stage.op._built_in:
        for array in view.values():
            array.flags.writeable = False
    return view


def _taken(array: Array, spec: TensorSpec, stage: Stage, passage: _Passage) -> Array:
    """A tensor that does not suit the stage is the fault of the user's op that made it so, if there is one."""
    makers = [other for other in stage.sees if spec.name in passage.results[other]]
    if not makers or makers[-1].op._built_in:
        return conformed(array, spec, stage.name)
    try:
        return _fitted(array, spec, stage)
    except ServingError as misfit:
        # The op may only have passed on what the caller got wrong.
        sent = passage.inputs.get(spec.name)
        if sent is not None and sent.shape == array.shape:
            with contextlib.suppress(Internal):
                _fitted(sent, spec, stage)
        raise Internal(f"step {shown(makers[-1].name)} returned a wrong tensor: {misfit}") from None


def _fitted(array: Array, spec: TensorSpec, stage: Stage) -> Array:
    check_ids(array := conformed(array, spec, stage.name), spec, stage.name)
    return array


def _call(stage: Stage, arguments: Sequence[tuple[Tensors, Context]]) -> Sequence[Any]:
    if not arguments:
        return ()
    try:
        results = list(stage.op.run_many(arguments))
        if len(results) != len(arguments):
            raise ValueError(f"run_many gave {len(results)} results for {len(arguments)} requests")
    # Not just Exception: sys.exit() in an op would end this thread, and leave its callers waiting.
    except BaseException as failure:
        if len(arguments) == 1 or not stage.op.idempotent:
            return [failure] * len(arguments)
        return [result for alone in arguments for result in _call(stage, [alone])]
    return results


def _accepted(stage: Stage, result: Any) -> Tensors:
    tensors: dict[str, Array] = result if stage.op._built_in else as_tensors(result, stage.name)
    if rename := stage.config.rename:
        tensors = {rename.get(name, name): tensors[name] for name in tensors}
    if stage.declared and not stage.op._built_in:
        check_declared(tensors, stage.gives.values(), stage.name)
    return tensors


def _fail(passage: _Passage, stage: Stage, failure: BaseException) -> None:
    apart = isinstance(failure, Unbatch) and failure
    passage.error = apart or _as_error(failure, f"step {shown(stage.name)}", passage.ctx)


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

"""Passes a bundle of requests through a pipeline."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opserve_protos.dtypes import Array
from opserve_protos.errors import DeadlineExceeded, Internal, ServingError, error_from_code
from opserve_protos.messages import Request
from opserve_protos.wording import shown
from opserve_server.faults import describe, without_folders
from opserve_server.ops.base import Context, Tensors
from opserve_server.pipeline.conforming import as_tensors, conform
from opserve_server.pipeline.wiring import Stage, Wiring, rivalry
from opserve_server.runtime.session import StopSignal
from opserve_server.workers.protocol import Outcome, OutOfMemory

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Passage:
    """One request on its way through the stages."""

    inputs: Tensors
    ctx: Context
    results: dict[Stage, dict[str, Array]] = field(default_factory=dict)
    error: ServingError | None = None


class Pipeline:
    """`run` may be called from several threads at once."""

    def __init__(self, stages: Sequence[Stage], wiring: Wiring, device: str) -> None:
        self.stages = stages
        self.wiring = wiring
        self.device = device

    def run(self, requests: Sequence[Request], stop: StopSignal) -> tuple[list[Outcome], list[float]]:
        """An outcome for each request, in order, and the seconds that each stage took.

        A request that fails drops out, and the others go on.
        """
        passages = [_begin(request, stop) for request in requests]
        seconds, now = [], time.monotonic()
        for stage in self.stages:
            for passage in passages:
                if stop.terminate or (passage.ctx.deadline or now) < now:
                    passage.error = passage.error or DeadlineExceeded("the request's timeout passed while it ran")
            _run_stage(stage, [passage for passage in passages if passage.error is None])
            began, now = now, time.monotonic()
            seconds.append(now - began)
        return [passage.error or passage.results[self.stages[-1]] for passage in passages], seconds

    def close(self) -> None:
        for stage in reversed(self.stages):
            try:
                stage.op.close()
            except Exception:
                _log.exception("step %s failed to close", shown(stage.name))


def _begin(request: Request, stop: StopSignal) -> _Passage:
    for array in request.inputs.values():
        array.flags.writeable = False
    return _Passage(
        request.inputs, Context(request.request_id, request.parameters, request.fetch, request.deadline, stop)
    )


def _run_stage(stage: Stage, passages: list[_Passage]) -> None:
    entering, arguments = [], []
    for passage in passages:
        try:
            arguments.append((_view(stage, passage), passage.ctx))
            entering.append(passage)
        except (ServingError, MemoryError) as error:
            _fail(passage, stage, error)
    for passage, result in zip(entering, _call(stage, arguments), strict=True):
        if isinstance(result, BaseException):
            _fail(passage, stage, result)
            continue
        try:
            tensors = as_tensors(result, stage.name)
        except Exception as failure:
            _fail(passage, stage, failure)
            continue
        rename = stage.config.rename
        passage.results[stage] = {rename.get(name, name): tensors[name] for name in tensors} if rename else tensors


def _view(stage: Stage, passage: _Passage) -> dict[str, Array]:
    results = passage.results
    for first, second in stage.rivals:
        if shared := results[first].keys() & results[second].keys():
            raise Internal(rivalry(first, second, shared))
    view = dict(passage.inputs) if stage.sees_request else {}
    for other in stage.sees:
        view.update(results[other])
    conform(view, stage.unchecked, stage.name)
    return view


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


def _fail(passage: _Passage, stage: Stage, failure: BaseException) -> None:
    if isinstance(failure, MemoryError):
        passage.error = OutOfMemory(f"in step {shown(stage.name)}")
    elif isinstance(failure, ServingError):
        # A user's subclass must not travel: the server would have to import it.
        passage.error = error_from_code(failure.code, failure.message)
    else:
        passage.error = Internal(f"step {shown(stage.name)} failed: {without_folders(describe(failure))}")
    if isinstance(passage.error, Internal):
        _log.error("%s", passage.error, exc_info=failure, extra={"request_id": passage.ctx.request_id})
    # These would keep the request's tensors alive until the next collection.
    failure.__traceback__ = failure.__context__ = None

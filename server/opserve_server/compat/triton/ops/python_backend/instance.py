"""Calls a TritonPythonModel as Triton does: from one thread, one batch at a time."""

import asyncio
import functools
import inspect
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from opserve_protos.errors import Internal
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import counted, shown
from opserve_server.base.config.schema import ModelSettings
from opserve_server.compat.triton.ops.batches import rows_of
from opserve_server.compat.triton.ops.python_backend.job import InferenceResponseSender, Job
from opserve_server.compat.triton.ops.python_backend.messages import (
    SEQUENCE_END,
    SEQUENCE_START,
    InferenceRequest,
    as_outcome,
    as_tensors,
)


class Instance:
    """Libraries such as PyTorch keep settings for each thread, so `initialize` and `execute` share one."""

    # Set before the first job.
    model: Any
    config: pb.ModelConfig

    def __init__(self, settings: ModelSettings, request_class: type[InferenceRequest]) -> None:
        self._settings, self._request_class = settings, request_class
        self.thread = ThreadPoolExecutor(1)
        # While `execute` runs, when it began or last sent a response.
        self._moved_at: float | None = None

    @property
    def stalled_s(self) -> float:
        return time.monotonic() - moved_at if (moved_at := self._moved_at) else 0

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.thread.submit(function, *arguments).result()

    def close(self) -> None:
        try:
            if hasattr(self.model, "finalize"):
                self.call(self.model.finalize)
        finally:
            self.thread.shutdown(wait=False)
            if loop := vars(self).get("_loop"):
                loop.call_soon_threadsafe(loop.stop)

    def execute(self, jobs: Sequence[Job]) -> None:
        """Call it on the instance's `thread`."""
        decoupled, requests = self.config.model_transaction_policy.decoupled, list[InferenceRequest]()
        self._moved_at = time.monotonic()
        try:
            requests += map(self._request, jobs)
            jobs[-1].ctx.batch_rows.append(sum(rows_of(self.config, job.inputs) for job in jobs))
            result = self.model.execute(list(requests))
            if inspect.iscoroutine(result):
                running = asyncio.run_coroutine_threadsafe(_outcome_of(result), self._loop)
                if decoupled:
                    # The next batch need not wait. The callback keeps the senders until a failure is passed on.
                    running.add_done_callback(functools.partial(_end_if_failed, jobs, requests))
                    return
                if isinstance(result := running.result(), BaseException):
                    raise result
            _deliver(jobs, result, decoupled)
        # Not just Exception: sys.exit() would leave the callers waiting.
        except BaseException as failure:
            # One caller's data must not fail the others, unless the model may have begun to answer them, or has
            # changed the state of their sequences.
            has_state = self.config.HasField("sequence_batching") or self._request_class._sent_step
            alone = len(jobs) > 1 and not decoupled and not has_state
            for request in requests:
                request.get_response_sender().release.detach()
            for job in jobs:
                if alone and not job.ended:
                    self.execute([job])
                else:
                    job.end(failure)
        finally:
            self._moved_at = None

    def _request(self, job: Job) -> InferenceRequest:
        job.started, ctx, step = True, job.ctx, job.ctx.sequence
        request = self._request_class(
            ctx.request_id,
            step.id if step else 0,
            as_tensors(job.inputs),
            job.wanted,
            flags=SEQUENCE_START * step.start + SEQUENCE_END * step.end if step else 0,
            timeout=0 if ctx.deadline is None else max(round((ctx.deadline - time.monotonic()) * 1e6), 1),
            parameters=ctx.parameters,
        )
        request._sender = InferenceResponseSender(job, self._settings.max_queue_bytes, self._moved)
        return request

    def _moved(self) -> None:
        self._moved_at = self._moved_at and time.monotonic()

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """It has a thread of its own, so tasks go on between batches, and a plain `execute` may use asyncio.run."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop


def _deliver(jobs: Sequence[Job], result: object, decoupled: bool) -> None:
    """A request for which `execute` returned None is answered through its sender."""
    if result is None:
        return
    if decoupled:
        raise Internal("execute of a decoupled model must return None, and send its responses")
    if not isinstance(result, list | tuple) or len(result) != len(jobs):
        given = counted(len(result), "response") if isinstance(result, list | tuple) else shown(result)
        raise Internal(
            f"execute returned {given} for {counted(len(jobs), 'request')}; expected a list with one for each"
        )
    for job, response in zip(jobs, result, strict=True):
        if response is not None:
            job.end(as_outcome(response))


async def _outcome_of(coroutine: Any) -> object:
    """SystemExit would otherwise stop the loop."""
    try:
        return await coroutine
    except BaseException as failure:
        return failure


def _end_if_failed(jobs: Sequence[Job], requests: object, running: Future[object]) -> None:
    if isinstance(failure := running.result(), BaseException):
        for job in jobs:
            job.end(failure)

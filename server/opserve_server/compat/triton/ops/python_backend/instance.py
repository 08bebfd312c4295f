"""Calls a TritonPythonModel as Triton does: from one thread, one batch at a time."""

import asyncio
import functools
import inspect
import queue
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from opserve_protos.errors import DeadlineExceeded, Internal
from opserve_protos.tensors import byte_size
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import counted, shown
from opserve_server.base.config.schema import ModelSettings
from opserve_server.compat.triton.ops.batches import first_batch, rows_of
from opserve_server.compat.triton.ops.python_backend.messages import (
    InferenceRequest,
    TritonModelException,
    as_outcome,
    as_tensors,
)
from opserve_server.compat.triton.ops.python_backend.utils_module import COMPLETE_FINAL, SEQUENCE_END, SEQUENCE_START
from opserve_server.ops.interface import Context, Tensors

_POLL_S = 0.1


@dataclass(eq=False)
class Job:
    """One request. The model's threads put its responses here, and the pipeline's thread takes them."""

    inputs: Tensors
    ctx: Context
    wanted: Collection[str]
    # Each is tensors, a failure or nothing, and whether it is the last.
    responses: queue.SimpleQueue[tuple[Tensors | BaseException | None, bool]] = field(default_factory=queue.SimpleQueue)
    sent_bytes: int = 0
    taken_bytes: int = 0
    started: bool = False
    # Whether the model has said its last, and whether the pipeline has stopped listening.
    ended: bool = False
    abandoned: bool = False

    @property
    def cancelled(self) -> bool:
        late = self.ctx.deadline is not None and self.ctx.deadline < time.monotonic()
        return self.abandoned or self.ctx.cancelled or late

    def end(self, outcome: Tensors | BaseException | None = None) -> None:
        if not self.ended:
            self.ended = True
            self.responses.put((outcome, True))


class InferenceResponseSender:
    def __init__(self, job: Job, instance: "Instance") -> None:
        self._job, self._instance, self._closed = job, instance, False
        # As in Triton, a model that lets go of the sender has ended its answer.
        self.release = weakref.finalize(self, job.end)

    def send(self, response: object = None, flags: int = 0) -> None:
        if self._closed or (response is None and not flags & COMPLETE_FINAL):
            raise TritonModelException(
                "the final response has been sent" if self._closed else "send needs a response, or the final flag"
            )
        job, self._closed = self._job, bool(flags & COMPLETE_FINAL)
        self._instance.moved()
        if job.ended or job.abandoned:
            return
        outcome = None if response is None else as_outcome(response)
        if self._closed or outcome is None or isinstance(outcome, Exception):
            job.end(outcome)
        elif job.sent_bytes - job.taken_bytes > self._instance.settings.max_queue_bytes:
            job.end(Internal("the model's responses were not read as fast as they came, and passed max_queue_bytes"))
        else:
            job.sent_bytes += _size(outcome)
            job.responses.put((outcome, False))

    def is_cancelled(self) -> bool:
        return self._job.cancelled


class Instance:
    """Libraries such as PyTorch keep settings for each thread, so `initialize` and `execute` share one."""

    # Set before the first job.
    model: Any
    config: pb.ModelConfig

    def __init__(self, settings: ModelSettings, request_class: type[InferenceRequest]) -> None:
        self.settings, self._request_class = settings, request_class
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[Job] = []
        self._lock = threading.Lock()
        # While `execute` runs, when it began or last sent a response.
        self._moved_at: float | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._thread.submit(function, *arguments).result()

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            self._waiting += jobs
        self._thread.submit(self._execute_waiting)

    def responses(self, job: Job) -> Iterator[tuple[Tensors, bool]]:
        """Each with whether it is known to be the last. Raises what the model raised, or the error that it sent."""
        final = False
        try:
            while not final:
                outcome, final = self._next(job)
                if isinstance(outcome, BaseException):
                    raise outcome
                if outcome is not None:
                    job.taken_bytes += 0 if final else _size(outcome)
                    yield outcome, final
        finally:
            job.abandoned = True

    def moved(self) -> None:
        self._moved_at = self._moved_at and time.monotonic()

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        if loop := vars(self).get("_loop"):
            loop.call_soon_threadsafe(loop.stop)

    def _next(self, job: Job) -> tuple[Tensors | BaseException | None, bool]:
        while True:
            try:
                return job.responses.get(timeout=_POLL_S)
            except queue.Empty:
                moved_at = self._moved_at
            # If `execute` hangs, so does this batch, and the server then replaces the worker.
            if moved_at and time.monotonic() - moved_at > self.settings.timeout_s - 2 * _POLL_S:
                continue
            if job.cancelled:
                return DeadlineExceeded("the request was stopped while it waited for model.py"), True
            if not job.started:
                job.ctx.report_progress()

    def _execute_waiting(self) -> None:
        while True:
            with self._lock:
                waiting = [job for job in self._waiting if not job.abandoned]
                batch = [waiting[place] for place in first_batch(self.config, [job.inputs for job in waiting])]
                self._waiting = [job for job in waiting if job not in batch]
            if not batch:
                return
            self._execute(batch)

    def _execute(self, jobs: Sequence[Job]) -> None:
        decoupled, requests = self.config.model_transaction_policy.decoupled, list[InferenceRequest]()
        self._moved_at = time.monotonic()
        try:
            requests += map(self._request, jobs)
            jobs[0].ctx.batch_rows.append(sum(rows_of(self.config, job.inputs) for job in jobs))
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
            # One caller's data must not fail the others, but a model that streams may have begun to answer them.
            alone = len(jobs) > 1 and not decoupled
            for request in requests:
                request.get_response_sender().release.detach()
            for job in jobs:
                if alone and not job.ended:
                    self._execute([job])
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
        request._sender = InferenceResponseSender(job, self)
        return request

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


def _size(tensors: Tensors) -> int:
    return sum(map(byte_size, tensors.values()))

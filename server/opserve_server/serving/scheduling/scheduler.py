"""Sends one version's requests to its workers in batches, and answers each of them whatever the workers do."""

import asyncio
import functools
import logging
import math
import time
from dataclasses import dataclass

from opserve_protos.callers import Caller
from opserve_protos.errors import (
    Cancelled,
    DeadlineExceeded,
    Internal,
    Overloaded,
    SendAlone,
    ServingError,
    TooLarge,
    Unauthenticated,
    Unavailable,
)
from opserve_protos.tensors import WireBuffers
from opserve_protos.wording import shown, sized
from opserve_server.base.channel import sendable
from opserve_server.base.errors import describe, without_folders
from opserve_server.base.worker_protocol import Call, Done, Load, OutOfMemory, Pause, Progress, Run, Stop
from opserve_server.serving.metrics import VersionMetrics
from opserve_server.serving.scheduling import retry_policy
from opserve_server.serving.scheduling.job_spans import trace_job
from opserve_server.serving.scheduling.queue import MAX_BATCH_REQUESTS, Job, Queue, batch_size, code_of, is_backlog
from opserve_server.serving.scheduling.retry_policy import Attempt, Failure, Isolation
from opserve_server.serving.scheduling.sequences import Sequences
from opserve_server.serving.scheduling.streamed_answer import StreamedAnswer
from opserve_server.serving.workers.nodes import Nodes
from opserve_server.serving.workers.worker_group import WorkerGroup
from opserve_server.serving.workers.worker_handle import WorkerExit, WorkerHandle

_log = logging.getLogger(__name__)
# How long a batch has to end once it is told to, and how soon a worker that is not frozen acknowledges that.
_STOP_S, _PROMPT_S = 1.0, 0.2
# A queue counts as the demand that would clear it in this time.
_CATCH_UP_S = 2.0
_DRAIN_POLL_S = 0.05


@dataclass(eq=False, slots=True)
class _Batch:
    worker: WorkerHandle
    slot: int
    # Emptied once they are answered or queued again, which can be before the slot is free.
    jobs: list[Job]
    started_at: float
    # When it started, or last made progress. `timeout_s` counts from here.
    moved_at: float
    # What its requests have had to themselves so far.
    isolation: Isolation
    # Whether it was sent ahead, and the worker has yet to report that it has a thread.
    waiting: bool
    # Whether its caller has been given a part, and whether that caller is so far behind that the op must wait.
    begun: bool = False
    paused: bool = False
    # Whether it has run past `timeout_s`, and whether it then ignored the Stop.
    overdue: bool = False
    stuck: bool = False

    def attempt(self, job: Job) -> Attempt:
        idempotent = self.worker.idempotent
        return Attempt(
            idempotent=idempotent, begun=self.begun, isolation=self.isolation, overdue=self.overdue, exits=job.exits
        )


class Scheduler:
    """Lives on the event loop. A request goes through `submit`, `_dispatch`, `_run` and `_finish`."""

    def __init__(self, load: Load, nodes: Nodes, metrics: VersionMetrics) -> None:
        self._model, self._version, self._metrics = load.model, load.version, metrics
        self.label = f"model {shown(load.model.name)} version {load.version}"
        self.queue = Queue(load.model)
        self.workers = WorkerGroup(load, nodes, self.label, metrics, self)
        self.sequences = Sequences(load.model, self.queue, self.workers, self._dispatch_soon)
        # In order of arrival.
        self.unanswered: dict[Job, None] = {}
        self._running: dict[_Batch, asyncio.Task[None]] = {}
        self._seconds_per_request: float | None = None
        self._loop = asyncio.get_running_loop()
        self._dispatch_due = False
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._expires_at = math.inf
        self._gathering_timer: asyncio.TimerHandle | None = None

    def submit(self, job: Job) -> None:
        """Raises a ServingError if the job is refused. Otherwise its `answer` will be set."""
        if job.size > (self._model.memory_limit or job.size):
            raise self._error(Failure.OUT_OF_MEMORY, f"for its {sized(job.size)} of tensors")
        for other, error in self.queue.displace(job):
            other.fail(error)
        if job.step and self.workers.loaded.metadata.stateful:
            self.sequences.admit(job, job.step)
        else:
            self.queue.admit(job)
        self.unanswered[job] = None
        timer = None
        if job.deadline is not None:
            timer = self._loop.call_later(job.deadline - job.arrived_at, self._miss_deadline, job)
        job.answer.add_done_callback(functools.partial(self._close, job, timer))
        self._dispatch_soon()

    def fail_all(self, error: ServingError) -> None:
        for job in self.unanswered:
            job.fail(error)
        self.sequences.close_all(error.message)

    async def drained(self) -> None:
        """Returns when it has no request to answer, and no open sequence."""
        while not self.is_idle():
            if self.unanswered:
                await asyncio.wait([job.answer for job in self.unanswered])
            else:
                await asyncio.sleep(_DRAIN_POLL_S)

    def demand(self) -> float:
        """How many nodes' worth of work it has."""
        running = sum(1 / batch.worker.loaded.capacity.slots for batch in self._running)
        if not self.workers.in_service:
            return running
        waiting_s = len(self.queue) * (self._seconds_per_request or _CATCH_UP_S)
        return running + min(waiting_s / _CATCH_UP_S, len(self.queue)) / self.workers.loaded.capacity.slots

    def workers_changed(self) -> None:
        if fault := self.workers.fault:
            self.fail_all(Unavailable(f"model {shown(self._model.name)} failed: {without_folders(fault)}"))
        self.sequences.workers_changed()
        self._dispatch()

    def restart_waits(self) -> None:
        self.queue.restart_waits(time.monotonic())
        self.sequences.workers_changed()
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        """Not at once, so that requests which came together can leave in one batch."""
        if not self._dispatch_due:
            self._dispatch_due = True
            self._loop.call_soon(self._dispatch)

    def is_idle(self) -> bool:
        return not self.unanswered and not self.sequences.any_open

    def refuse_queued(self, cause: str) -> None:
        for job in list(self.unanswered):
            self.queue.discard(job)
            job.fail(Overloaded(f"{self.label} cannot load: {cause}; try again later"))

    def _dispatch(self) -> None:
        self._dispatch_due = False
        if self.queue and not self.workers.in_service:
            self.workers.wake()
        while self.queue.in_line:
            firsts = {worker: job for worker in self.workers.in_service if (job := self.queue.first(worker))}
            free = {worker: self._free_slots(worker, first) for worker, first in firsts.items()}
            if not any(free.values()):
                break
            worker = max(free, key=free.__getitem__)
            if not (most := self._batch_size(worker, firsts[worker], sum(free.values()))):
                break
            if jobs := [job for job in self.queue.take(most, worker) if not job.answer.done()]:
                self._start(worker, jobs)
        if (expiry := self.queue.next_expiry()) is not None and expiry < self._expires_at:
            if self._expiry_timer:
                self._expiry_timer.cancel()
            self._expires_at = expiry
            self._expiry_timer = self._loop.call_later(expiry - time.monotonic(), self._expire)

    def _free_slots(self, worker: WorkerHandle, first: Job) -> int:
        """How many batches the worker could start now, with the request that is first in the queue."""
        if worker.busy_slots:
            oldest = next(batch for batch in self._running if batch.worker is worker)
            if any(job.isolation is Isolation.WORKER for job in (first, *oldest.jobs[:1])):
                return 0
        capacity, cores = worker.loaded.capacity, worker.node.cores
        if (free := capacity.free_slots(worker.busy_slots, cores.idle)) > 0:
            return free
        # One more batch waits in the worker, which starts it with no round trip. No other model may need the cores.
        if capacity.batches and worker.busy_slots == capacity.slots and not cores.wanted_by_others(self._dispatch):
            return int(first.isolation is Isolation.NONE and is_backlog(self.queue.in_line, self._seconds_per_request))
        # A worker whose slots are full has no use for a core, and the end of its own batch calls `_dispatch`.
        if worker.busy_slots < capacity.slots:
            cores.call_when_idle(self._dispatch)
        return 0

    def _batch_size(self, worker: WorkerHandle, first: Job, free_slots: int) -> int:
        """0 if the requests are to wait for more."""
        model = self._model
        if not worker.loaded.capacity.batches:
            return 1
        if not model.max_wait_ms or not worker.loaded.metadata.merges_callers:
            return batch_size(self.queue.in_line, free_slots, self._seconds_per_request)
        # Waiting for a full batch must not be what overloads the queue.
        full = min(model.max_batch_size or MAX_BATCH_REQUESTS, model.max_queue_size)
        wait_s = min(model.max_wait_ms / 1000, model.max_queue_wait_s / 2)
        left_s = first.arrived_at + wait_s - time.monotonic()
        if left_s <= 0 or self.queue.fills_a_batch(full):
            return full
        if self._gathering_timer:
            self._gathering_timer.cancel()
        self._gathering_timer = self._loop.call_later(left_s, self._dispatch)
        return 0

    def _start(self, worker: WorkerHandle, jobs: list[Job]) -> None:
        now, cores = time.monotonic(), worker.node.cores
        for other in self._running:
            if other.worker is worker:
                other.isolation = min(other.isolation, Isolation.BATCH)
        # In the shared worker, a request's first fault may be another model's doing.
        among_models = worker.shared and jobs[0].isolation is not Isolation.WORKER
        lone = Isolation.BATCH if worker.busy_slots or among_models else Isolation.WORKER
        # A batch that waits in the worker can time out through no fault of its own.
        waiting = worker.busy_slots >= worker.loaded.capacity.slots
        isolation = lone if len(jobs) == 1 and jobs[0].members == 1 and not waiting else Isolation.NONE
        for job in jobs:
            job.started_at = now
        batch = _Batch(worker, worker.take_slot(), jobs, now, now, isolation, waiting)
        wide = 2 * (cores.busy + self.queue.in_line // len(self.workers.in_service) + len(jobs) - 1) <= cores.count
        try:
            worker.send(Run(batch.slot, [_call_for(job, now) for job in jobs], wide))
        except (OSError, MemoryError) as fault:
            error = Unavailable(f"cannot pass the request to the worker of {self.label}: {describe(fault)}")
            _log.error("%s", error)
            for job in jobs:
                job.fail(error)
            worker.free_slot(batch.slot)
        else:
            self.sequences.started(jobs)
            self._running[batch] = self._loop.create_task(self._run(batch))

    async def _run(self, batch: _Batch) -> None:
        """Follow a batch until its slot is free."""
        worker, jobs, timeout_s = batch.worker, batch.jobs, self._model.timeout_s
        due_at: float | None = batch.started_at + timeout_s
        while not isinstance(message := await worker.receive(batch.slot, due_at), Done | WorkerExit):
            if message is None and not batch.overdue:
                # The retry policy waits for the acknowledgement, since another request may have frozen the worker.
                batch.overdue, due_at = True, time.monotonic() + _STOP_S
                worker.send(Stop(batch.slot))
                self.queue.restart_waits(time.monotonic())
            elif message is None:
                batch.stuck, due_at = True, None
                self.workers.dismiss(worker)
                self._kill_if_spent(worker, frozen=bool(batch.jobs))
            elif batch.overdue:
                self._settle_timeout(batch)
                self._dispatch()
            elif isinstance(message, Progress):
                self._advance(batch, message)
                due_at = batch.moved_at + timeout_s
        if isinstance(message, WorkerExit):
            for job in batch.jobs:
                job.exits += 1
                self._settle(job, batch, retry_policy.after_exit(message.reason, batch.attempt(job)), message)
        elif batch.overdue:
            self._settle_timeout(batch)
        else:
            self._finish(batch, message)
        del self._running[batch]
        self.sequences.stopped(jobs)
        worker.free_slot(batch.slot)
        self._kill_if_spent(worker)
        self._dispatch()

    def _advance(self, batch: _Batch, progress: Progress) -> None:
        batch.moved_at = time.monotonic()
        if batch.waiting:
            batch.started_at, batch.waiting = batch.moved_at, False
        answer = batch.jobs[0].answer
        if progress.part is not None and isinstance(answer, StreamedAnswer) and not answer.done():
            batch.begun = True
            if caught_up := answer.add(progress.part):
                self._pause(batch, True)
                caught_up.add_done_callback(lambda _: self._pause(batch, False))

    def _pause(self, batch: _Batch, on: bool) -> None:
        if batch in self._running:
            batch.paused = on
            batch.worker.send(Pause(batch.slot, on))

    def _finish(self, batch: _Batch, done: Done) -> None:
        requests = sum(job.members for job in batch.jobs)
        seconds = sum(done.step_seconds) / requests
        self._seconds_per_request = (seconds + 3 * (self._seconds_per_request or seconds)) / 4
        steps = zip((step.name for step in batch.worker.loaded.metadata.pipeline), done.step_seconds, strict=True)
        self._metrics.observe_batch(steps, requests, done.batch_rows)
        for job, reply in zip(batch.jobs, done.replies, strict=True):
            if job.caller.traceparent:
                job.started_at, job.failed_step = batch.started_at, getattr(reply, "step", "")
                job.steps = list(zip(batch.worker.loaded.metadata.pipeline, done.step_seconds, strict=True))
            if job.members > 1 and isinstance(reply, ServingError):
                job.fail(SendAlone(reply.message))
                continue
            self._metrics.queue_seconds.observe(batch.started_at - job.arrived_at, job.members)
            if isinstance(reply, OutOfMemory):
                self._settle(job, batch, retry_policy.after_out_of_memory(batch.attempt(job)), reply.message)
            elif isinstance(reply, ServingError):
                job.fail(reply)
            elif not job.answer.done():
                job.run_s = seconds * requests
                job.answer.set_result(reply)

    def _settle_timeout(self, batch: _Batch) -> None:
        jobs, batch.jobs = batch.jobs, []
        promptly = time.monotonic() - batch.moved_at <= self._model.timeout_s + _PROMPT_S
        for job in jobs:
            self._settle(job, batch, retry_policy.after_timeout(batch.attempt(job), acknowledged_promptly=promptly))

    def _settle(self, job: Job, batch: _Batch, verdict: Isolation | Failure, cause: WorkerExit | str = "") -> None:
        """Carry out what the retry policy decided. The sender of a group isolates its members."""
        if job.members > 1:
            job.fail(SendAlone("a fault came while the group ran"))
        elif isinstance(verdict, Failure):
            error = self._error(verdict, cause, unread=batch.paused)
            if verdict is Failure.TIMED_OUT:
                _log.warning("%s", error, extra={"request_id": job.request_id})
            job.fail(error)
        elif not job.answer.done():
            self.queue.retry(job, verdict)

    def _error(self, failure: Failure, cause: WorkerExit | str, *, unread: bool = False) -> ServingError:
        label, limit = self.label, self._model.memory_limit
        match failure:
            case Failure.TIMED_OUT:
                what = "the caller left the stream unread" if unread else "the request ran"
                return DeadlineExceeded(f"{what} for longer than the timeout_s of {label}, {self._model.timeout_s:g} s")
            case Failure.OUT_OF_MEMORY:
                where = cause if isinstance(cause, str) else "for its tensors"
                allowed = f"the memory_limit of {label}, {sized(limit)}" if limit else f"{label} could get"
                return TooLarge(f"the request needs more memory {where} than {allowed}; send fewer or smaller rows")
            case Failure.STREAM_BROKEN:
                return Internal(f"the worker of {label} {cause} after the stream had begun; send the request again")
            case Failure.NOT_IDEMPOTENT if self.workers.loaded.metadata.stateful:
                return Internal(f"the worker of {label} {cause}, and the sequence's state was lost with it")
            case Failure.NOT_IDEMPOTENT:
                return Internal(
                    f"the worker of {label} {cause} while it ran the request, which may or may not have taken "
                    "effect; it was not run again, since one of its ops is not idempotent"
                )
            case Failure.CRASHES_WORKER:
                return Internal(f"the request crashes {label}: running it alone, the worker {cause}")

    def _kill_if_spent(self, worker: WorkerHandle, *, frozen: bool = False) -> None:
        """A dismissed worker may finish its other batches, unless the whole process is frozen."""
        if worker.dismissed and (frozen or all(batch.stuck for batch in self._running if batch.worker is worker)):
            worker.kill()

    def _close(self, job: Job, timer: asyncio.TimerHandle | None, answer: asyncio.Future[WireBuffers]) -> None:
        """Runs once for each job, however it ended."""
        del self.unanswered[job]
        if job.step:
            self.sequences.answered(job)
            self._dispatch_soon()
        if timer:
            timer.cancel()
        now = time.monotonic()
        if not answer.cancelled() and isinstance(answer.exception(), SendAlone):
            # Its members are counted when they come again.
            return
        code = code_of(answer, job.deadline, now)
        self._metrics.observe_requests(code, now - job.arrived_at, job.members)
        if job.caller.traceparent:
            trace_job(job, self._version, code, now)
        level = logging.WARNING if code == Internal.code else logging.DEBUG
        _log.log(level, "%s answered %s", self.label, code, extra={"request_id": job.request_id})
        if code in (Cancelled.code, DeadlineExceeded.code, Unavailable.code, Unauthenticated.code):
            self.queue.discard(job)
            for batch in self._running:
                if job in batch.jobs and all(other.answer.done() for other in batch.jobs):
                    batch.worker.send(Stop(batch.slot))
            self._dispatch()

    def _miss_deadline(self, job: Job) -> None:
        job.fail(DeadlineExceeded(f"the request's timeout passed before {self.label} answered"))

    def _expire(self) -> None:
        now, timeout_s = time.monotonic(), self._model.timeout_s
        # A batch that is past half of its time may be hanging, and then the load has not caused the waits.
        hanging = timeout_s / 2 < min((now - batch.moved_at for batch in self._running), default=0) < timeout_s
        if hanging or self.workers.waking:
            self._expiry_timer = self._loop.call_later(_PROMPT_S, self._expire)
            return
        self._expires_at = math.inf
        for job, error in self.queue.expire(now):
            job.fail(error)
        self._dispatch()


@functools.lru_cache(1024)
def _without_key(caller: Caller) -> Caller:
    """The calls of one caller then share one object, which a batch's message holds once."""
    return caller._replace(key_hash="", api_key="")


def _call_for(job: Job, now: float) -> Call:
    timeout_s = None if job.deadline is None else job.deadline - now
    stream = isinstance(job.answer, StreamedAnswer)
    caller = _without_key(job.caller) if job.caller.team or job.caller.traceparent else None
    return Call(sendable(job.request), job.request_id, timeout_s, now - job.arrived_at, stream, caller)

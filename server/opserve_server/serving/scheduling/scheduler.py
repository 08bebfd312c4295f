"""Feeds one version's requests to its workers, and answers each of them whatever the workers do."""

import asyncio
import functools
import logging
import time
from typing import Any

from opserve_protos.errors import DeadlineExceeded, Internal, ServingError, Unavailable
from opserve_protos.messages import Request, Response
from opserve_protos.tensors import byte_size
from opserve_protos.wording import shown, sized
from opserve_server.base.errors import without_folders
from opserve_server.base.worker_protocol import Done, Load, OutOfMemory, Outputs, Pause, Progress, Run, Stop
from opserve_server.runtime.batching.costs import MAX_BUNDLE, batch_size
from opserve_server.serving.metrics import VersionMetrics
from opserve_server.serving.scheduling.queue import Isolation, Job, Queue
from opserve_server.serving.scheduling.retry_policy import PROMPT_S, Blame, Bundle
from opserve_server.serving.scheduling.streamed_answer import Parts
from opserve_server.serving.workers.nodes import Places
from opserve_server.serving.workers.worker_group import WorkerGroup
from opserve_server.serving.workers.worker_handle import Worker

_log = logging.getLogger(__name__)
# How long a batch has to end once it is told to.
_STOP_S = 1.0
# A queue counts as the demand that would clear it in this time.
_CATCH_UP_S = 2.0
# What JSON can grow to as Python objects.
_BYTES_PER_JSON_BYTE = 24


class Pool:
    """Lives on the event loop. Cancel a request's future to drop the request."""

    def __init__(self, load: Load, version: str, places: Places, metrics: VersionMetrics) -> None:
        self._model, self._version, self._threads, self._metrics = load.model, version, load.threads, metrics
        self.label = f"model {shown(load.model.name)} version {version}"
        self.queue = Queue(load.model)
        self.crew = WorkerGroup(load, places, self.label, metrics, self)
        self._blame = Blame(load.model, self.label, self.queue)
        # In order of arrival.
        self.unanswered: dict[Job, None] = {}
        self._batches: dict[Worker, dict[int, Bundle]] = {}
        self._seconds_per_request: float | None = None
        self._loop = asyncio.get_running_loop()
        self._dispatch_due = False
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._gathering: asyncio.TimerHandle | None = None

    def submit(self, request: Request) -> asyncio.Future[Response]:
        """Raises a ServingError, or gives a future that may hold one: `Parts`, if the request streams."""
        size = sum(map(byte_size, request.inputs.values())) + _BYTES_PER_JSON_BYTE * request.parameter_bytes
        answer = Parts(self._pause) if request.stream else self._loop.create_future()
        job = Job(request, answer, size, time.monotonic())
        if job.size > (self._model.memory_limit or job.size):
            raise self._blame.too_large(f"for its {sized(job.size)} of tensors")
        self.queue.admit(job)
        self.unanswered[job] = None
        timer = None
        if request.deadline is not None:
            timer = self._loop.call_later(request.deadline - job.arrived_at, self._miss_deadline, job)
        job.answer.add_done_callback(functools.partial(self._close, job, timer))
        # Not at once, so that requests which came in one message can leave in one batch.
        if not self._dispatch_due:
            self._dispatch_due = True
            self._loop.call_soon(self._dispatch)
        return job.answer

    def fail_all(self, error: ServingError) -> None:
        for job in self.unanswered:
            job.fail(error)

    def demand(self) -> float:
        """How many places' worth of work it has."""
        lanes = sum(len(running) / (worker.loaded.slots or self._threads) for worker, running in self._batches.items())
        if not self.crew.workers:
            return lanes
        waiting_s = len(self.queue) * (self._seconds_per_request or _CATCH_UP_S)
        return lanes + min(waiting_s / _CATCH_UP_S, len(self.queue)) / (self.crew.loaded.slots or self._threads)

    def is_busy(self, worker: Worker) -> bool:
        return bool(self._batches.get(worker))

    def on_change(self) -> None:
        if fault := self.crew.fault:
            self.fail_all(Unavailable(f"model {shown(self._model.name)} failed: {without_folders(fault)}"))
        self._dispatch()

    def on_message(self, worker: Worker, message: Any) -> None:
        batch = self._batches.get(worker, {}).get(message.lane)
        if batch is None:
            return
        if batch.overdue:
            self._blame.settle_overdue(batch)
            self._dispatch()
        if isinstance(message, Done):
            self._finish(batch, message)
        elif isinstance(message, Progress) and not batch.overdue:
            self._advance(batch, message)

    def on_exit(self, worker: Worker, how: str) -> bool:
        batches = list(self._batches.get(worker, {}).values())
        for batch in batches:
            self._free(batch)
            for job in batch.jobs:
                self._blame.settle_death(job, batch, how)
        self._batches.pop(worker, None)
        self.queue.excuse_waits(time.monotonic())
        self._dispatch()
        return bool(batches)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self.queue:
            chosen, most_idle, idle = None, 0, 0
            for worker in self.crew.workers:
                idle += (lanes := self._idle_lanes(worker))
                if lanes > most_idle:
                    chosen, most_idle = worker, lanes
            if not chosen:
                break
            most = self._batch_size(chosen, idle)
            if not most:
                break
            if jobs := [job for job in self.queue.take(most) if not job.answer.done()]:
                self._start(chosen, jobs)
        if self._expiry_timer is None and (expiry := self.queue.next_expiry()) is not None:
            self._expiry_timer = self._loop.call_later(expiry - time.monotonic(), self._expire)

    def _idle_lanes(self, worker: Worker) -> int:
        """How many batches it could start now, with the request that is first in the queue."""
        running, cores = self._batches.get(worker), worker.place.cores
        if not running:
            return worker.loaded.slots or cores.idle or 1
        if self.queue.first().company is Isolation.NOTHING or any(
            job.company is Isolation.NOTHING for job in next(iter(running.values())).jobs[:1]
        ):
            return 0
        if worker.loaded.slots:
            return worker.loaded.slots - len(running)
        if not cores.idle:
            cores.call_when_idle(self._dispatch)
        return cores.idle

    def _batch_size(self, worker: Worker, idle: int) -> int:
        """0 if the requests are to wait for company."""
        model, waiting = self._model, len(self.queue)
        # A request that cannot be run again must not share the fate of a batch.
        if not worker.loaded.idempotent or worker.loaded.streams or worker.loaded.slots or not model.batching:
            return 1
        if not model.max_wait_ms or not worker.loaded.merges_callers:
            return batch_size(waiting, idle, self._seconds_per_request)
        # Waiting for company must not be what overloads the queue.
        full = min(model.max_batch_size or MAX_BUNDLE, model.max_queue_size)
        wait_s = min(model.max_wait_ms / 1000, model.max_queue_wait_s / 2)
        left_s = self.queue.first().arrived_at + wait_s - time.monotonic()
        if left_s <= 0 or self.queue.holds(full, worker.loaded.inputs):
            return full
        if self._gathering:
            self._gathering.cancel()
        self._gathering = self._loop.call_later(left_s, self._dispatch)
        return 0

    def _start(self, worker: Worker, jobs: list[Job]) -> None:
        running, cores = self._batches.setdefault(worker, {}), worker.place.cores
        for other in running.values():
            other.solitary = False
        slots, now = worker.loaded.slots, time.monotonic()
        # Requests in slots share their op's threads, so together they count as one.
        cores.busy += not (slots and running)
        lane = next(lane for lane in range(slots or cores.count) if lane not in running)
        batch = running[lane] = Bundle(worker, lane, jobs, now, now, len(jobs) == 1 and not running)
        batch.timer = self._loop.call_later(self._model.timeout_s, self._time_out, batch)
        wide = 2 * (cores.busy + len(self.queue) // len(self.crew.workers) + len(jobs) - 1) <= cores.count
        worker.send(Run(lane, [job.request for job in jobs], wide, now), None if slots else lane)

    def _advance(self, batch: Bundle, progress: Progress) -> None:
        batch.moved_at = time.monotonic()
        for job in batch.jobs:
            if progress.part is not None and isinstance(job.answer, Parts) and not job.answer.done():
                batch.begun = True
                job.answer.add(self._response(job, progress.part))

    def _response(self, job: Job, outputs: Outputs) -> Response:
        return Response(self._model.name, self._version, outputs, job.request.request_id, {}, outputs.truncated_rows)

    def _pause(self, answer: asyncio.Future[Response], on: bool) -> None:
        for running in self._batches.values():
            for batch in running.values():
                if any(job.answer is answer for job in batch.jobs):
                    batch.paused = on
                    batch.worker.send(Pause(batch.lane, on))

    def _free(self, batch: Bundle) -> None:
        running = self._batches[batch.worker]
        del running[batch.lane]
        if batch.timer:
            batch.timer.cancel()
        if not (batch.worker.loaded.slots and running):
            batch.worker.place.cores.release()

    def _finish(self, batch: Bundle, done: Done) -> None:
        self._free(batch)
        steps = dict(zip((step.name for step in batch.worker.loaded.pipeline), done.step_seconds, strict=True))
        if batch.jobs:
            seconds = sum(done.step_seconds) / len(batch.jobs)
            self._seconds_per_request = (seconds + 3 * (self._seconds_per_request or seconds)) / 4
            self._metrics.observe_batch(steps, len(batch.jobs), done.batch_rows)
        for job, outcome in zip(batch.jobs, done.outcomes, strict=False):
            waited_s = batch.started_at - job.arrived_at
            self._metrics.queue_seconds.observe(waited_s)
            if isinstance(outcome, OutOfMemory):
                self._blame.settle_shortage(job, batch, outcome.message)
            elif isinstance(outcome, ServingError):
                job.fail(outcome)
            elif not job.answer.done():
                response = self._response(job, outcome)
                if job.request.timings:
                    response.timings_ms = {name: 1000 * took for name, took in {"queue": waited_s, **steps}.items()}
                job.answer.set_result(response)
        self._kill_if_spent(batch.worker)
        self._dispatch()

    def _close(self, job: Job, timer: asyncio.TimerHandle | None, answer: asyncio.Future[Response]) -> None:
        """Runs once for each job, however it ended."""
        del self.unanswered[job]
        if timer:
            timer.cancel()
        code = _code_of(job)
        self._metrics.observe_request(code, time.monotonic() - job.arrived_at)
        level = logging.WARNING if code == Internal.code else logging.DEBUG
        _log.log(level, "%s answered %s", self.label, code, extra={"request_id": job.request.request_id})
        if code in ("CANCELLED", DeadlineExceeded.code, Unavailable.code):
            self.queue.discard(job)
            for running in self._batches.values():
                for batch in running.values():
                    if job in batch.jobs and all(other.answer.done() for other in batch.jobs):
                        batch.worker.send(Stop(batch.lane))
            self._dispatch()

    def _miss_deadline(self, job: Job) -> None:
        job.fail(DeadlineExceeded(f"the request's timeout passed before {self.label} answered"))

    def _expire(self) -> None:
        self._expiry_timer, now, timeout_s = None, time.monotonic(), self._model.timeout_s
        # A run that is past half its time may be hanging, and then the waits are not the load's doing.
        ages = [now - batch.moved_at for running in self._batches.values() for batch in running.values()]
        if ages and min(ages) > timeout_s / 2 and min(ages) < timeout_s:
            self._expiry_timer = self._loop.call_later(PROMPT_S, self._expire)
            return
        for job, error in self.queue.expire(now):
            job.fail(error)
        self._dispatch()

    def _time_out(self, batch: Bundle) -> None:
        """Blame waits for the worker's reply: if it cannot reply, another request may be holding it up."""
        if (left_s := batch.moved_at + self._model.timeout_s - time.monotonic()) > 0:
            batch.timer = self._loop.call_later(left_s, self._time_out, batch)
            return
        batch.overdue = True
        batch.timer = self._loop.call_later(_STOP_S, self._give_up_on, batch)
        batch.worker.send(Stop(batch.lane))
        self.queue.excuse_waits(time.monotonic())

    def _give_up_on(self, batch: Bundle) -> None:
        batch.stuck = True
        self.crew.dismiss(batch.worker)
        if batch.jobs:
            # The whole process is frozen, so its other batches will not end either.
            batch.worker.kill()
        self._kill_if_spent(batch.worker)

    def _kill_if_spent(self, worker: Worker) -> None:
        if worker.dismissed and all(batch.stuck for batch in self._batches[worker].values()):
            worker.kill()


def _code_of(job: Job) -> str:
    if not job.answer.cancelled():
        return getattr(job.answer.exception(), "code", "OK")
    # A caller whose deadline passes hangs up at about the moment when we would have answered.
    deadline = job.request.deadline
    return DeadlineExceeded.code if deadline is not None and deadline < time.monotonic() + 0.05 else "CANCELLED"

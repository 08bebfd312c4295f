"""The requests that wait for one version, within its bounds. The queue reads no clock."""

import asyncio
import math
from collections import OrderedDict
from dataclasses import dataclass

from opserve_protos.errors import Overloaded, SendAlone, ServingError
from opserve_protos.tensors import WireBuffers
from opserve_protos.wording import counted, shown, sized
from opserve_server.base.config.schema import ModelConfig
from opserve_server.serving.scheduling.retry_policy import Isolation

MAX_BATCH_REQUESTS = 256
# A batch is held whole in the worker's memory.
_MAX_BATCH_BYTES = 8 * 2**20
# Requests in a batch are answered together, so it should not last much longer than this.
_BATCH_S = 0.1
# Less work than this is not worth waking a second thread for.
_SHARED_FROM_S = 0.002
# Enough for one request that hangs in a batch, and then alone.
_MAX_RESTARTED_WAITS = 6


@dataclass(eq=False, slots=True)
class Job:
    """One PredictRequest, from its admission to its answer. It may stand for a group of callers' requests."""

    request: WireBuffers
    request_id: str
    # Gives a serialized PredictResponse. Cancel it to drop the request.
    answer: asyncio.Future[WireBuffers]
    arrived_at: float
    deadline: float | None = None
    # About how much memory it takes once it is decoded.
    size: int = 0
    rows: int = 0
    # How many callers' requests it holds. Bounds and metrics count each of them.
    members: int = 1
    isolation: Isolation = Isolation.NONE
    # How many workers have exited while running it.
    exits: int = 0
    restarted_waits: int = 0
    # How long its batch took in the pipeline.
    run_s: float = 0.0

    def fail(self, error: ServingError) -> None:
        if not self.answer.done():
            self.answer.set_exception(type(error)(error.message))


def batch_size(waiting: int, free_slots: int, seconds_per_request: float | None) -> int:
    """How many of the waiting requests the next free slot takes."""
    if seconds_per_request is None:
        return 1
    share = waiting if waiting * seconds_per_request < _SHARED_FROM_S else math.ceil(waiting / free_slots)
    return max(1, min(share, int(_BATCH_S / max(seconds_per_request, 1e-9)), MAX_BATCH_REQUESTS))


def is_backlog(waiting: int, seconds_per_request: float | None) -> bool:
    """Whether a whole batch of quick requests is waiting, so that waiting longer would not make it any better."""
    seconds = seconds_per_request or math.inf
    return seconds <= _BATCH_S / 2 and (waiting * seconds >= _BATCH_S or waiting >= MAX_BATCH_REQUESTS)


class Queue:
    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        # Each job, with when its wait began and how many requests had been taken by then.
        self._waiting: OrderedDict[Job, tuple[float, int]] = OrderedDict()
        self._retries: OrderedDict[Job, None] = OrderedDict()
        self._requests = self._rows = self._taken = self.bytes = 0
        # How many requests the model got through in the longest wait allowed, once a wait has run out.
        self._served_in_time: int | None = None

    def __len__(self) -> int:
        """In callers' requests."""
        return self._requests + len(self._retries)

    def admit(self, job: Job) -> None:
        """Raises Overloaded, or SendAlone for a group that fits only in part. An empty queue takes any one request."""
        model, length = self._model, self._requests
        if not length:
            self._served_in_time = None
        elif length >= model.max_queue_size:
            raise self._full(f"{counted(length, 'request')} waiting (max_queue_size)")
        elif self.bytes + job.size // job.members > model.max_queue_bytes:
            raise self._full(f"{sized(self.bytes)} waiting, of {sized(model.max_queue_bytes)} (max_queue_bytes)")
        elif self._served_in_time is not None and length >= self._served_in_time:
            raise self._full(f"more waiting than it can run in {model.max_queue_wait_s:g} s (max_queue_wait_s)")
        most = min(model.max_queue_size, self._served_in_time or model.max_queue_size)
        if job.members > 1 and (length + job.members > most or self.bytes + job.size > model.max_queue_bytes):
            raise SendAlone("the queue has room for only a part of the group")
        self._waiting[job] = job.arrived_at, self._taken
        self._count(job, 1)

    def retry(self, job: Job, isolation: Isolation) -> None:
        """It goes first, and no bound applies, since it has been accepted."""
        job.isolation = max(job.isolation, isolation)
        self._retries[job] = None

    def discard(self, job: Job) -> None:
        if self._waiting.pop(job, None):
            self._count(job, -1)
        self._retries.pop(job, None)

    def first(self) -> Job:
        return next(iter(self._retries or self._waiting))

    def fills_a_batch(self, rows: int) -> bool:
        """Whether this many rows are waiting, or as many bytes as a batch or half of the queue can hold."""
        most_bytes = min(_MAX_BATCH_BYTES, self._model.max_queue_bytes / 2)
        return bool(self._retries) or self._rows >= rows or self.bytes >= most_bytes

    def take(self, most: int) -> list[Job]:
        """The next batch: one request that runs again, or jobs until they hold `most` requests."""
        if self._retries:
            return [self._retries.popitem(last=False)[0]]
        jobs: list[Job] = []
        requests = size = 0
        for job in self._waiting:
            if jobs and (requests >= most or size + job.size > _MAX_BATCH_BYTES):
                break
            jobs.append(job)
            requests, size = requests + job.members, size + job.size
        for job in jobs:
            self.discard(job)
        self._taken += requests
        return jobs

    def next_expiry(self) -> float | None:
        return next(iter(self._waiting.values()))[0] + self._model.max_queue_wait_s if self._waiting else None

    def expire(self, now: float) -> list[tuple[Job, Overloaded]]:
        """Remove the requests that have waited too long."""
        expired = []
        while (expiry := self.next_expiry()) is not None and expiry <= now:
            job, (_, taken_before) = next(iter(self._waiting.items()))
            self._served_in_time = max(self._taken - taken_before, 1)
            self.discard(job)
            expired.append((job, self._full(f"kept the request waiting for {now - job.arrived_at:.1f} s")))
        return expired

    def restart_waits(self, now: float) -> None:
        """A fault caused the waits so far, so they say nothing about the load."""
        self._served_in_time = None
        for job in self._waiting:
            # One fault can be reported twice in a moment: as a timeout, and as its worker's exit.
            if job.restarted_waits < _MAX_RESTARTED_WAITS:
                job.restarted_waits, self._waiting[job] = job.restarted_waits + 1, (now, self._taken)

    def _count(self, job: Job, sign: int) -> None:
        self._requests += sign * job.members
        self._rows += sign * max(job.rows, 1)
        self.bytes += sign * job.size

    def _full(self, how: str) -> Overloaded:
        return Overloaded(f"model {shown(self._model.name)} is overloaded: it has {how}; try again later")

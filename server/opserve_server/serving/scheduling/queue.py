"""The requests that wait for one version, within its bounds. It reads no clock."""

import asyncio
import enum
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from opserve_protos.errors import Overloaded, ServingError
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import counted, shown, sized
from opserve_server.base.config.schema import ModelConfig

# A batch is held whole in the worker's memory.
_MAX_BUNDLE_BYTES = 8 * 2**20
# Enough for one request that hangs in a batch, and then alone.
_MAX_EXCUSES = 6


class Isolation(enum.IntEnum):
    """What a request may share. One that is run again is kept apart, so that a second fault is its own."""

    BUNDLE = enum.auto()
    WORKER = enum.auto()
    NOTHING = enum.auto()


@dataclass(eq=False, slots=True)
class Job:
    request: Request
    answer: asyncio.Future[Response]
    size: int
    arrived_at: float
    company: Isolation = Isolation.BUNDLE
    # How many workers have died while running it.
    deaths: int = 0
    # How often its wait has begun anew.
    excuses: int = 0

    def fail(self, error: ServingError) -> None:
        if not self.answer.done():
            self.answer.set_exception(type(error)(error.message))


class Queue:
    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        # Each job, with when its wait began and how many jobs had been taken by then.
        self._waiting: OrderedDict[Job, tuple[float, int]] = OrderedDict()
        self._reruns: OrderedDict[Job, None] = OrderedDict()
        self._taken = 0
        self.bytes = 0
        # How many requests the model got through in the longest wait allowed, once a wait has run out.
        self._served_in_time: int | None = None

    def __len__(self) -> int:
        return len(self._waiting) + len(self._reruns)

    def admit(self, job: Job) -> None:
        """Raises Overloaded. An empty queue takes any one request."""
        model, length = self._model, len(self._waiting)
        if not length:
            self._served_in_time = None
        elif length >= model.max_queue_size:
            raise self._full(f"{counted(length, 'request')} waiting (max_queue_size)")
        elif self.bytes + job.size > model.max_queue_bytes:
            raise self._full(f"{sized(self.bytes)} waiting, of {sized(model.max_queue_bytes)} (max_queue_bytes)")
        elif self._served_in_time is not None and length >= self._served_in_time:
            raise self._full(f"more waiting than it can run in {model.max_queue_wait_s:g} s (max_queue_wait_s)")
        self._waiting[job] = job.arrived_at, self._taken
        self.bytes += job.size

    def rerun(self, job: Job, company: Isolation) -> None:
        """It goes first, and no bound applies: it has been accepted."""
        job.company = max(job.company, company)
        self._reruns[job] = None

    def discard(self, job: Job) -> None:
        if self._waiting.pop(job, None):
            self.bytes -= job.size
        self._reruns.pop(job, None)

    def first(self) -> Job:
        return next(iter(self._reruns or self._waiting))

    def holds(self, rows: int, inputs: Mapping[str, TensorSpec]) -> bool:
        """Whether this many rows are waiting, or as much as a batch or half the queue can take."""
        if self._reruns or self.bytes >= min(_MAX_BUNDLE_BYTES, self._model.max_queue_bytes / 2):
            return True
        for job in self._waiting:
            batched = (
                array for name, array in job.request.inputs.items() if name in inputs and inputs[name].batch_axis
            )
            rows -= max(len(next(batched, ())), 1)
            if rows <= 0:
                return True
        return False

    def take(self, most: int) -> list[Job]:
        """The next batch: one request that is run again, or up to `most` others."""
        if self._reruns:
            return [self._reruns.popitem(last=False)[0]]
        jobs: list[Job] = []
        size = 0
        for job in self._waiting:
            if jobs and (len(jobs) == most or size + job.size > _MAX_BUNDLE_BYTES):
                break
            jobs.append(job)
            size += job.size
        for job in jobs:
            del self._waiting[job]
        self.bytes -= size
        self._taken += len(jobs)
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

    def excuse_waits(self, now: float) -> None:
        """The waits so far were a fault's doing, and not the load's."""
        self._served_in_time = None
        for job in self._waiting:
            # One fault can be reported twice in a moment: as a timeout, and as its worker's end.
            if job.excuses < _MAX_EXCUSES:
                job.excuses, self._waiting[job] = job.excuses + 1, (now, self._taken)

    def _full(self, how: str) -> Overloaded:
        return Overloaded(f"model {shown(self._model.name)} is overloaded: it has {how}; try again later")

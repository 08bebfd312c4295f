"""The requests that wait for one version, within its bounds. The queue reads no clock."""

import asyncio
import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from opserve_protos.callers import CALLER, Caller
from opserve_protos.errors import Cancelled, DeadlineExceeded, Overloaded, SendAlone, ServingError
from opserve_protos.messages import SequenceStep
from opserve_protos.metadata import Step
from opserve_protos.tensors import WireBuffers
from opserve_protos.wording import counted, shown, sized
from opserve_server.base.config.schema import ModelConfig, QueuePolicy
from opserve_server.serving.scheduling.retry_policy import Isolation
from opserve_server.serving.workers.worker_handle import WorkerHandle

MAX_BATCH_REQUESTS = 256
# A batch is held whole in the worker's memory.
_MAX_BATCH_BYTES = 8 * 2**20
# Requests in a batch are answered together, so it should not last much longer than this.
_BATCH_S = 0.1
# Less work than this is not worth waking a second thread for.
_SHARED_FROM_S = 0.002
# Enough for one request that hangs in a batch, and then alone.
_MAX_RESTARTED_WAITS = 6
_NO_POLICY = QueuePolicy()
# A caller whose deadline passes hangs up at about the moment when the server would have answered.
_DEADLINE_SLACK_S = 0.05


def code_of(answer: asyncio.Future[WireBuffers], deadline: float | None, now: float) -> str:
    """How a request ended, for the metrics."""
    if not answer.cancelled():
        return getattr(answer.exception(), "code", "OK")
    return DeadlineExceeded.code if deadline is not None and now >= deadline - _DEADLINE_SLACK_S else Cancelled.code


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
    # As its caller gave it: 1 is the highest, and 0 is the model's default.
    priority: int = 0
    step: SequenceStep | None = None
    # The only worker that may run it, if that matters.
    worker: WorkerHandle | None = None
    # The queue sets it: its priority's level, and whether it has waited so long that the others of that level go first.
    rank: tuple[int, bool] = (0, False)
    isolation: Isolation = Isolation.NONE
    # How many workers have exited while running it.
    exits: int = 0
    restarted_waits: int = 0
    # How long its batch took in the pipeline.
    run_s: float = 0.0
    caller: Caller = field(default_factory=CALLER.get)
    # For its spans: when its latest run began, the seconds in each step, and the one that failed.
    started_at: float = 0.0
    steps: Sequence[tuple[Step, float]] = ()
    failed_step: str = ""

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
    """Its line is in order of priority, and then of arrival. A job that is held counts, but is not in line yet."""

    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self._policies = {policy.level: policy for policy in model.queue_policies}
        self._default_level = min(model.default_priority_level or model.priority_levels, model.priority_levels)
        # By rank, in order: each job, with when its wait began and how many requests had been taken by then.
        self._lanes: dict[tuple[int, bool], OrderedDict[Job, tuple[float, int]]] = {}
        self._held: set[Job] = set()
        self._retries: OrderedDict[Job, None] = OrderedDict()
        self._by_level: dict[int, int] = {}
        self._requests = self._rows = self._taken = self.bytes = 0
        # How many requests the model got through in the longest wait allowed, once a wait has run out.
        self._served_in_time: int | None = None

    def __len__(self) -> int:
        """In callers' requests."""
        return self._requests + len(self._retries)

    @property
    def in_line(self) -> int:
        return self._requests + len(self._retries) - len(self._held)

    def displace(self, job: Job) -> list[tuple[Job, Overloaded]]:
        """If the queue is full, make room for `job` by removing the newest requests of a lower priority."""
        model, displaced = self._model, []
        while self._requests >= model.max_queue_size or self.bytes + job.size > model.max_queue_bytes:
            if not self._lanes or (last := max(self._lanes))[0] <= self._level(job):
                break
            self.discard(other := next(reversed(self._lanes[last])))
            displaced.append((other, self._full("given the request's place to one of a higher priority")))
        return displaced

    def admit(self, job: Job, *, held: bool = False) -> None:
        """Raises Overloaded, or SendAlone for a group that fits only in part. An empty queue takes any one request."""
        model, length, level = self._model, self._requests, self._level(job)
        if not length:
            self._served_in_time = None
        room = model.max_queue_size - length
        if room <= 0:
            raise self._full(f"{counted(length, 'request')} waiting (max_queue_size)")
        if self._served_in_time is not None:
            ahead = sum(count for other, count in self._by_level.items() if other <= level)
            if (room := min(room, self._served_in_time - ahead)) <= 0:
                raise self._full(f"more waiting than it can run in {model.max_queue_wait_s:g} s (max_queue_wait_s)")
        most = self._policy(level).max_queue_size
        if most and (room := min(room, most - self._by_level.get(level, 0))) <= 0:
            raise self._full(f"{counted(most, 'request')} of priority {level} waiting (max_queue_size)")
        if length and self.bytes + job.size // job.members > model.max_queue_bytes:
            raise self._full(f"{sized(self.bytes)} waiting, of {sized(model.max_queue_bytes)} (max_queue_bytes)")
        if job.members > 1 and (job.members > room or self.bytes + job.size > model.max_queue_bytes):
            raise SendAlone("the queue has room for only a part of the group")
        job.rank = level, False
        self._count(job, 1)
        if held:
            self._held.add(job)
        else:
            self._line_up(job, (job.arrived_at, self._taken))

    def let_in(self, job: Job, now: float) -> None:
        """If the job is held, it joins the line, and its wait begins."""
        if job in self._held:
            self._held.remove(job)
            self._line_up(job, (now, self._taken))

    def retry(self, job: Job, isolation: Isolation) -> None:
        """It goes first, and no bound applies, since it has been accepted."""
        job.isolation = max(job.isolation, isolation)
        self._retries[job] = None

    def discard(self, job: Job) -> None:
        if self._leave_line(job) or job in self._held:
            self._held.discard(job)
            self._count(job, -1)
        self._retries.pop(job, None)

    def first(self, worker: WorkerHandle | None = None) -> Job | None:
        """The job that `worker` would run next."""
        if self._retries:
            return next(iter(self._retries))
        for lane in self._lanes.values():
            for job in lane:
                if job.worker is None or job.worker is worker:
                    return job
        return None

    def fills_a_batch(self, rows: int) -> bool:
        """Whether this many rows are waiting, or as many bytes as a batch or half of the queue can hold."""
        most_bytes = min(_MAX_BATCH_BYTES, self._model.max_queue_bytes / 2)
        return bool(self._retries) or self._rows >= rows or self.bytes >= most_bytes

    def take(self, most: int, worker: WorkerHandle | None = None) -> list[Job]:
        """The next batch: one request that runs again, or jobs until they hold `most` requests."""
        if self._retries:
            return [self._retries.popitem(last=False)[0]]
        jobs: list[Job] = []
        requests = size = 0
        for job in itertools.chain.from_iterable(self._lanes.values()):
            if job.worker is not None and job.worker is not worker:
                continue
            if jobs and (requests >= most or size + job.size > _MAX_BATCH_BYTES):
                break
            jobs.append(job)
            requests, size = requests + job.members, size + job.size
        for job in jobs:
            self._leave_line(job)
            self._count(job, -1)
        self._taken += requests
        return jobs

    def next_expiry(self) -> float | None:
        return min(map(self._expiry, self._lanes)) if self._lanes else None

    def expire(self, now: float) -> list[tuple[Job, Overloaded]]:
        """Remove the requests that have waited too long, or delay them if their policy says so."""
        expired = []
        while self._lanes and self._expiry(rank := min(self._lanes, key=self._expiry)) <= now:
            (job, wait), (level, delayed) = next(iter(self._lanes[rank].items())), rank
            policy = self._policy(level)
            if policy.timeout_s and policy.timeout_action == "delay" and not delayed:
                self._leave_line(job)
                job.rank = level, True
                self._line_up(job, wait)
                continue
            if delayed or not policy.timeout_s:
                self._served_in_time = max(self._taken - wait[1], 1)
            self.discard(job)
            expired.append((job, self._full(f"kept the request waiting for {now - job.arrived_at:.1f} s")))
        return expired

    def restart_waits(self, now: float) -> None:
        """A fault caused the waits so far, so they say nothing about the load."""
        self._served_in_time = None
        for lane in self._lanes.values():
            for job in lane:
                # One fault can be reported twice in a moment: as a timeout, and as its worker's exit.
                if job.restarted_waits < _MAX_RESTARTED_WAITS:
                    job.restarted_waits, lane[job] = job.restarted_waits + 1, (now, self._taken)

    def _level(self, job: Job) -> int:
        return job.priority if 0 < job.priority <= self._model.priority_levels else self._default_level

    def _policy(self, level: int) -> QueuePolicy:
        return self._policies.get(level) or self._policies.get(None) or _NO_POLICY

    def _line_up(self, job: Job, wait: tuple[float, int]) -> None:
        if job.rank not in self._lanes:
            self._lanes[job.rank] = OrderedDict()
            if len(self._lanes) > 1:
                self._lanes = dict(sorted(self._lanes.items()))
        self._lanes[job.rank][job] = wait

    def _leave_line(self, job: Job) -> bool:
        if not (lane := self._lanes.get(job.rank)) or not lane.pop(job, None):
            return False
        if not lane:
            del self._lanes[job.rank]
        return True

    def _expiry(self, rank: tuple[int, bool]) -> float:
        """When the wait of a lane's oldest job runs out."""
        (level, delayed), (began, _) = rank, next(iter(self._lanes[rank].values()))
        return began + ((not delayed and self._policy(level).timeout_s) or self._model.max_queue_wait_s)

    def _count(self, job: Job, sign: int) -> None:
        self._requests += sign * job.members
        self._rows += sign * (job.rows or 1)
        self.bytes += sign * job.size
        if count := self._by_level.pop(level := job.rank[0], 0) + sign * job.members:
            self._by_level[level] = count

    def _full(self, how: str) -> Overloaded:
        return Overloaded(f"model {shown(self._model.name)} is overloaded: it has {how}; try again later")

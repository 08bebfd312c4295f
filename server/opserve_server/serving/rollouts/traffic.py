"""Splits a model's requests between its stable version and its canary, and copies some to the canary as shadows."""

import asyncio
import contextlib
import functools
import hashlib
import math
import random
import time
from collections.abc import Callable

from opserve_protos.callers import Caller
from opserve_protos.dtypes import Array
from opserve_protos.errors import Overloaded, SendAlone, ServingError
from opserve_protos.messages import Response
from opserve_protos.metadata import CanaryReport
from opserve_protos.tensors import WireBuffers, size_of
from opserve_protos.v1.inference_pb2 import PredictRequest, PredictResponse
from opserve_server.base.config.schema import ModelConfig
from opserve_server.serving.rollouts.comparison import Comparison, Side, bound_passed, distance
from opserve_server.serving.scheduling.queue import Job
from opserve_server.serving.scheduling.scheduler import Scheduler
from opserve_server.serving.scheduling.streamed_answer import StreamedAnswer
from opserve_server.serving.validation import check_request

# Passing on and comparing more than this would take the event loop from live requests.
_MAX_SHADOW_BYTES = 4 * 2**20
# A verdict costs two medians, so answers that are neither errors nor shadows share one.
_JUDGE_EVERY = 10


def in_canary_share(routing_key: str, salt: str, percent: float) -> bool:
    """A key that is in the share stays in it as the share grows, on every server."""
    if not routing_key:
        return 100 * random.random() < percent
    digest = hashlib.blake2b(f"{salt}\0{routing_key}".encode(), digest_size=4).digest()
    return 100 * int.from_bytes(digest) / 2**32 < percent


class Shadows:
    """The shadow requests that are running, over all models. Each gives way to live requests."""

    def __init__(self) -> None:
        self.running: dict[Scheduler, Job] = {}

    def give_way(self, live: Scheduler) -> None:
        """Call it before a live request is queued."""
        for scheduler, job in self.running.items():
            if scheduler is live or _idle_cores(scheduler) <= len(live.queue):
                job.answer.cancel()

    def start(self, scheduler: Scheduler, job: Job) -> bool:
        """Only on a worker that has nothing to do, and a core that nothing needs."""
        workers = scheduler.workers.in_service
        if scheduler in self.running or scheduler.unanswered or any(worker.busy_slots for worker in workers):
            return False
        if not _idle_cores(scheduler):
            return False
        scheduler.submit(job)
        self.running[scheduler] = job
        job.answer.add_done_callback(lambda _: self.running.pop(scheduler))
        return True


def _idle_cores(scheduler: Scheduler) -> int:
    return min((worker.node.cores.idle for worker in scheduler.workers.in_service), default=0)


class Traffic:
    """Lasts for as long as these two loads are the stable version and the canary."""

    def __init__(
        self,
        stable: Scheduler,
        canary: Scheduler,
        settings: ModelConfig,
        shadows: Shadows,
        withdraw: Callable[["Traffic", str], None],
    ) -> None:
        self.stable, self.canary = stable, canary
        self.canary_percent = self.shadow_percent = 0.0
        self._settings, self._shadows, self._withdraw = settings, shadows, withdraw
        self._comparison = Comparison()
        self._unjudged = 0

    def report(self) -> CanaryReport:
        return self._comparison.report(self.canary_percent, self.shadow_percent)

    def submit(self, job: Job, header: PredictRequest) -> None:
        """For a live request that names no version, and suits the stable one. Raises a ServingError."""
        if self._goes_to_canary(header, job.caller.routing_key):
            self._shadows.give_way(self.canary)
            # A canary that is overloaded leaves the request to the stable version.
            with contextlib.suppress(Overloaded):
                self.canary.submit(job)
                job.answer.add_done_callback(lambda _: self._observe(self._comparison.canary, job))
                return
        self._shadows.give_way(self.stable)
        self.stable.submit(job)
        job.answer.add_done_callback(lambda _: self._after_stable(job, header))

    def _goes_to_canary(self, header: PredictRequest, routing_key: str) -> bool:
        workers = self.canary.workers
        if workers.fault:
            self._withdraw(self, workers.fault)
            return False
        # Nobody waits for a canary's worker to come back from a crash.
        present = bool(workers.in_service) or workers.asleep or workers.waking
        chosen = in_canary_share(routing_key, self.canary.label, self.canary_percent)
        return present and chosen and self._suits_canary(header)

    def _suits_canary(self, header: PredictRequest) -> bool:
        """Its settings may be stricter, and it may take no groups."""
        header.signature_id = ""
        try:
            check_request(header, self.canary.workers.loaded.metadata, self._settings)
        except ServingError:
            return False
        return True

    def _observe(self, side: Side, job: Job, *, spoilt: bool = False) -> bool:
        """Whether it was answered. Time in the queue is left out, since the two versions get different loads."""
        if job.answer.cancelled():
            # A caller that gave up at its deadline waited in vain. Any other says nothing about the version.
            if job.deadline is None or time.monotonic() < job.deadline - 0.05:
                return False
        elif isinstance(job.answer.exception(), SendAlone | Overloaded):
            # Nor does a request that never ran, for want of memory or of a turn.
            return False
        failed = spoilt or job.answer.cancelled() or job.answer.exception() is not None
        side.observe(None if failed else job.run_s)
        if side is self._comparison.canary:
            self._unjudged += _JUDGE_EVERY if failed else 1
            if self._unjudged >= _JUDGE_EVERY:
                self._unjudged = 0
                if why := bound_passed(self.report(), self._settings):
                    self._withdraw(self, why)
        return not failed

    def _after_stable(self, live: Job, header: PredictRequest) -> None:
        """A shadow starts only now that the caller has its answer, and only for a request that may run twice."""
        if not self._observe(self._comparison.stable, live):
            return
        if 100 * random.random() >= self.shadow_percent or isinstance(live.answer, StreamedAnswer):
            return
        workers = (*self.stable.workers.in_service, *self.canary.workers.in_service)
        idempotent = all(worker.idempotent for worker in workers)
        if not (idempotent and self._suits_canary(header)):
            return
        shadow = Job(live.request, live.request_id, asyncio.Future(), time.monotonic(), None, live.size, live.rows)
        shadow.caller = Caller(live.caller.team)
        shadow.answer.add_done_callback(functools.partial(self._compare, shadow, live.answer.result()))
        small = live.size + size_of(live.answer.result()) <= _MAX_SHADOW_BYTES
        try:
            if not (small and self._shadows.start(self.canary, shadow)):
                shadow.answer.cancel()
        except ServingError as error:
            shadow.fail(error)

    def _compare(self, shadow: Job, expected: WireBuffers, answer: asyncio.Future[WireBuffers]) -> None:
        gap = 0.0
        if answer.cancelled():
            self._comparison.dropped_shadows += 1
        elif not answer.exception():
            small = size_of(answer.result()) <= _MAX_SHADOW_BYTES
            gap = distance(*map(_outputs, (expected, answer.result()))) if small else 1
            if not math.isnan(gap):
                self._comparison.distances.append(gap)
        self._observe(self._comparison.canary, shadow, spoilt=math.isnan(gap))


def _outputs(reply: WireBuffers) -> dict[str, Array]:
    return Response.from_proto(PredictResponse.FromString(b"".join(reply))).outputs

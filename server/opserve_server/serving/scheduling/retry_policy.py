"""After a fault, decides which of a batch's requests run again and which are told that it was theirs."""

import asyncio
import logging
import time
from dataclasses import dataclass

from opserve_protos.errors import DeadlineExceeded, Internal, TooLarge
from opserve_protos.wording import sized
from opserve_server.base.config.schema import ModelConfig
from opserve_server.serving.scheduling.queue import Isolation, Job, Queue
from opserve_server.serving.workers.nodes import LOST
from opserve_server.serving.workers.worker_handle import RAN_OUT_OF_MEMORY, Worker

_log = logging.getLogger(__name__)
# A worker that takes longer than this to acknowledge was being held up by one of its requests.
PROMPT_S = 0.2


@dataclass(eq=False, slots=True)
class Bundle:
    worker: Worker
    lane: int
    # Emptied once their fate is settled, which can be before the lane is free.
    jobs: list[Job]
    started_at: float
    # When it started, or last made progress. `timeout_s` counts from here.
    moved_at: float
    # Whether it is one request that has had the worker to itself.
    solitary: bool
    timer: asyncio.TimerHandle | None = None
    # Whether a caller has been given a part.
    begun: bool = False
    # Whether that caller is so far behind that the op has been told to wait.
    paused: bool = False
    overdue: bool = False
    stuck: bool = False

    @property
    def repeatable(self) -> bool:
        return self.worker.loaded.idempotent and not self.begun


class Blame:
    """Each method fails a job, or puts it back in `queue`."""

    def __init__(self, model: ModelConfig, label: str, queue: Queue) -> None:
        self._model, self._label, self._queue = model, label, queue

    def settle_overdue(self, batch: Bundle) -> None:
        """Its worker has been heard from, after `timeout_s`."""
        jobs, batch.jobs = batch.jobs, []
        late = time.monotonic() - batch.moved_at > self._model.timeout_s + PROMPT_S
        held_up = late and not batch.solitary and batch.repeatable
        if len(jobs) == 1 and not held_up:
            self._fail_as_overdue(jobs[0], batch)
        else:
            for job in jobs:
                self._rerun(job, Isolation.NOTHING if held_up else Isolation.WORKER)

    def settle_death(self, job: Job, batch: Bundle, how: str) -> None:
        job.deaths += 1
        # These may have come from outside, so it takes one more to blame the request.
        guilty = batch.solitary and job.deaths >= (3 if "SIGKILL" in how or how == LOST else 2)
        if how == LOST and job.deaths == 1 and batch.repeatable:
            # Nothing points to the request yet, not even being overdue, so other workers need not stop for it.
            self._rerun(job, Isolation.WORKER)
        elif batch.overdue and (batch.solitary or not batch.repeatable):
            self._fail_as_overdue(job, batch)
        elif batch.begun:
            job.fail(Internal(f"the worker of {self._label} {how} after the stream had begun; send the request again"))
        elif not batch.worker.loaded.idempotent:
            job.fail(
                Internal(
                    f"the worker of {self._label} {how} while it ran the request, which may or may not have taken "
                    "effect; it was not run again, since one of its ops is not idempotent"
                )
            )
        elif guilty and how == RAN_OUT_OF_MEMORY:
            job.fail(self.too_large("for its tensors"))
        elif guilty:
            job.fail(Internal(f"the request crashes {self._label}: running it alone, the worker {how}"))
        else:
            self._rerun(job, Isolation.NOTHING)

    def settle_shortage(self, job: Job, batch: Bundle, where: str) -> None:
        if batch.solitary or not batch.repeatable:
            job.fail(self.too_large(where))
        else:
            self._rerun(job, Isolation.NOTHING)

    def too_large(self, where: str) -> TooLarge:
        limit = self._model.memory_limit
        allowed = f"the memory_limit of {self._label}, {sized(limit)}" if limit else f"{self._label} could get"
        return TooLarge(f"the request needs more memory {where} than {allowed}; send fewer or smaller rows")

    def _fail_as_overdue(self, job: Job, batch: Bundle) -> None:
        what = "the caller left the stream unread" if batch.paused else "the request ran"
        message = f"{what} for longer than the timeout_s of {self._label}, {self._model.timeout_s:g} s"
        _log.warning("%s", message, extra={"request_id": job.request.request_id})
        job.fail(DeadlineExceeded(message))

    def _rerun(self, job: Job, company: Isolation) -> None:
        if not job.answer.done():
            self._queue.rerun(job, company)

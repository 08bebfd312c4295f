"""The instances of a model.py, as its instance_group counts them. Whichever is free takes the next batch."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from opserve_protos.callers import CALLER, Caller
from opserve_protos.errors import DeadlineExceeded
from opserve_server.compat.triton.ops.batches import first_batch
from opserve_server.compat.triton.ops.python_backend.instance import Instance
from opserve_server.compat.triton.ops.python_backend.job import Job, size_of
from opserve_server.ops.interface import Reply

_POLL_S = 0.1


class Instances:
    def __init__(self, instances: Sequence[Instance], timeout_s: float, arrange: Callable[[list[Job]], list[Job]]):
        """`arrange` gives what `execute` gets for a batch."""
        self._instances, self._timeout_s, self._arrange = instances, timeout_s, arrange
        self._turns = deque(range(len(instances)))
        self._waiting: list[Job] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._instances)

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            self._waiting += jobs
            # A decoupled model is free again at once, so the first to be asked would get every request.
            self._turns.rotate(-1)
            turns = list(self._turns)
        for number in turns:
            if any(job.instance in (None, number) for job in jobs):
                self._instances[number].thread.submit(self._execute_waiting, number)

    def responses(self, job: Job) -> Iterator[tuple[Reply, bool]]:
        """Each with whether it is known to be the last. Raises what the model raised, or the error that it sent."""
        final = False
        try:
            while not final:
                outcome, final = self._next(job)
                if isinstance(outcome, BaseException):
                    raise outcome
                if outcome is not None:
                    job.taken_bytes += 0 if final else size_of(outcome)
                    yield outcome, final
        finally:
            job.abandoned = True

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for instance in self._instances:
                closing.callback(instance.close)

    def _next(self, job: Job) -> tuple[Reply | BaseException | None, bool]:
        while True:
            with contextlib.suppress(queue.Empty):
                return job.responses.get(timeout=_POLL_S)
            # If `execute` hangs, so does this batch, and the server then replaces the worker.
            awaited = self._instances if job.instance is None else [self._instances[job.instance]]
            if min(instance.stalled_s for instance in awaited) > max(self._timeout_s - 2 * _POLL_S, 0):
                continue
            if job.cancelled:
                return DeadlineExceeded("the request was stopped while it waited for model.py"), True
            if not job.started:
                job.ctx.report_progress()

    def _execute_waiting(self, number: int) -> None:
        instance = self._instances[number]
        while True:
            with self._lock:
                own = [job for job in self._waiting if job.instance in (None, number) and not job.abandoned]
                own = [job for job in own if job.sequence_team == own[0].sequence_team]
                batch = [own[place] for place in first_batch(instance.config, [job.inputs for job in own])]
                self._waiting = [job for job in self._waiting if job not in batch and not job.abandoned]
            if not batch:
                return
            for job in batch:
                job.instance = number
            # The steps that the model passes on to another belong to the same team.
            CALLER.set(Caller(batch[0].sequence_team))
            instance.execute(self._arrange(batch))

"""The sequences of one version of a stateful model.

A sequence has a place on one worker, where its ops keep its state. Its steps enter the queue's line one at a time.
A step that fails ends the sequence, since the steps after it would run on a state that their caller does not expect.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from opserve_protos.errors import Overloaded, SequenceLost, ServingError
from opserve_protos.messages import SequenceId, SequenceStep
from opserve_protos.wording import counted, shown
from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.worker_protocol import Forget
from opserve_server.serving.scheduling.queue import Job, Queue
from opserve_server.serving.workers.worker_group import WorkerGroup
from opserve_server.serving.workers.worker_handle import WorkerHandle

# How many lost sequences keep their cause, for a caller who comes back.
_REMEMBERED = 1024
_WAKING_POLL_S = 0.2


class TeamsId(NamedTuple):
    """A sequence as its caller knows it. One team's ids mean nothing to another."""

    team: str
    id: SequenceId


@dataclass(eq=False, slots=True)
class _Sequence:
    own: TeamsId
    # Those that are unanswered, in order.
    steps: deque[Job] = field(default_factory=deque)
    accepted: int = 0
    # None while it waits for a place.
    worker: WorkerHandle | None = None
    # The step that its worker runs. It may be answered before that ends, as when its caller leaves.
    running: Job | None = None
    # Bounds its wait for a place, and later each pause between its steps.
    timer: asyncio.TimerHandle | None = None

    @property
    def id(self) -> SequenceId:
        return self.own.id

    def set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = timer


class Sequences:
    """Lives on the event loop. It calls `dispatch`, which must not act at once, when it closes a sequence."""

    def __init__(self, model: ModelConfig, queue: Queue, workers: WorkerGroup, dispatch: Callable[[], None]) -> None:
        self._model, self._queue, self._workers, self._dispatch = model, queue, workers, dispatch
        self._loop = asyncio.get_running_loop()
        # Those that take more steps. One that is closed still runs the steps that it has.
        self._open: dict[TeamsId, _Sequence] = {}
        # An id has one place at a time, so a sequence that uses an id again waits for the one before it.
        # That holds between teams too, since an op may keep state of its own by the id alone.
        self._placed: dict[SequenceId, _Sequence] = {}
        self._places: Counter[WorkerHandle] = Counter()
        self._backlog: dict[_Sequence, None] = {}
        self._of: dict[Job, _Sequence] = {}
        self._causes: dict[TeamsId, str] = {}

    @property
    def any_open(self) -> bool:
        """If so, callers would lose state if the version were unloaded."""
        return bool(self._open)

    def knows(self, sequence_id: TeamsId) -> bool:
        """Whether the sequence is open here, or was lost here."""
        return sequence_id in self._open or sequence_id in self._causes

    def admit(self, job: Job, step: SequenceStep) -> None:
        """Raises a ServingError. For a `start`, any sequence with its id must have been closed."""
        own = TeamsId(job.caller.team, step.id)
        if not (sequence := _Sequence(own) if step.start else self._open.get(own)):
            raise self._lost(own, self._causes.get(own, ""))
        if step.number not in (0, due := sequence.accepted + 1):
            self.close(own, cause := f"step {step.number} came where step {due} was due")
            raise self._lost(own, cause)
        self._queue.admit(job, held=True)
        self._of[job] = sequence
        sequence.steps.append(job)
        sequence.accepted += 1
        if step.start:
            self._open[own], self._backlog[sequence] = sequence, None
            sequence.set_timer(self._loop.call_later(self._model.max_queue_wait_s, self._give_up, sequence))
            self._place()
        if step.end:
            del self._open[own]
        self._advance(sequence)

    def close(self, sequence_id: TeamsId, cause: str = "") -> None:
        """Take no more steps of the sequence. With no `cause` its caller ended it, and may use its id again."""
        if not cause:
            self._causes.pop(sequence_id, None)
        if sequence := self._open.pop(sequence_id, None):
            if cause:
                self._causes[sequence_id] = cause
                if len(self._causes) > _REMEMBERED:
                    del self._causes[next(iter(self._causes))]
            self._advance(sequence)
            self._dispatch()

    def close_all(self, cause: str) -> None:
        for sequence_id in list(self._open):
            self.close(sequence_id, cause)

    def started(self, jobs: list[Job]) -> None:
        for job in jobs:
            if sequence := self._of.get(job):
                sequence.running = job

    def stopped(self, jobs: list[Job]) -> None:
        """The worker has finished with these, whether or not they are answered."""
        for job in jobs:
            if job.step and (sequence := self._placed.get(job.step.id)):
                sequence.running = None
                # Sooner than its callback would, so that the next step can join the next batch.
                if job.answer.done():
                    self.answered(job)
                self._advance(sequence)

    def answered(self, job: Job) -> None:
        if not (sequence := self._of.pop(job, None)):
            return
        if job.answer.cancelled() or job.answer.exception():
            self._queue.discard(job)
            failure = "its caller left" if job.answer.cancelled() else job.answer.exception()
            self._lose(sequence, f"an earlier step failed ({failure})", sequence.steps.index(job) + 1)
        sequence.steps.remove(job)
        self._advance(sequence)

    def workers_changed(self) -> None:
        in_service = self._workers.in_service
        for sequence in list(self._placed.values()):
            if (worker := sequence.worker) and worker not in in_service:
                # A step that is running gets its own answer.
                kept = int(sequence.running in sequence.steps)
                self._lose(sequence, f"its worker {worker.exit or 'was taken out of service'}", kept)
                self._advance(sequence)
        self._place()

    def _lose(self, sequence: _Sequence, cause: str, kept: int) -> None:
        """Close it, and fail its steps after the first `kept`."""
        while len(sequence.steps) > kept:
            del self._of[job := sequence.steps.pop()]
            self._queue.discard(job)
            job.fail(self._lost(sequence.own, cause))
        if self._open.get(sequence.own) is sequence:
            self.close(sequence.own, cause)

    def _advance(self, sequence: _Sequence) -> None:
        """Let its next step into the line, wait for one, or free its place."""
        if sequence.running:
            return
        if not sequence.steps and self._open.get(sequence.own) is not sequence:
            self._release(sequence)
        elif sequence.worker and sequence.steps:
            sequence.set_timer(None)
            sequence.steps[0].worker = sequence.worker
            self._queue.let_in(sequence.steps[0], time.monotonic())
        elif sequence.worker:
            idle_s = self._model.max_sequence_idle_s
            cause = f"it was idle for more than {idle_s:g} s (max_sequence_idle_s)"
            sequence.set_timer(self._loop.call_later(idle_s, self.close, sequence.own, cause))

    def _release(self, sequence: _Sequence) -> None:
        sequence.set_timer(None)
        self._backlog.pop(sequence, None)
        if worker := sequence.worker:
            sequence.worker = None
            del self._placed[sequence.id]
            self._places -= Counter([worker])
            worker.send(Forget(sequence.id))
            self._place()

    def _place(self) -> None:
        """Give the waiting sequences places, oldest first, on the workers that have the fewest."""
        placed = []
        for sequence in self._backlog:
            worker = min(self._workers.in_service, key=self._places.__getitem__, default=None)
            if not worker or self._places[worker] >= self._model.max_open_sequences:
                break
            if sequence.id not in self._placed:
                sequence.worker, self._placed[sequence.id] = worker, sequence
                self._places[worker] += 1
                placed.append(sequence)
        for sequence in placed:
            del self._backlog[sequence]
            self._advance(sequence)

    def _give_up(self, sequence: _Sequence) -> None:
        if self._workers.waking:
            # As for any request, the time that an evicted model takes to come back is not a wait in its queue.
            sequence.set_timer(self._loop.call_later(_WAKING_POLL_S, self._give_up, sequence))
            return
        full = f"{counted(len(self._placed), 'open sequence')} (max_open_sequences), and none ended"
        why = full if self._workers.in_service else "no worker, and none started"
        name, wait_s = shown(self._model.name), self._model.max_queue_wait_s
        sequence.steps[0].fail(
            Overloaded(f"model {name} is overloaded: it has {why} within {wait_s:g} s; try again later")
        )

    def _lost(self, sequence_id: TeamsId, cause: str) -> ServingError:
        cause = cause or "it never started, it has ended, or the server has lost it"
        return SequenceLost(
            f"sequence {shown(sequence_id.id)} of model {shown(self._model.name)} is not open: {cause}. "
            "Start it again from its first step"
        )

"""Continuous batching: one thread steps every sequence together, and they come and go between steps."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from opserve_protos.dtypes import Array
from opserve_protos.errors import DeadlineExceeded
from opserve_server.generation.model_runner import ModelRunner
from opserve_server.generation.search import Children


class Row(Protocol):
    """One prompt, and what decides how it goes on."""

    prompt: Sequence[int]

    def advance(self, logits: Sequence[Array]) -> Children:
        """Gets logits for the prompt, and from then on for each of the last children. With none, the row ends."""


@dataclass(eq=False)
class Job:
    """A request. The scheduler's thread draws its rows and makes its calls, which must not block."""

    rows: Iterator[Row]
    # The most children that a row has at once.
    beams: int
    abandoned: Callable[[], bool]
    # Called once, when it holds no slot any more, with the reason if its rows did not all end.
    on_end: Callable[[Exception | None], None]


@dataclass(eq=False, slots=True)
class _Running:
    job: Job
    row: Row
    # For each of its sequences: the slot that holds it, and the token that it adds next. Siblings may share a slot.
    slots: list[int]
    tokens: list[int] = field(default_factory=list)
    # How many tokens those slots hold.
    length: int = 0


class Scheduler:
    """Each turn reads about one chunk of prompts, and then adds a token to every sequence.

    A step takes the first slots, so sequences are kept there, and a prompt is read in the last.
    `start_token` is for a model that encodes its prompt, and starts its output from that token.
    """

    def __init__(self, runner: ModelRunner, max_rows: int, slots: int, start_token: int | None) -> None:
        self._runner, self._max_rows, self._slots, self._start_token = runner, max_rows, slots, start_token
        # Rises for as long as the model answers.
        self.turns = 0
        self._inbox = queue.SimpleQueue[Job | None]()
        self._jobs: list[Job] = []
        # The next row of each job that has one. Jobs take turns, so that a large one cannot shut others out.
        self._waiting = deque[tuple[Job, Row]]()
        self._reading: _Running | None = None
        self._live: list[_Running] = []
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def close(self, wait_s: float) -> None:
        self._inbox.put(None)
        self._thread.join(wait_s)

    def _work(self) -> None:
        while self._take_arrivals():
            for job in [job for job in self._jobs if job.abandoned()]:
                self._end(job, DeadlineExceeded("the generation was told to stop"))
            try:
                self._read_prompts()
                self._step()
            except Exception as failure:
                for job in {running.job: None for running in self._live}:
                    self._end(job, failure)
            self.turns += 1

    def _take_arrivals(self) -> bool:
        while not self._jobs or not self._inbox.empty():
            if (job := self._inbox.get()) is None:
                return False
            self._jobs.append(job)
            self._queue_next_row(job)
            self._end_if_done(job)
        return True

    def _queue_next_row(self, job: Job) -> None:
        try:
            if row := next(job.rows, None):
                self._waiting.append((job, row))
        except Exception as failure:
            self._end(job, failure)

    def _read_prompts(self) -> None:
        read = 0
        while read < self._runner.chunk and (running := self._reading or self._admit()):
            prompt = running.row.prompt
            chunk = prompt[running.length : running.length + self._runner.chunk]
            read += len(chunk)
            try:
                logits = self._runner.prefill(running.slots[0], chunk, running.length)
            except Exception as failure:
                self._end(running.job, failure)
                continue
            running.length += len(chunk)
            if running.length == len(prompt):
                self._reading = None
                self._live.append(running)
                if self._start_token is None:
                    self._advance(running, [logits])
                else:
                    running.tokens = [self._start_token]

    def _admit(self) -> _Running | None:
        if not self._waiting or len(self._live) == self._max_rows:
            return None
        job, row = self._waiting[0]
        if job.beams + sum(running.job.beams for running in self._live) > self._slots:
            return None
        self._pack()
        self._waiting.popleft()
        self._reading = _Running(job, row, [self._slots - 1])
        self._queue_next_row(job)
        return self._reading

    def _step(self) -> None:
        if not (count := self._pack()):
            return
        tokens, lengths = [0] * count, [0] * count
        for running in self._live:
            for slot, token in zip(running.slots, running.tokens, strict=True):
                tokens[slot], lengths[slot] = token, running.length
        logits = self._runner.step(tokens, lengths)
        for running in self._live.copy():
            running.length += 1
            # An earlier row of its job may have failed.
            if running in self._live:
                self._advance(running, [logits[slot] for slot in running.slots])

    def _pack(self) -> int:
        """Give each sequence a slot of its own among the first, with as few copies as can be. Returns how many."""
        count = sum(len(running.slots) for running in self._live)
        free, homeless = set(range(count)), []
        for running in self._live:
            for place, slot in enumerate(running.slots):
                if slot in free:
                    free.remove(slot)
                else:
                    homeless.append((running, place))
        for (running, place), slot in zip(homeless, sorted(free), strict=True):
            self._runner.move(running.slots[place], slot, running.length)
            running.slots[place] = slot
        return count

    def _advance(self, running: _Running, logits: Sequence[Array]) -> None:
        try:
            children = running.row.advance(logits)
        except Exception as failure:
            self._end(running.job, failure)
            return
        running.slots = [running.slots[parent] for parent, _ in children]
        running.tokens = [token for _, token in children]
        if not children:
            self._live.remove(running)
            self._end_if_done(running.job)

    def _end_if_done(self, job: Job) -> None:
        busy = [running.job for running in (*self._live, self._reading) if running]
        if job in self._jobs and job not in busy and all(other is not job for other, _ in self._waiting):
            self._end(job, None)

    def _end(self, job: Job, failure: Exception | None) -> None:
        self._jobs.remove(job)
        self._waiting = deque(waiting for waiting in self._waiting if waiting[0] is not job)
        self._live = [running for running in self._live if running.job is not job]
        if self._reading and self._reading.job is job:
            self._reading = None
        job.on_end(failure)

"""Continuous batching: one thread steps every sequence together, and they come and go between steps."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from opserve_protos.dtypes import Array
from opserve_protos.errors import DeadlineExceeded
from opserve_server.generation.metrics import Metrics
from opserve_server.generation.model_runner import DecoderRunner, ModelRunner
from opserve_server.generation.search import Children
from opserve_server.generation.slots import Slots


class Row(Protocol):
    """One prompt, and what decides how it goes on."""

    prompt: Sequence[int]

    def advance(self, logits: Sequence[Array]) -> Children:
        """Gets logits for the prompt, and from then on for each of the last children. With none, the row ends."""

    def guess(self) -> list[int]:
        """Tokens that may follow its only child. There is room for them in its slot."""


@dataclass(eq=False)
class Job:
    """A request. The scheduler's thread draws its rows and makes its calls, which must not block."""

    rows: Iterator[Row]
    # The most children that a row has at once.
    beams: int
    abandoned: Callable[[], bool]
    # Called once, when it holds no slot any more, with the reason if its rows did not all end.
    on_end: Callable[[Exception | None], None]
    # Its prompts reuse the cache only of jobs with an equal scope.
    scope: Hashable = None
    # For each row that has begun, how many of its prompt's tokens the cache already held.
    hits: list[int] = field(default_factory=list)
    submitted_at: float = field(default_factory=time.monotonic)


@dataclass(eq=False, slots=True)
class _Running:
    job: Job
    row: Row
    # For each of its sequences: the slot that holds it, and the token that it adds next. Siblings may share a slot.
    slots: list[int]
    tokens: list[int] = field(default_factory=list)
    # How many tokens those slots hold.
    length: int = 0
    last_token_at: float | None = None


class Scheduler:
    """Each turn reads about one chunk of prompts, and then adds a token to every sequence.

    A step takes the first slots, so sequences are kept there. A lone sequence has its guesses checked in its step.
    `start_token` is for a model that encodes its prompt, and starts its output from that token.
    """

    def __init__(
        self, runner: ModelRunner, max_rows: int, slots: int, start_token: int | None, metrics: Metrics
    ) -> None:
        self._runner, self._max_rows, self._start_token, self._metrics = runner, max_rows, start_token, metrics
        self._slots = Slots(runner, slots)
        self._verifier = runner if isinstance(runner, DecoderRunner) and runner.verifies else None
        self._pads = isinstance(runner, DecoderRunner) and runner.differs_alone and len(self._slots) > 1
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

    @property
    def jobs(self) -> int:
        return len(self._jobs)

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
            self._note_use()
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
            end = running.length + self._runner.chunk
            # A last token that was read alone would be rounded in another way.
            chunk = prompt[running.length : end - (end == len(prompt) - 1)]
            read += len(chunk)
            try:
                logits = self._runner.prefill(running.slots[0], chunk, running.length)
            except Exception as failure:
                self._end(running.job, failure)
                continue
            self._slots.add(running.slots[0], chunk)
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
        if job.beams + sum(running.job.beams for running in self._live) > len(self._slots):
            return None
        try:
            slot, hit = self._slots.claim(row.prompt, job.scope, self._live_slots())
        except Exception as failure:
            self._end(job, failure)
            return None
        self._waiting.popleft()
        self._reading = _Running(job, row, [slot], length=hit)
        job.hits.append(hit)
        self._metrics.prompt_tokens.add(len(row.prompt))
        self._metrics.cached_tokens.add(hit)
        self._queue_next_row(job)
        return self._reading

    def _step(self) -> None:
        if not (count := self._pack()):
            return
        if count == 1 and self._verifier and (guess := self._live[0].row.guess()):
            self._check_guess(self._verifier, self._live[0], guess)
            return
        tokens, lengths = [0] * count, [0] * count
        for running in self._live:
            for slot, token in zip(running.slots, running.tokens, strict=True):
                tokens[slot], lengths[slot] = token, running.length
        if count == 1 and self._pads:
            # The second slot computes its first position again, which leaves it as it was.
            logits = self._runner.step([*tokens, self._slots.first_token(1)], [*lengths, 0])
        else:
            logits = self._runner.step(tokens, lengths)
        for slot, token in enumerate(tokens):
            self._slots.add(slot, [token])
        for running in self._live.copy():
            running.length += 1
            # An earlier row of its job may have failed.
            if running in self._live:
                self._advance(running, [logits[slot] for slot in running.slots])

    def _check_guess(self, verifier: DecoderRunner, running: _Running, guess: list[int]) -> None:
        """The row chooses each token as ever. The next logits are of use only if it chose what was guessed."""
        tokens = running.tokens + guess
        for token, logits in zip(tokens, verifier.verify(0, tokens, running.length), strict=True):
            if running.tokens != [token] or not self._live:
                break
            self._slots.add(0, [token])
            running.length += 1
            self._advance(running, [logits])

    def _pack(self) -> int:
        """Give each sequence a slot of its own among the first, with as few copies as can be. Returns how many."""
        count = sum(len(running.slots) for running in self._live)
        used = self._live_slots()
        holes = sorted({*range(count)} - used)
        for slot in sorted(used):
            if slot >= count:
                self._exchange(slot, holes.pop(0))
        if self._reading and self._reading.slots[0] in holes:
            self._exchange(self._reading.slots[0], len(self._slots) - 1)
        taken = set()
        for running in self._live:
            for place, slot in enumerate(running.slots):
                if slot in taken:
                    running.slots[place] = holes.pop()
                    self._slots.fork(slot, running.slots[place])
                taken.add(slot)
        return count

    def _exchange(self, source: int, target: int) -> None:
        try:
            self._slots.exchange(source, target)
        except Exception as failure:
            if self._reading and self._reading.slots[0] in (source, target):
                self._end(self._reading.job, failure)
            raise
        for running in self._running():
            running.slots = [{source: target, target: source}.get(slot, slot) for slot in running.slots]

    def _running(self) -> list[_Running]:
        return [*self._live, self._reading] if self._reading else self._live

    def _live_slots(self) -> set[int]:
        return {slot for running in self._live for slot in running.slots}

    def _note_use(self) -> None:
        self._metrics.used_tokens.set(sum(running.length * len(running.slots) for running in self._running()))

    def _advance(self, running: _Running, logits: Sequence[Array]) -> None:
        last, running.last_token_at = running.last_token_at, time.monotonic()
        waits = self._metrics.later_tokens if last else self._metrics.first_token
        waits.observe(running.last_token_at - (last or running.job.submitted_at))
        self._metrics.generated_tokens.add()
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
        busy = [running.job for running in self._running()]
        if job in self._jobs and job not in busy and all(other is not job for other, _ in self._waiting):
            self._end(job, None)

    def _end(self, job: Job, failure: Exception | None) -> None:
        self._jobs.remove(job)
        self._waiting = deque(waiting for waiting in self._waiting if waiting[0] is not job)
        self._live = [running for running in self._live if running.job is not job]
        if self._reading and self._reading.job is job:
            self._reading = None
        self._note_use()
        job.on_end(failure)

"""The callers who wait for a model's first load. Until that ends, there is no signature to check them by."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from opserve_protos.errors import DeadlineExceeded, Overloaded, SequenceLost, ServingError, Unavailable
from opserve_protos.wording import counted, shown, sized
from opserve_server.base.config.schema import ModelConfig
from opserve_server.serving.scheduling.queue import code_of
from opserve_server.serving.scheduling.sequences import TeamsId

# A load may never end, and a caller that has no deadline must still get an answer.
_PATIENCE_S = 600.0


class WaitingRoom:
    """It has the bounds of the model's queue."""

    def __init__(self) -> None:
        # In order of arrival: each caller's answer, and what to do for it once the load has ended.
        self.answers: dict[asyncio.Future[Any], Callable[[], object]] = {}
        self._bytes = 0
        # The answers of each sequence's steps. None stands for those that have failed.
        self._steps: dict[TeamsId, list[asyncio.Future[Any] | None]] = {}

    def admit(
        self,
        model: ModelConfig,
        answer: asyncio.Future[Any],
        deadline: float | None,
        size: int,
        proceed: Callable[[], object],
        count: Callable[[str], object],
    ) -> None:
        """Raises Overloaded. `proceed` may raise a ServingError, which becomes the answer.

        `count` gets the code of an answer that comes while the caller is still here, which no scheduler will count.
        """
        name, present = shown(model.name), len(self.answers)
        if present >= model.max_queue_size or (present and self._bytes + size > model.max_queue_bytes):
            raise Overloaded(
                f"model {name} is loading, and has {counted(present, 'request')} of {sized(self._bytes)} waiting "
                "(max_queue_size, max_queue_bytes); try again later"
            )
        self.answers[answer] = proceed
        self._bytes += size
        late: ServingError
        if deadline is None:
            wait_s = max(_PATIENCE_S, model.max_queue_wait_s)
            late = Unavailable(f"model {name} is still loading after {wait_s:g} s; try again later")
        else:
            wait_s = deadline - time.monotonic()
            late = DeadlineExceeded(f"the request's timeout passed while model {name} was loading")
        timer = answer.get_loop().call_later(wait_s, self._miss_deadline, answer, late)

        def leave(_: object) -> None:
            if self.answers.pop(answer, None):
                count(code_of(answer, deadline, time.monotonic()))
            self._bytes -= size
            timer.cancel()

        answer.add_done_callback(leave)

    def as_step(
        self, sequence_id: TeamsId, answer: asyncio.Future[Any], proceed: Callable[[], object]
    ) -> Callable[[], object]:
        """`proceed`, unless a step of the same sequence has failed here, where the scheduler could not see it."""
        steps = self._steps.setdefault(sequence_id, [])
        steps.append(answer)

        def leave(_: object) -> None:
            if self._steps.get(sequence_id) is steps:
                self.lose_sequence(sequence_id)

        answer.add_done_callback(leave)

        def if_whole() -> object:
            if any(step is None or step.done() for step in steps):
                raise SequenceLost(f"a step of sequence {shown(sequence_id.id)} failed while its model loaded")
            return proceed()

        return if_whole

    def lose_sequence(self, sequence_id: TeamsId) -> None:
        """It is forgotten with its last waiting step. None of them has run, so the scheduler will not know it."""
        steps = self._steps.get(sequence_id, [])
        steps[:] = None, *(step for step in steps if step and step in self.answers and not step.done())
        if len(steps) == 1:
            self._steps.pop(sequence_id, None)

    def let_in(self, error: ServingError | None = None) -> None:
        """Go on with every caller, in order and before any later one; or answer each with `error`."""
        self._steps = {}
        for answer in [answer for answer in self.answers if not answer.done()]:
            if error:
                answer.set_exception(type(error)(error.message))
            elif proceed := self.answers.pop(answer, None):
                try:
                    proceed()
                except Exception as failure:
                    if not answer.done():
                        answer.set_exception(failure)

    def _miss_deadline(self, answer: asyncio.Future[Any], error: ServingError) -> None:
        if answer in self.answers and not answer.done():
            answer.set_exception(error)

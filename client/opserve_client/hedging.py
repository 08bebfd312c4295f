"""Races a slow attempt against a second one: on the event loop, or on the calling thread."""

import asyncio
import queue
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeAlias, TypeVar

from opserve_protos.errors import Overloaded, Unavailable

_Result = TypeVar("_Result")
Attempt: TypeAlias = Callable[[], Coroutine[Any, Any, _Result]]

# These say nothing about the request, so the other attempt may yet answer it.
_NO_ANSWER = (Unavailable, Overloaded)


class Race(Protocol):
    """Runs `attempt`, and again if it has not ended after a delay. The first answer cancels the other."""

    async def __call__(self, attempt: Attempt[_Result]) -> _Result: ...


async def race_on_loop(attempt: Attempt[_Result], delay_s: float) -> _Result:
    tasks = [asyncio.create_task(attempt())]
    try:
        done, running = await asyncio.wait(tasks, timeout=delay_s)
        if running:
            tasks.append(asyncio.create_task(attempt()))
            running = set(tasks)
        while running:
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                if not isinstance(task.exception(), _NO_ANSWER):
                    return task.result()
        return tasks[0].result()
    finally:
        for task in tasks:
            # Cancelling also marks a finished task's exception as seen.
            task.cancel()


async def race_on_thread(attempt: Attempt[_Result], delay_s: float) -> _Result:
    """For attempts that await only a `YieldingConnection`. It blocks, and never suspends."""
    attempts = [attempt()]
    resumable: queue.SimpleQueue[int] = queue.SimpleQueue()
    resumable.put(0)
    failures: dict[int, Exception] = {}
    hedge_at = time.monotonic() + delay_s
    try:
        while len(failures) < len(attempts):
            try:
                index = resumable.get(timeout=max(hedge_at - time.monotonic(), 0) if len(attempts) == 1 else None)
            except queue.Empty:
                attempts.append(attempt())
                index = 1
            try:
                attempts[index].send(None).add_done_callback(lambda _, index=index: resumable.put(index))
            except StopIteration as finished:
                result: _Result = finished.value
                return result
            except _NO_ANSWER as failure:
                failures[index] = failure
        raise failures[0]
    finally:
        for each in attempts:
            each.close()

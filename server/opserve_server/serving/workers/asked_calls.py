"""Carries out the calls that one worker's ops make to other models."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable
from typing import NoReturn, TypeAlias

from opserve_protos.errors import Internal, ServingError, Unavailable
from opserve_protos.tensors import WireBuffers
from opserve_server.base.channel import sendable
from opserve_server.base.errors import describe
from opserve_server.base.worker_protocol import Answer, Ask, Pull

_log = logging.getLogger(__name__)
# Given the calling model's name, it yields each serialized PredictResponse, or raises a ServingError.
Answerer: TypeAlias = Callable[[str, Ask], AsyncGenerator[WireBuffers, None]]


def no_models(caller: str, ask: Ask) -> NoReturn:
    raise Unavailable("the server has no other models")


class AskedCalls:
    def __init__(self, caller: str, answerer: Answerer, send: Callable[[Answer], None]) -> None:
        self._caller, self._answerer, self._send = caller, answerer, send
        # If so, running one of the worker's requests again could repeat a step of a sequence.
        self.sent_step = False
        self._open: dict[int, tuple[asyncio.Task[None], asyncio.Semaphore]] = {}

    def receive(self, message: Ask | Pull) -> None:
        if isinstance(message, Ask):
            self.sent_step |= message.is_step
            wanted = asyncio.Semaphore(0)
            task = asyncio.create_task(self._answer(message, wanted))
            self._open[message.number] = task, wanted
            task.add_done_callback(lambda _: self._open.pop(message.number))
        elif call := self._open.get(message.number):
            (call[1].release if message.more else call[0].cancel)()

    def cancel_all(self) -> None:
        for task, _ in self._open.values():
            task.cancel()

    async def _answer(self, ask: Ask, wanted: asyncio.Semaphore) -> None:
        """The next part waits until the worker has taken this one, so a slow reader pauses the model that it calls."""
        last: WireBuffers | ServingError | None = None
        try:
            async with contextlib.aclosing(self._answerer(self._caller, ask)) as parts:
                async for part in parts:
                    if ask.kind == "parts":
                        self._send(Answer(ask.number, sendable(part), more=True))
                        await wanted.acquire()
                    else:
                        last = sendable(part)
        except ServingError as error:
            last = error
        except Exception as failure:
            _log.exception("a call to another model failed")
            last = Internal(describe(failure))
        self._send(Answer(ask.number, last))

"""The server's handle on one worker process, wherever it runs."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from opserve_server.base.channel import AsyncChannel
from opserve_server.base.errors import StartupError
from opserve_server.base.worker_protocol import EXIT_DEVICE_LOST, EXIT_OUT_OF_MEMORY, Load, Loaded, LoadFailed
from opserve_server.serving.workers.nodes import Node

# How long ops have to close.
_CLOSE_S = 5.0
RAN_OUT_OF_MEMORY = "ran out of memory"


class DiedLoading(StartupError):
    """Unlike a refusal, this may be no fault of the model's files."""


class Worker:
    """`on_message` gets, on the event loop, all that the worker says except how its load went."""

    # Set once it has loaded.
    loaded: Loaded
    loaded_at: float
    died_idle = True
    # Whether another has taken over from it, because it is stuck.
    dismissed = False

    def __init__(self, load: Load, node: Node, on_message: Callable[["Worker", Any], None]) -> None:
        """Raises OSError."""
        self.node = node
        self._load = load
        self._on_message = on_message
        self._process = process = node.start(load)
        self._channel = AsyncChannel(process.slot_files, self._receive)
        self._loading: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.send, self.kill, self.resident_bytes = self._channel.send, process.kill, process.resident_bytes
        # Gives a phrase such as "was killed by SIGSEGV", once all that the worker sent has been read.
        self.ended = asyncio.create_task(self._run())

    async def load(self) -> None:
        """Raises StartupError. If it fails or is cancelled, the process is gone."""
        try:
            await asyncio.wait([self._loading, self.ended], return_when=asyncio.FIRST_COMPLETED)
            if not self._loading.done():
                raise DiedLoading(f"its worker{self.node.where} {self.ended.result()} while loading")
            if isinstance(answer := self._loading.result(), LoadFailed):
                raise StartupError(answer.cause + (self.node.where and f" (its worker{self.node.where})"))
        except BaseException:
            await self._process.wait(0)
            raise
        self.loaded, self.loaded_at = answer, time.monotonic()

    async def stop(self) -> None:
        self._channel.hang_up()
        await self._process.wait(_CLOSE_S)

    async def _run(self) -> str:
        loop = asyncio.get_running_loop()
        if not (connection := await self._process.connection()):
            return await self._process.wait()
        await loop.connect_accepted_socket(lambda: self._channel, connection)
        self.send(self._load)
        how = await self._process.wait()
        # A process that the worker started, in a session of its own, could hold the socket open.
        loop.call_later(1, self._channel.hang_up)
        await self._channel.closed.wait()
        if how == f"exited with status {EXIT_DEVICE_LOST}":
            return "lost its GPU"
        return RAN_OUT_OF_MEMORY if how == f"exited with status {EXIT_OUT_OF_MEMORY}" else how

    def _receive(self, message: Any) -> None:
        if isinstance(message, Loaded | LoadFailed):
            self._loading.set_result(message)
        else:
            self._on_message(self, message)

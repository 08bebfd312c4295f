"""The server's handle on one worker process."""

import asyncio
import ctypes
import os
import socket
import time
from collections.abc import Callable
from typing import Any

from opserve_server.faults import StartupError
from opserve_server.processes import Child
from opserve_server.workers.channel import ServerEnd
from opserve_server.workers.memory import malloc_settings
from opserve_server.workers.protocol import EXIT_OUT_OF_MEMORY, Load, Loaded, LoadFailed

# How long ops have to close.
_CLOSE_S = 5.0
_MFD_CLOEXEC = 1
RAN_OUT_OF_MEMORY = "ran out of memory"


class DiedLoading(StartupError):
    """Unlike a refusal, this may be no fault of the model's files."""


def _memory_file() -> int:
    """Pythons that are built for an old glibc, as conda's are, have no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"opserve-lane", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Worker:
    """`on_message` gets, on the event loop, all that the worker says except how its load went."""

    # Set once it has loaded.
    loaded: Loaded
    loaded_at: float
    died_idle = True

    def __init__(self, load: Load, on_message: Callable[["Worker", Any], None]) -> None:
        self._load = load
        self._on_message = on_message
        self._socket, theirs = socket.socketpair()
        lane_files = [_memory_file() for _ in range(load.threads)]
        with theirs:
            passed = [theirs.fileno(), *lane_files]
            # A progress bar is not a line of JSON.
            quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} if load.log_format == "json" else {}
            env = malloc_settings(load.model.memory_limit) | quiet
            self._child = Child("opserve_server.workers.child", *map(str, passed), keep=passed, env=env)
        self._channel = ServerEnd(lane_files, self._receive)
        self._loading: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.pid, self.send, self.kill = self._child.pid, self._channel.send, self._child.kill
        # Gives a phrase such as "was killed by SIGSEGV", once all that the worker sent has been read.
        self.ended = asyncio.create_task(self._run())

    async def load(self) -> None:
        """Raises StartupError. If it fails or is cancelled, the process is gone."""
        try:
            await asyncio.wait([self._loading, self.ended], return_when=asyncio.FIRST_COMPLETED)
            if not self._loading.done():
                raise DiedLoading(f"its worker {self.ended.result()} while loading")
            if isinstance(answer := self._loading.result(), LoadFailed):
                raise StartupError(answer.cause)
        except BaseException:
            await self._child.wait(0)
            raise
        self.loaded, self.loaded_at = answer, time.monotonic()

    async def stop(self) -> None:
        self._channel.hang_up()
        await self._child.wait(_CLOSE_S)

    async def _run(self) -> str:
        await asyncio.get_running_loop().create_unix_connection(lambda: self._channel, sock=self._socket)
        self.send(self._load)
        how = await self._child.wait()
        # A process that the worker started, in a session of its own, could hold the socket open.
        asyncio.get_running_loop().call_later(1, self._channel.hang_up)
        await self._channel.closed.wait()
        return RAN_OUT_OF_MEMORY if how == f"exited with status {EXIT_OUT_OF_MEMORY}" else how

    def _receive(self, message: Any) -> None:
        if isinstance(message, Loaded | LoadFailed):
            self._loading.set_result(message)
        else:
            self._on_message(self, message)

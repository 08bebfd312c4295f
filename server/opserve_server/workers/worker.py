"""The server's handle on one worker process."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from opserve_server.faults import StartupError
from opserve_server.processes import Child
from opserve_server.workers.channel import ServerEnd
from opserve_server.workers.protocol import Done, Load, Loaded, LoadFailed

# How long ops have to close.
_CLOSE_S = 5.0


class Worker:
    """`on_done` is called on the event loop with each bundle's outcomes."""

    def __init__(self, load: Load, on_done: Callable[[Done], None]) -> None:
        self._load = load
        self._on_done = on_done
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = Child("opserve_server.workers.child", str(theirs.fileno()), keep=[theirs.fileno()])
        self._channel = ServerEnd(self._receive)
        self._loading: asyncio.Future[Loaded | LoadFailed] = asyncio.get_running_loop().create_future()
        self.pid = self._child.pid
        self.send = self._channel.send

    async def load(self) -> Loaded:
        """Raises StartupError. If it fails or is cancelled, the process is gone."""
        try:
            await asyncio.get_running_loop().create_unix_connection(lambda: self._channel, sock=self._socket)
            self.send(self._load)
            ending: asyncio.Future[Any] = asyncio.ensure_future(self.ended())
            await asyncio.wait([self._loading, ending], return_when=asyncio.FIRST_COMPLETED)
            if not self._loading.done():
                raise StartupError(f"its worker {ending.result()} while loading")
            ending.cancel()
            answer = self._loading.result()
            if isinstance(answer, LoadFailed):
                raise StartupError(answer.cause)
        except BaseException:
            await self._child.wait(0)
            raise
        return answer

    async def ended(self) -> str:
        """Wait until the process has ended and all that it sent is read, and say how it ended."""
        how = await self._child.wait()
        # A process that the worker started, in a session of its own, could hold the socket open.
        asyncio.get_running_loop().call_later(1, self._channel.hang_up)
        await self._channel.closed.wait()
        return how

    async def stop(self) -> None:
        self._channel.hang_up()
        await self._child.wait(_CLOSE_S)

    def _receive(self, message: Any) -> None:
        if isinstance(message, Done):
            self._on_done(message)
        else:
            self._loading.set_result(message)

"""The server's handles on one replica, and on the processes in it."""

import asyncio
import itertools
import logging
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from opserve_server.base.channel import AsyncChannel
from opserve_server.base.processes import Exit
from opserve_server.base.worker_protocol import Load
from opserve_server.ray.protocol import Exited, Kill, Leaving, Logged, Memory, Release, Start
from opserve_server.ray.transport import break_on_silence
from opserve_server.serving.workers.local_node import worker_environment
from opserve_server.serving.workers.memory_budget import MemoryBudget
from opserve_server.serving.workers.nodes import LOST, Cores, Nodes

_log = logging.getLogger(__name__)
_numbers = itertools.count()


class _RemoteProcess:
    slot_files: Sequence[int] = ()

    def __init__(self, kill: Callable[[], None]) -> None:
        self.kill = kill
        self.memory_bytes = 0
        self.connected: asyncio.Future[socket.socket | None] = asyncio.Future()
        self._exited: asyncio.Future[Exit] = asyncio.Future()

    async def connection(self) -> socket.socket | None:
        return await self.connected

    async def wait(self, patience_s: float | None = None) -> Exit:
        if not (await asyncio.wait([self._exited], timeout=patience_s))[0]:
            self.kill()
        return await asyncio.shield(self._exited)

    def resident_bytes(self) -> int:
        return self.memory_bytes

    def end(self, how: Exit) -> None:
        if not self.connected.done():
            self.connected.set_result(None)
        self._exited.set_result(how)


class RemoteNode:
    budget: MemoryBudget | None = None

    def __init__(self, host: str, nodes: Nodes) -> None:
        self.where = f" on {host}"
        self.cores = Cores(nodes.threads)
        self.processes: dict[int, _RemoteProcess] = {}
        self._nodes = nodes
        self._channel = AsyncChannel(self._receive)
        self.send = self._channel.send
        self._leaving = False

    async def run(self, connection: socket.socket) -> None:
        """Be one of the nodes, for as long as the replica lasts."""
        break_on_silence(connection)
        await self._channel.connect(connection)
        _log.info("a replica%s has joined", self.where)
        self._nodes.add(self)
        await self._channel.closed.wait()
        if not self._leaving:
            _log.error("a replica%s is lost", self.where)
        self._nodes.remove(self)
        while self.processes:
            self.processes.popitem()[1].end(LOST)

    def start(self, load: Load) -> _RemoteProcess:
        number = next(_numbers)
        self.processes[number] = _RemoteProcess(lambda: self.send(Kill(number)))
        self.send(Start(number, load.private_dir, worker_environment(load)))
        return self.processes[number]

    def release(self, load: Load) -> None:
        self.send(Release(load.private_dir))

    def leave(self) -> None:
        """Take no more work, and hang up once no process is left."""
        self._leaving = True
        self._nodes.remove(self)
        if not self.processes:
            self._channel.hang_up()

    def _receive(self, message: Any) -> None:
        if isinstance(message, Exited):
            self.processes.pop(message.worker).end(message.how)
            if self._leaving:
                self.leave()
        elif isinstance(message, Memory):
            for number, process in self.processes.items():
                process.memory_bytes = message.bytes_by_worker.get(number, 0)
        elif isinstance(message, Logged):
            sys.stderr.write(message.text.decode(errors="replace"))
        elif isinstance(message, Leaving):
            _log.info("a replica%s is leaving", self.where)
            self.leave()

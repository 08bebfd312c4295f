"""One replica on Ray Serve: it starts and kills worker processes on its node, as the server says."""

import asyncio
import contextlib
import pickle
import shutil
import socket
from importlib.metadata import version
from typing import Any

import ray
from ray import serve

from opserve_server.base.channel import AsyncChannel
from opserve_server.base.errors import describe
from opserve_server.base.memory import resident_bytes
from opserve_server.base.processes import Child, Exit
from opserve_server.base.scratch import scratch_folder
from opserve_server.ray.protocol import (
    FILE_SERVER_VARIABLE,
    Contact,
    Demand,
    Exited,
    Hello,
    Kill,
    Leaving,
    Logged,
    Memory,
    Release,
    Start,
)
from opserve_server.ray.scaling import DEMAND
from opserve_server.ray.transport import break_on_silence, socket_of

_MEASURE_S = 5.0
_MAX_LINE_BYTES = 2**20


class Replica:
    """Ray Serve calls the public methods, all on one event loop."""

    async def __init__(self, contact: Contact, owned_by_driver: list[Any]) -> None:  # type: ignore[misc]
        self._contact = contact
        self._channel = AsyncChannel(self._receive)
        self._children: dict[int, Child | None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._demand = 0.0
        self._cleanup = contextlib.ExitStack()
        self._connected = False
        if version("opserve") != contact.release:
            raise RuntimeError(f"its node has opserve {version('opserve')}, and the server has {contact.release}")
        try:
            connection = await asyncio.to_thread(self._connect, Hello(ray.util.get_node_ip_address()))
        except OSError as fault:
            await _delete_if_orphaned(*owned_by_driver)
            raise RuntimeError(f"its node cannot reach the server at {contact.server} ({describe(fault)})") from None
        self._scratch = self._cleanup.enter_context(scratch_folder())
        break_on_silence(connection)
        await self._channel.connect(connection)
        self._connected = True
        self._keeping = asyncio.create_task(self._keep())

    async def check_health(self) -> None:
        if self._channel.closed.is_set():
            raise ConnectionError("the server has hung up")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {DEMAND: self._demand}

    async def __del__(self) -> None:
        if self._connected:
            self._channel.send(Leaving())
            await self._keeping

    async def _keep(self) -> None:
        """Report on the workers until the server hangs up, and then leave nothing behind."""
        while not self._channel.closed.is_set():
            self._channel.send(Memory(await asyncio.to_thread(_memory_of, dict(self._children))))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._channel.closed.wait(), _MEASURE_S)
        for number in list(self._children):
            self._receive(Kill(number))
        await asyncio.gather(*self._tasks)
        self._cleanup.close()

    def _receive(self, message: Any) -> None:
        if isinstance(message, Start):
            self._children[message.worker] = None
            self._tasks.add(task := asyncio.create_task(self._run(message)))
            task.add_done_callback(self._tasks.discard)
        elif isinstance(message, Kill):
            if child := self._children.pop(message.worker, None):
                child.kill()
        elif isinstance(message, Release):
            shutil.rmtree(self._scratch / message.private_dir.name, ignore_errors=True)
        elif isinstance(message, Demand):
            self._demand = message.replicas

    async def _run(self, start: Start) -> None:
        try:
            how = await self._run_child(start)
        except OSError as fault:
            how = Exit(1, f"could not start ({describe(fault)})")
        self._children.pop(start.worker, None)
        self._channel.send(Exited(start.worker, how))

    async def _run_child(self, start: Start) -> Exit:
        log, their_log = socket.socketpair()
        with their_log, await asyncio.to_thread(self._connect, start.worker) as connection:
            if start.worker not in self._children:
                return Exit(1, "was stopped before it started")
            passed = [connection.fileno(), their_log.fileno()]
            child = self._children[start.worker] = Child(
                "opserve_server.ray.worker.main",
                *map(str, [*passed, self._scratch / start.private_dir.name]),
                keep=passed,
                env=start.environment | {FILE_SERVER_VARIABLE: pickle.dumps(self._contact.file_server).hex()},
            )
        forwarding = asyncio.create_task(self._forward(log))
        how = await child.wait()
        # A process that the worker started could hold the log open.
        await asyncio.wait([forwarding], timeout=1)
        forwarding.cancel()
        return how

    async def _forward(self, log: socket.socket) -> None:
        with log:
            log.setblocking(False)
            unsent = b""
            while data := await asyncio.get_running_loop().sock_recv(log, 2**16):
                unsent += data
                if end := len(unsent) if len(unsent) > _MAX_LINE_BYTES else unsent.rfind(b"\n") + 1:
                    self._channel.send(Logged(unsent[:end]))
                    unsent = unsent[end:]

    def _connect(self, greeting: Hello | int) -> socket.socket:
        with self._contact.server.connect() as link:
            link.send(greeting)
            return socket_of(link)


async def _delete_if_orphaned(owned_by_driver: Any) -> None:
    """A server that was killed could not remove its application, which would hold resources for ever."""
    try:
        await owned_by_driver
    except ray.exceptions.OwnerDiedError:
        await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)


def _memory_of(children: dict[int, Child | None]) -> dict[int, int]:
    return {number: resident_bytes(child.pid) for number, child in children.items() if child}

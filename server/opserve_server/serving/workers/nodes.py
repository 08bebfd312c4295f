"""Where workers run. Every version has a worker on every node: this machine, or each replica on Ray."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from typing import Protocol

from opserve_server.base.processes import Exit
from opserve_server.base.worker_protocol import Load
from opserve_server.serving.workers.asked_calls import Answerer, no_models
from opserve_server.serving.workers.memory_budget import MemoryBudget

# How a process ends if its node vanishes under it.
LOST = Exit(None, "was lost with its replica")


class Cores:
    """Counts the cores of a node that batches keep busy, over all models."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.busy = 0
        self._waiting: dict[Callable[[], None], None] = {}

    @property
    def idle(self) -> int:
        return max(self.count - self.busy, 0)

    def call_when_idle(self, callback: Callable[[], None]) -> None:
        self._waiting[callback] = None

    def wanted_by_others(self, callback: Callable[[], None]) -> bool:
        return any(other != callback for other in self._waiting)

    def release(self) -> None:
        self.busy -= 1
        # Each gets one turn, since it may leave the core idle and wait again.
        for callback in list(self._waiting):
            if self.idle and callback in self._waiting:
                del self._waiting[callback]
                callback()


class Process(Protocol):
    """A worker's process, which speaks `worker_protocol` over its connection."""

    # Memory that it shares with the server, for each slot. Empty if there is none.
    slot_files: Sequence[int]

    async def connection(self) -> socket.socket | None:
        """None if it ended first. The caller closes the socket and `slot_files`."""

    async def wait(self, patience_s: float | None = None) -> Exit:
        """It is killed if it takes longer than `patience_s`."""

    def kill(self) -> None: ...

    def resident_bytes(self) -> int: ...


class Node(Protocol):
    # Words to follow "its worker", such as " on 10.0.0.7". May be empty.
    where: str
    cores: Cores
    budget: MemoryBudget | None

    def start(self, load: Load) -> Process:
        """Raises OSError."""

    def release(self, load: Load) -> None:
        """No more workers of `load` will start here, and none is left."""


class Nodes:
    """The nodes that take work now. One that is taken out may still finish what it has."""

    def __init__(self, threads: int, *present: Node) -> None:
        # How many each node has.
        self.threads = threads
        self.present = list(present)
        # Takes the calls that workers make to other models.
        self.answerer: Answerer = no_models
        # Called after each change to `present`.
        self.watchers: set[Callable[[], None]] = set()

    async def open(self) -> None:
        """Returns when there are nodes to load models on. Raises StartupError."""

    def check(self) -> None:
        """Raises StartupError if no node will ever come again."""

    async def keep_up(self, demand: Callable[[], float]) -> None:
        """Runs until cancelled. `demand` gives how many nodes' worth of work there is. Raises StartupError."""
        await asyncio.Future()

    async def close(self) -> None:
        """Call it once every worker has stopped."""

    def add(self, node: Node) -> None:
        self.present.append(node)
        self._announce()

    def remove(self, node: Node) -> None:
        if node in self.present:
            self.present.remove(node)
            self._announce()

    def _announce(self) -> None:
        for watcher in list(self.watchers):
            watcher()

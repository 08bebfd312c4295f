"""Workers on this machine."""

import asyncio
import contextlib
import ctypes
import os
import resource
import socket
from collections.abc import Callable, Sequence

from opserve_server.base.config.schema import ServerSettings
from opserve_server.base.machine import granted_cores
from opserve_server.base.memory import malloc_settings, own_resident_bytes, resident_bytes
from opserve_server.base.processes import Child
from opserve_server.base.worker_protocol import Load
from opserve_server.serving.workers.memory_budget import MemoryBudget
from opserve_server.serving.workers.nodes import Cores, Nodes, Process
from opserve_server.serving.workers.shared_process import SharedProcess

_MFD_CLOEXEC = 1


def worker_environment(load: Load) -> dict[str, str]:
    # A progress bar is not a line of JSON.
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} if load.log_format == "json" else {}
    return malloc_settings(load.model.memory_limit) | quiet


def _front_bytes() -> int:
    """What the server and its proxies take."""
    others = [pid for pid, module in Child.running.copy().items() if not module.startswith("opserve_server.worker")]
    return sum(map(own_resident_bytes, (os.getpid(), *others)))


class LocalNode(Nodes):
    """It is also the whole set of nodes."""

    where = ""

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings.thread or granted_cores(), self)
        self.cores = Cores(self.threads)
        self._shared = SharedProcess(settings.log_format, settings.log_level)
        self.budget = MemoryBudget(limit, self._shared, _front_bytes) if (limit := settings.memory_budget) else None

    async def open(self) -> None:
        if self.budget:
            # Each loaded model holds a socket, here and in the shared worker.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            await self._shared.open()
            await self.budget.measure()

    async def keep_up(self, demand: Callable[[], float]) -> None:
        await (self.budget.keep() if self.budget else asyncio.Future())

    async def close(self) -> None:
        await self._shared.close()

    def start(self, load: Load) -> Process:
        return self._shared.admit() if load.shared else _LocalProcess(load)

    def release(self, load: Load) -> None:
        """Its workers use the version's own copy of the files."""


class _LocalProcess(Child):
    def __init__(self, load: Load) -> None:
        self._socket, theirs = socket.socketpair()
        self.slot_files: Sequence[int] = ()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._socket.close)
            for _ in range(load.threads + 1):
                self.slot_files = (*self.slot_files, _memory_file())
                on_failure.callback(os.close, self.slot_files[-1])
            passed = [theirs.fileno(), *self.slot_files]
            super().__init__("opserve_server.worker.main", *map(str, passed), keep=passed, env=worker_environment(load))
            on_failure.pop_all()

    async def connection(self) -> socket.socket:
        return self._socket

    def resident_bytes(self) -> int:
        return resident_bytes(self.pid)


def _memory_file() -> int:
    """Pythons that are built for an old glibc, as conda's are, have no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"opserve-slot", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor

"""Workers on this machine."""

import contextlib
import ctypes
import os
import socket
from collections.abc import Sequence

from opserve_server.base.memory import malloc_settings, resident_bytes
from opserve_server.base.processes import Child
from opserve_server.base.worker_protocol import Load
from opserve_server.serving.workers.nodes import Cores

_MFD_CLOEXEC = 1


def worker_environment(load: Load) -> dict[str, str]:
    # A progress bar is not a line of JSON.
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} if load.log_format == "json" else {}
    return malloc_settings(load.model.memory_limit) | quiet


class LocalNode:
    where = ""

    def __init__(self, threads: int) -> None:
        self.cores = Cores(threads)

    def start(self, load: Load) -> "_LocalProcess":
        return _LocalProcess(load)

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
        with contextlib.suppress(OSError):
            return resident_bytes(self.pid)
        return 0


def _memory_file() -> int:
    """Pythons that are built for an old glibc, as conda's are, have no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"opserve-slot", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor

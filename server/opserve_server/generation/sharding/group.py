"""Starts the ranks through MPI, talks to them, and finds out how they end."""

import contextlib
import importlib.metadata
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import cast

from opserve_protos.dtypes import Array
from opserve_server.base.errors import StartupError, describe
from opserve_server.base.processes import Exit, kill_group_on_hangup
from opserve_server.generation.sharding.layout import Rank
from opserve_server.generation.sharding.protocol import Copy, Forward, Load, Reserve

_log = logging.getLogger(__name__)
# MPICH's launcher for one machine. The usual one listens on every interface, and its ranks leave its process group.
_LAUNCHER = "mpiexec.gforker"
# Left to itself, each rank would also listen on a TCP port.
_SHARED_MEMORY_ONLY = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"}
# The launcher refuses more than 193 variables, which a container may well have.
_INHERITED = re.compile(r"(PATH|HOME|TMPDIR|LANG)$|(LC|LD|MALLOC|OPENBLAS|ORT|CUDA|MPIR|UCX)_|PYTHON")
_EXIT_REPORT = re.compile(r"\[\d+\](\d+):Return code = (\d+)(?:, signaled with (.+))?")
_SIGNALS = {signal.strsignal(member): member.name for member in signal.Signals}
# What the launcher sends to the ranks that are left.
_CLEANING_UP = ("SIGINT", "SIGQUIT")


class GroupEnded(Exception):
    """The text is a clause, such as "rank 1 of 2 was killed by SIGKILL"."""


def find_launcher() -> Path:
    """Raises StartupError."""
    try:
        importlib.metadata.version("mpi4py")
        files = importlib.metadata.files("mpich") or ()
    except importlib.metadata.PackageNotFoundError:
        files = ()
    for file in files:
        if file.name == _LAUNCHER:
            return Path(str(file.locate()))
    raise StartupError("tensor_parallel_size needs mpi4py and mpich; install opserve's `mpi` extra")


class Group:
    """Ranks that live and die together, and never outlive this process. One thread may `ask` at a time."""

    def __init__(self, launcher: Path, size: int) -> None:
        self._connections, theirs = zip(*(Pipe() for _ in range(size)), strict=True)
        descriptors = [connection.fileno() for connection in theirs]
        rank = [sys.executable, "-P", "-m", "opserve_server.generation.sharding.rank", *map(str, descriptors)]
        inherited = {name: value for name, value in os.environ.items() if _INHERITED.match(name)}
        tether, self._lifeline = Pipe(duplex=False)
        with contextlib.ExitStack() as passed:
            for connection in (tether, *theirs):
                passed.enter_context(connection)
            self._launcher = subprocess.Popen(
                [launcher, "-exitinfo", "-n", str(size), *rank],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[tether.fileno(), *descriptors],
                env=inherited | _SHARED_MEMORY_ONLY,
                start_new_session=True,
                errors="replace",
            )
            kill_group_on_hangup(tether.fileno(), self._launcher.pid)
        # Why and when it ended, once it has.
        self.cause, self.ended_at = "", 0.0
        self._ending = threading.Lock()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def ask(self, message: Load | Reserve | Forward | Copy) -> dict[str, Array]:
        """The first rank's answer, once all have answered. Raises GroupEnded."""
        try:
            return self._exchange(message)
        except (EOFError, OSError):
            raise GroupEnded(self.wait()) from None
        except Exception as fault:
            # What is still unread would be taken for the next answer.
            self.end(str(fault) if isinstance(fault, GroupEnded) else f"the worker failed: {describe(fault)}")
            raise GroupEnded(self.cause) from None

    def wait(self) -> str:
        """Returns the cause, once the group has ended."""
        self._watcher.join()
        return self.cause

    def end(self, cause: str) -> None:
        with self._ending:
            if not self.cause:
                self.ended_at, self.cause = time.monotonic(), cause
            self._lifeline.close()

    def _exchange(self, message: object) -> dict[str, Array]:
        answers: dict[Connection, dict[str, Array]] = {}
        for connection in self._connections:
            connection.send(message)
        while waiting := [connection for connection in self._connections if connection not in answers]:
            for connection in cast(list[Connection], wait(waiting)):
                answers[connection] = answer = connection.recv()
                if isinstance(answer, Exception):
                    rank = Rank(self._connections.index(connection), len(self._connections))
                    raise GroupEnded(f"{rank} failed: {answer}")
        return answers[self._connections[0]]

    def _watch(self) -> None:
        deaths = {}
        with self._launcher as launcher:
            for line in launcher.stdout or ():
                if report := _EXIT_REPORT.search(line):
                    name = _SIGNALS.get(report[3], report[3])
                    how = f"was killed by {name}" if name else f"exited with status {report[2]}"
                    deaths[f"{Rank(int(report[1]), len(self._connections))} {how}"] = name in _CLEANING_UP
                elif line.strip():
                    _log.warning("MPI: %s", line.rstrip())
        self.end(min(deaths, key=deaths.__getitem__, default=f"mpiexec {Exit.of(launcher.returncode)}"))

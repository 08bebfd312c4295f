"""Child processes that cannot outlive the server."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self


@dataclass(frozen=True)
class Exit:
    """How a process ended. Decisions go by `status`; as text, it is a phrase such as "was killed by SIGSEGV"."""

    # As `subprocess` gives it, or None if the process vanished with its machine.
    status: int | None
    description: str

    @classmethod
    def of(cls, status: int) -> Self:
        names = {member.value: member.name for member in signal.Signals}
        return cls(
            status, f"was killed by {names.get(-status, -status)}" if status < 0 else f"exited with status {status}"
        )

    def __str__(self) -> str:
        return self.description


class Child:
    """`python -m MODULE` in a session of its own, so that Ctrl-C reaches only the server.

    Make it on the event loop.
    """

    # The module of each one that is running, by its process id.
    running: ClassVar[dict[int, str]] = {}

    def __init__(
        self, module: str, *arguments: str, keep: Sequence[int] = (), env: Mapping[str, str] | None = None
    ) -> None:
        theirs, self._lifeline = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs, *keep],
                # NumPy would start a thread for each core in every process.
                env={"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ, **(env or {})},
                start_new_session=True,
            )
            kill_group_on_hangup(theirs, self._process.pid)
        except OSError:
            os.close(self._lifeline)
            raise
        finally:
            os.close(theirs)
        self.pid = self._process.pid
        self.running[self.pid] = module
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[Exit] = loop.create_future()
        threading.Thread(target=self._wait, args=[loop], daemon=True).start()

    def terminate(self) -> None:
        self._process.terminate()

    def signal_group(self, number: int) -> None:
        """Signal it, and whatever it started."""
        if not self.exited.done():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        self._process.kill()

    async def wait(self, patience_s: float | None = None) -> Exit:
        """Wait for the exit, and kill the child if it takes longer than `patience_s`."""
        await asyncio.wait([self.exited], timeout=patience_s)
        self.kill()
        return await asyncio.shield(self.exited)

    def _wait(self, loop: asyncio.AbstractEventLoop) -> None:
        code = self._process.wait()
        self.running.pop(self.pid, None)
        # Ends whatever the child started.
        os.close(self._lifeline)
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(self.exited.set_result, Exit.of(code))


def kill_group_on_hangup(pipe: int, group: int) -> None:
    """Have Linux SIGKILL `group` when the pipe's other end closes, as it does however we die.

    Unlike a parent-death signal this reaches grandchildren, and needs no code in the child.
    """
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)

"""The one process in which small models run side by side. To the server, each of them is a worker like any other."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Sequence

from opserve_server.base.memory import malloc_settings, resident_set_bytes
from opserve_server.base.processes import Child, Exit
from opserve_server.base.worker_protocol import TENANT_NUMBER

_LEFT = Exit(0, "left the shared worker")
# A tenant that has not ended this long after the server let it go is stuck, and holds a core or memory.
_LINGER_S = 10.0


class SharedProcess:
    """It gets each tenant's connection with a number, and sends the number back when that tenant has ended.

    It sends 0 once it is ready. If it dies, all its tenants end with it, and the next tenant starts another.
    """

    def __init__(self, log_format: str, log_level: str) -> None:
        self._arguments = log_format, log_level
        self._child: Child | None = None
        self._tenants: dict[int, _Tenant] = {}
        self._numbers = itertools.count(1)
        self._ready = asyncio.Event()
        self.empty_bytes = 0

    async def open(self) -> None:
        """Start it ahead of the first request."""
        self._running()
        await self._ready.wait()

    async def close(self) -> None:
        if self._child:
            await self._child.wait(0)

    def resident_bytes(self) -> int:
        with contextlib.suppress(OSError):
            return resident_set_bytes(self._child.pid) if self._child else 0
        return 0

    def admit(self) -> "_Tenant":
        """Raises OSError."""
        child, number = self._running(), next(self._numbers)
        ours, theirs = socket.socketpair()
        # A process that has just died is about to end this tenant too.
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._control, [TENANT_NUMBER.pack(number)], [theirs.fileno()])
        self._tenants[number] = _Tenant(ours, child)
        return self._tenants[number]

    def _running(self) -> Child:
        if not self._child:
            control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                passed = theirs.fileno()
                self._child = Child(
                    "opserve_server.worker.shared", str(passed), *self._arguments, keep=[passed], env=_MALLOC
                )
            self._control = control
            control.setblocking(False)
            self._following = asyncio.create_task(self._follow(self._child, control))
        return self._child

    async def _follow(self, child: Child, control: socket.socket) -> None:
        with control:
            with contextlib.suppress(ConnectionError):
                while message := await asyncio.get_running_loop().sock_recv(control, TENANT_NUMBER.size):
                    if number := TENANT_NUMBER.unpack(message)[0]:
                        self._tenants.pop(number).end(_LEFT)
                    else:
                        self.empty_bytes = self.resident_bytes()
                        self._ready.set()
            how = await child.wait()
        self._child = None
        self._ready.set()
        while self._tenants:
            self._tenants.popitem()[1].end(how)


# Weights go back to the system when their model leaves, and do not stay as holes between other models' blocks.
_MALLOC = malloc_settings(None) | {"MALLOC_MMAP_THRESHOLD_": str(2**20)}


class _Tenant:
    slot_files: Sequence[int] = ()

    def __init__(self, connection: socket.socket, child: Child) -> None:
        self._connection = connection
        # A thread cannot be killed by itself.
        self.kill = child.kill
        self._exited: asyncio.Future[Exit] = asyncio.Future()
        self._lingering: asyncio.TimerHandle | None = None

    async def connection(self) -> socket.socket:
        return self._connection

    async def wait(self, patience_s: float | None = None) -> Exit:
        """The server goes on without one that takes too long. Only if it then lingers is the process killed."""
        await asyncio.wait([self._exited], timeout=patience_s)
        if not self._exited.done():
            self._exited.set_result(_LEFT)
            self._lingering = asyncio.get_running_loop().call_later(_LINGER_S, self.kill)
        return self._exited.result()

    def resident_bytes(self) -> int:
        return 0

    def end(self, how: Exit) -> None:
        if self._lingering:
            self._lingering.cancel()
        if not self._exited.done():
            self._exited.set_result(how)

"""The server's handle on one worker process, wherever it runs."""

import asyncio
import enum
import itertools
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opserve_server.base.channel import AsyncChannel
from opserve_server.base.errors import StartupError
from opserve_server.base.processes import Exit
from opserve_server.base.storage import Stamp
from opserve_server.base.worker_protocol import (
    EXIT_DEVICE_LOST,
    EXIT_OUT_OF_MEMORY,
    Answer,
    Ask,
    Done,
    Forget,
    Load,
    Loaded,
    NeedsOwnProcess,
    Pause,
    Progress,
    Pull,
    Read,
    Run,
    Stop,
)
from opserve_server.serving.op_totals import WorkerValues
from opserve_server.serving.workers.asked_calls import Answerer, AskedCalls
from opserve_server.serving.workers.nodes import Node

# How long ops have to close.
_CLOSE_S = 5.0


class ExitReason(enum.Enum):
    CRASHED = enum.auto()
    # By SIGKILL, as from an operator or from a kernel that is short of memory.
    KILLED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    DEVICE_LOST = enum.auto()
    NODE_LOST = enum.auto()


_BY_STATUS: dict[int | None, tuple[ExitReason, str]] = {
    -signal.SIGKILL: (ExitReason.KILLED, ""),
    EXIT_OUT_OF_MEMORY: (ExitReason.OUT_OF_MEMORY, "ran out of memory"),
    EXIT_DEVICE_LOST: (ExitReason.DEVICE_LOST, "lost its GPU"),
    None: (ExitReason.NODE_LOST, ""),
}


@dataclass(frozen=True)
class WorkerExit:
    reason: ExitReason
    # A phrase such as "was killed by SIGSEGV", for messages only.
    description: str
    # Whether it was running no batch.
    idle: bool

    def __str__(self) -> str:
        return self.description


class DiedLoading(StartupError):
    """Unlike a refusal, this may be no fault of the model's files."""


class NotShared(StartupError):
    """The shared worker declined the model. Its argument is the NeedsOwnProcess."""


class WorkerHandle:
    """To run a batch: `take_slot`, `send` it, `receive` until it is done, and `free_slot`."""

    # Set once it has loaded.
    loaded: Loaded
    loaded_at: float
    op_values: WorkerValues
    # Whether another has taken over from it, because it is stuck.
    dismissed = False
    # Whether the memory budget has stopped it, and when it last finished a batch.
    evicted = False
    worked_at: float | None = None
    exit: WorkerExit | None = None

    def __init__(self, load: Load, node: Node, stamps: dict[Path, Stamp], answerer: Answerer) -> None:
        """`stamps` gets how each path looked when the worker read it. Raises OSError."""
        self.node, self._load, self._stamps = node, load, stamps
        self.shared = load.shared
        self._process = process = node.start(load)
        self._channel = AsyncChannel(self._deliver, process.slot_files)
        self._loading: asyncio.Future[Loaded | StartupError | NeedsOwnProcess] = asyncio.Future()
        self._inboxes: dict[int, asyncio.Queue[Progress | Done | Stop | WorkerExit]] = {}
        self._calls = AskedCalls(load.model.name, answerer, self.send)
        # Ends once the process has, and all that it sent has been read.
        self.ended = asyncio.create_task(self._watch())

    async def load(self) -> None:
        """Raises StartupError. If it fails or is cancelled, the process is gone."""
        try:
            outcomes: list[asyncio.Future[Any]] = [self._loading, self.ended]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not self._loading.done():
                raise DiedLoading(f"its worker{self.node.where} {self.ended.result()} while loading")
            if isinstance(answer := self._loading.result(), StartupError):
                raise StartupError(str(answer) + (self.node.where and f" (its worker{self.node.where})"))
            if isinstance(answer, NeedsOwnProcess):
                raise NotShared(answer)
        except BaseException:
            await self._process.wait(0)
            raise
        self.loaded, self.loaded_at = answer, time.monotonic()
        self.op_values = WorkerValues(answer.metrics, answer.reading)

    @property
    def idempotent(self) -> bool:
        """Whether a request of its may run again."""
        return self.loaded.metadata.idempotent and not self._calls.sent_step

    @property
    def busy_slots(self) -> int:
        return len(self._inboxes)

    def take_slot(self) -> int:
        slot = next(slot for slot in itertools.count() if slot not in self._inboxes)
        self._inboxes[slot] = asyncio.Queue()
        self.node.cores.busy += self.busy_slots <= self.loaded.capacity.cores
        return slot

    def free_slot(self, slot: int) -> None:
        del self._inboxes[slot]
        self.worked_at = time.monotonic()
        if self.busy_slots < self.loaded.capacity.cores:
            self.node.cores.release()

    def send(self, message: Load | Run | Pause | Stop | Answer | Forget) -> None:
        self._channel.send(message, message.slot if isinstance(message, Run) else None)

    async def receive(self, slot: int, due_at: float | None) -> Progress | Done | Stop | WorkerExit | None:
        """The worker's next message about a slot, or None if `due_at` comes first."""
        inbox = self._inboxes[slot]
        try:
            async with asyncio.timeout(None if due_at is None else due_at - time.monotonic()):
                return await inbox.get()
        except TimeoutError:
            # A loop that was held up finds the message and the timeout in one turn, and the worker was not late.
            return None if inbox.empty() else inbox.get_nowait()

    def _deliver(
        self, message: Progress | Done | Stop | Ask | Pull | Read | Loaded | StartupError | NeedsOwnProcess
    ) -> None:
        if isinstance(message, Progress | Done | Stop):
            if not isinstance(message, Stop) and message.reading:
                self.op_values.update(message.reading)
            if inbox := self._inboxes.get(message.slot):
                inbox.put_nowait(message)
        elif isinstance(message, Ask | Pull):
            self._calls.receive(message)
        elif isinstance(message, Read):
            self._stamps[message.path] = message.stamp
        else:
            self._loading.set_result(message)

    def resident_bytes(self) -> int:
        return self.loaded.metadata.memory_bytes if self.shared else self._process.resident_bytes()

    def kill(self) -> None:
        self._process.kill()

    async def stop(self) -> None:
        self._channel.hang_up()
        await self._process.wait(_CLOSE_S)

    async def _watch(self) -> WorkerExit:
        if not (connection := await self._process.connection()):
            return self._announce(await self._process.wait())
        await self._channel.connect(connection)
        self.send(self._load)
        ending = await self._process.wait()
        # A process that the worker started, in a session of its own, could hold the socket open.
        asyncio.get_running_loop().call_later(1, self._channel.hang_up)
        await self._channel.closed.wait()
        return self._announce(ending)

    def _announce(self, ending: Exit) -> WorkerExit:
        reason, description = _BY_STATUS.get(ending.status, (ExitReason.CRASHED, ""))
        self.exit = WorkerExit(reason, description or str(ending), idle=not self._inboxes)
        self._calls.cancel_all()
        for inbox in self._inboxes.values():
            inbox.put_nowait(self.exit)
        return self.exit

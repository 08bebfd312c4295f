"""One version's workers: one on each node, as nodes come and go."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from opserve_protos.wording import counted
from opserve_server.base.storage import Stamp
from opserve_server.base.worker_protocol import Load, Loaded
from opserve_server.serving.metrics import VersionMetrics
from opserve_server.serving.workers.nodes import Node, Nodes
from opserve_server.serving.workers.supervisor import Supervisor
from opserve_server.serving.workers.worker_handle import DiedLoading, WorkerExit, WorkerHandle

# The part of `max_queue_wait_s` for which requests wait for a lost node's successor. They then get the true cause.
_PATIENCE = 0.9
_POLL_S = 0.05
# While it first loads, it may lose every node that there was, and this many more. After that it is the likely cause.
_SPARE_LOSSES = 2


class WorkerListener(Protocol):
    """The scheduler, as the group knows it."""

    def workers_changed(self) -> None:
        """The group's `in_service` or `fault` may have changed."""

    def restart_waits(self) -> None:
        """A worker has exited or come back into memory, so the load has not caused the waits so far."""

    def is_idle(self) -> bool:
        """Whether it has no request, and no caller has state in a worker."""

    def refuse_queued(self, cause: str) -> None: ...


class WorkerGroup:
    # What the newest worker said of itself. Set by `start`.
    loaded: Loaded

    def __init__(self, load: Load, nodes: Nodes, label: str, metrics: VersionMetrics, listener: WorkerListener) -> None:
        self._load, self._nodes, self._label, self._metrics, self._listener = load, nodes, label, metrics, listener
        self.answerer = nodes.answerer
        # While it is true, a new worker gets a process of its own, where its crash delays no other model.
        self.on_trial: Callable[[], bool] = lambda: False
        # Why the version is out of service, or "".
        self.fault = ""
        # How each path that was read for the first worker looked then.
        self.stamps: dict[Path, Stamp] = {}
        # For each node that takes work: the task that runs its supervisor, and the first worker that loaded there.
        self._running: dict[Node, asyncio.Task[None]] = {}
        self._first: dict[Node, WorkerHandle] = {}
        # These also cover the nodes that are finishing their work.
        self._supervisors: dict[Node, Supervisor] = {}
        self._winding_up: set[asyncio.Task[None]] = set()
        self._started = self._stopping = self._stranded = False
        self._losses = 0
        self._stranding: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    @property
    def in_service(self) -> list[WorkerHandle]:
        """Those that take requests."""
        workers = (self._supervisors[node].worker for node in self._running)
        return [worker for worker in workers if worker and not worker.exit]

    @property
    def alive(self) -> list[WorkerHandle]:
        return [worker for supervisor in self._supervisors.values() for worker in supervisor.alive]

    @property
    def asleep(self) -> bool:
        """Whether it has left memory, and comes back at `wake`."""
        return any(supervisor.asleep for supervisor in self._supervisors.values())

    @property
    def waking(self) -> bool:
        return any(supervisor.waking for supervisor in self._supervisors.values())

    def wake(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.wake()

    async def start(self) -> None:
        """Returns once it has loaded on every node, and there is one. Raises StartupError. Call `stop` either way."""
        self._nodes.watchers.add(self._follow_nodes)
        self._follow_nodes()
        bearable = len(self._running) + _SPARE_LOSSES
        while not self._running or self._running.keys() - self._first.keys():
            if self._losses > bearable:
                raise DiedLoading(
                    f"{counted(self._losses, 'replica')} were lost while it loaded; their nodes may lack the memory"
                )
            self._changed.clear()
            await self._changed.wait()
            for task in filter(asyncio.Task.done, self._running.values()):
                task.result()
        self._started = True

    def early_exit(self) -> WorkerExit | None:
        """How the first worker of a node that is still there has ended, if it has."""
        return next((worker.exit for worker in self._first.values() if worker.exit and not worker.evicted), None)

    def dismiss(self, worker: WorkerHandle) -> None:
        if supervisor := self._supervisors.get(worker.node):
            supervisor.dismiss(worker)

    async def stop(self) -> None:
        self._stopping = True
        self._nodes.watchers.discard(self._follow_nodes)
        for node in list(self._running):
            self._leave(node)
        self.on_change()
        await asyncio.gather(*self._winding_up)

    def on_load(self, worker: WorkerHandle) -> None:
        self.loaded = worker.loaded
        self._first.setdefault(worker.node, worker)
        self._changed.set()
        self._metrics.ops.add(worker.op_values)
        worker.ended.add_done_callback(lambda _: self._metrics.ops.remove(worker.op_values))
        worker.ended.add_done_callback(lambda _: self._listener.restart_waits())
        if self.waking:
            self._listener.restart_waits()

    def on_change(self) -> None:
        self._update_fault()
        self._listener.workers_changed()

    def is_idle(self) -> bool:
        return self._listener.is_idle()

    def on_no_room(self, cause: str) -> None:
        self._listener.refuse_queued(cause)

    def _update_fault(self) -> None:
        supervisors = [self._supervisors[node] for node in self._running]
        if self.in_service and self._stranding:
            self._stranding.cancel()
            self._stranding, self._stranded = None, False
        if supervisors and all(supervisor.fault for supervisor in supervisors):
            self.fault = supervisors[0].fault
        else:
            self.fault = "its replicas are gone, and no other has loaded it yet" if self._stranded else ""

    def _follow_nodes(self) -> None:
        gone = self._running.keys() - set(self._nodes.present)
        self._losses += len(gone)
        for node in gone:
            self._leave(node)
        for node in self._nodes.present:
            if node not in self._running:
                supervisor = self._supervisors[node] = Supervisor(self._load, node, self._label, self._metrics, self)
                task = self._running[node] = asyncio.create_task(supervisor.run(insist=self._started))
                task.add_done_callback(lambda _: self._changed.set())
        self._changed.set()
        self.on_change()
        if gone and self._started and not self.in_service and not self._stranding:
            wait_s = _PATIENCE * self._load.model.max_queue_wait_s
            self._stranding = asyncio.get_running_loop().call_later(wait_s, self._strand)

    def _strand(self) -> None:
        self._stranded = True
        self.on_change()

    def _leave(self, node: Node) -> None:
        self._first.pop(node, None)
        (running := self._running.pop(node)).cancel()
        self._winding_up.add(task := asyncio.create_task(self._wind_up(node, running)))
        task.add_done_callback(self._winding_up.discard)

    async def _wind_up(self, node: Node, running: asyncio.Task[None]) -> None:
        await asyncio.gather(running, return_exceptions=True)
        alive = self._supervisors[node].alive
        while not self._stopping and any(worker.busy_slots for worker in alive):
            await asyncio.sleep(_POLL_S)
        await asyncio.gather(*(worker.stop() for worker in alive))
        del self._supervisors[node]
        node.release(self._load)

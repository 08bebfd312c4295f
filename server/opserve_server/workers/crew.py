"""One version's workers: one in each place, as places come and go."""

import asyncio
from pathlib import Path
from typing import Any, Protocol

from opserve_protos.wording import counted
from opserve_server.metrics import VersionMetrics
from opserve_server.storage import Stamp
from opserve_server.workers.places import Place, Places
from opserve_server.workers.protocol import Load, Loaded, Read
from opserve_server.workers.supervisor import Supervisor
from opserve_server.workers.worker import DiedLoading, Worker

# The part of `max_queue_wait_s` for which requests wait for a lost place's successor. They then get the true cause.
_PATIENCE = 0.9
_POLL_S = 0.05
# While it first loads, it may lose every place that there was, and this many more. After that it is the likely cause.
_SPARE_LOSSES = 2


class Employer(Protocol):
    def on_message(self, worker: Worker, message: Any) -> None: ...

    def on_exit(self, worker: Worker, how: str) -> bool:
        """Returns whether the worker was running any request."""

    def on_change(self) -> None:
        """The crew's `workers` or `fault` may have changed."""

    def is_busy(self, worker: Worker) -> bool: ...


class Crew:
    # What the newest worker said of itself. Set by `start`.
    loaded: Loaded

    def __init__(self, load: Load, places: Places, label: str, metrics: VersionMetrics, employer: Employer) -> None:
        self._load, self._places, self._label, self._metrics, self._employer = load, places, label, metrics, employer
        # Those that take requests.
        self.workers: list[Worker] = []
        # Why the version is out of service, or "".
        self.fault = ""
        # How each path that was read for the first worker looked then.
        self.stamps: dict[Path, Stamp] = {}
        # For each place that takes work: the task that runs its supervisor, and the first worker that loaded there.
        self._running: dict[Place, asyncio.Task[None]] = {}
        self._first: dict[Place, Worker] = {}
        # These also cover the places that are finishing their work.
        self._supervisors: dict[Place, Supervisor] = {}
        self._winding_up: set[asyncio.Task[None]] = set()
        self._started = self._stopping = self._stranded = False
        self._losses = 0
        self._stranding: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    @property
    def alive(self) -> list[Worker]:
        return [worker for supervisor in self._supervisors.values() for worker in supervisor.alive]

    async def start(self) -> None:
        """Returns once it has loaded in every place, and there is one. Raises StartupError. Call `stop` either way."""
        self._places.watchers.add(self._follow_places)
        self._follow_places()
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

    def early_death(self) -> str:
        """How the first worker of a place that is still there has ended, or ""."""
        return next((worker.ended.result() for worker in self._first.values() if worker.ended.done()), "")

    def dismiss(self, worker: Worker) -> None:
        if supervisor := self._supervisors.get(worker.place):
            supervisor.dismiss(worker)

    async def stop(self) -> None:
        self._stopping = True
        self._places.watchers.discard(self._follow_places)
        for place in list(self._running):
            self._leave(place)
        self.on_change()
        await asyncio.gather(*self._winding_up)

    def on_load(self, worker: Worker) -> None:
        self.loaded = worker.loaded
        self._first.setdefault(worker.place, worker)
        self._changed.set()

    def on_message(self, worker: Worker, message: Any) -> None:
        if isinstance(message, Read):
            self.stamps[message.path] = message.stamp
        else:
            self._employer.on_message(worker, message)

    def on_exit(self, worker: Worker, how: str) -> bool:
        self._take_stock()
        return self._employer.on_exit(worker, how)

    def on_change(self) -> None:
        self._take_stock()
        self._employer.on_change()

    def _take_stock(self) -> None:
        supervisors = [self._supervisors[place] for place in self._running]
        self.workers = [supervisor.worker for supervisor in supervisors if supervisor.worker]
        if self.workers and self._stranding:
            self._stranding.cancel()
            self._stranding, self._stranded = None, False
        if supervisors and all(supervisor.fault for supervisor in supervisors):
            self.fault = supervisors[0].fault
        else:
            self.fault = "its replicas are gone, and no other has loaded it yet" if self._stranded else ""

    def _follow_places(self) -> None:
        gone = self._running.keys() - set(self._places.present)
        self._losses += len(gone)
        for place in gone:
            self._leave(place)
        for place in self._places.present:
            if place not in self._running:
                supervisor = self._supervisors[place] = Supervisor(self._load, place, self._label, self._metrics, self)
                task = self._running[place] = asyncio.create_task(supervisor.run(insist=self._started))
                task.add_done_callback(lambda _: self._changed.set())
        self._changed.set()
        self.on_change()
        if gone and self._started and not self.workers and not self._stranding:
            wait_s = _PATIENCE * self._load.model.max_queue_wait_s
            self._stranding = asyncio.get_running_loop().call_later(wait_s, self._strand)

    def _strand(self) -> None:
        self._stranded = True
        self.on_change()

    def _leave(self, place: Place) -> None:
        self._first.pop(place, None)
        (running := self._running.pop(place)).cancel()
        self._winding_up.add(task := asyncio.create_task(self._wind_up(place, running)))
        task.add_done_callback(self._winding_up.discard)

    async def _wind_up(self, place: Place, running: asyncio.Task[None]) -> None:
        await asyncio.gather(running, return_exceptions=True)
        alive = self._supervisors[place].alive
        while not self._stopping and any(map(self._employer.is_busy, alive)):
            await asyncio.sleep(_POLL_S)
        await asyncio.gather(*(worker.stop() for worker in alive))
        del self._supervisors[place]
        place.release(self._load)

"""Keeps one version supplied with a worker."""

import asyncio
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from opserve_server.faults import StartupError, describe
from opserve_server.metrics import VersionMetrics
from opserve_server.storage import Stamp
from opserve_server.workers.protocol import Load, Loaded, Read
from opserve_server.workers.worker import Worker

_log = logging.getLogger(__name__)
# A worker that lasts this long wipes the slate.
_STABLE_S = 10.0
# This many workers in a row that do not load, or die with nothing to do, put the version out of service.
_MAX_FAILURES = 3
# It is back in service once a worker has lasted this long.
_PROBATION_S = 3.0


def restart_delay_s(restarts: int, out_of_service: bool) -> float:
    """While in service the pause stays short, since callers are waiting."""
    return min(0.1 * (2.0 ** min(restarts, 20) - 1), 30.0 if out_of_service else 0.3)


class Listener(Protocol):
    def on_message(self, worker: Worker, message: Any) -> None: ...

    def on_exit(self, worker: Worker, how: str) -> bool:
        """Returns whether the worker was running any request."""

    def on_change(self) -> None:
        """The supervisor's `worker` or `fault` has changed."""


class Supervisor:
    # What the newest worker said of itself. Set by `start`.
    loaded: Loaded
    _load_timeout_s: float

    def __init__(self, load: Load, label: str, metrics: VersionMetrics, listener: Listener) -> None:
        self._load, self._label, self._metrics, self._listener = load, label, metrics, listener
        # The one that takes requests, if there is one.
        self.worker: Worker | None = None
        # Why the version is out of service, or "".
        self.fault = ""
        # How each path that the first worker read looked then.
        self.stamps: dict[Path, Stamp] = {}
        self.alive: set[Worker] = set()
        self._dismissed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Raises StartupError."""
        began = time.monotonic()
        self.worker = await self._new_worker()
        self._load_timeout_s = max(5 * (time.monotonic() - began), self._load.model.max_queue_wait_s, _STABLE_S)
        self._load = replace(self._load, copied=True)
        self._task = asyncio.create_task(self._supervise(self.worker))

    def dismiss(self, worker: Worker) -> None:
        """Give `worker` no more requests, and start another. The caller kills it when it has ended its work."""
        if worker is self.worker:
            self.worker = None
            self._dismissed.set()

    async def stop(self) -> None:
        self.worker = None
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await asyncio.gather(*(worker.stop() for worker in self.alive))

    async def _supervise(self, worker: Worker) -> None:
        restarts = failures = 0
        while True:
            cause, idle = await self._serve(worker)
            if time.monotonic() - worker.loaded_at > _STABLE_S:
                restarts = failures = 0
            failures = failures + 1 if idle else 0
            while True:
                if failures >= _MAX_FAILURES or self.fault:
                    self.fault = f"it cannot stay up: {cause}"
                    self._listener.on_change()
                delay_s = restart_delay_s(restarts, bool(self.fault))
                _log.error("%s: %s; starting another worker in %.1f s", self._label, cause, delay_s)
                await asyncio.sleep(delay_s)
                restarts += 1
                self._metrics.restarts += 1
                try:
                    worker = await asyncio.wait_for(self._new_worker(), self._load_timeout_s)
                    break
                except TimeoutError:
                    cause, failures = f"a new worker did not load in {self._load_timeout_s:.0f} s", _MAX_FAILURES
                except StartupError as fault:
                    cause, failures = str(fault), failures + 1

    async def _serve(self, worker: Worker) -> tuple[str, bool]:
        """Keep `worker` in service while it lasts. Returns why it left, and whether it died idle."""
        if self.fault and not (await asyncio.wait([worker.ended], timeout=_PROBATION_S))[0]:
            self.fault = ""
            _log.info("%s is back in service", self._label)
        self._dismissed.clear()
        if not worker.ended.done():
            self.worker = worker
            self._listener.on_change()
        dismissed: asyncio.Task[Any] = asyncio.create_task(self._dismissed.wait())
        try:
            await asyncio.wait([worker.ended, dismissed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            dismissed.cancel()
        if self._dismissed.is_set():
            return "its worker is stuck in a request", False
        return f"its worker {worker.ended.result()}", worker.died_idle

    async def _new_worker(self) -> Worker:
        try:
            worker = Worker(self._load, self._receive)
        except OSError as fault:
            raise StartupError(f"cannot start a worker: {describe(fault)}") from None
        await worker.load()
        self.loaded = worker.loaded
        self.alive.add(worker)
        worker.ended.add_done_callback(lambda ended: None if ended.cancelled() else self._bury(worker, ended.result()))
        return worker

    def _bury(self, worker: Worker, how: str) -> None:
        """Runs once for each worker that loaded, however it came to end."""
        self.alive.discard(worker)
        if worker is self.worker:
            self.worker = None
        worker.died_idle = not self._listener.on_exit(worker, how)

    def _receive(self, worker: Worker, message: Any) -> None:
        if isinstance(message, Read):
            self.stamps[message.path] = message.stamp
        else:
            self._listener.on_message(worker, message)

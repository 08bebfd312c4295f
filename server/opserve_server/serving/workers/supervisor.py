"""Keeps one version supplied with a worker on one node."""

import asyncio
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from opserve_server.base.errors import StartupError, describe
from opserve_server.base.storage import Stamp
from opserve_server.base.worker_protocol import Load
from opserve_server.serving.metrics import VersionMetrics
from opserve_server.serving.workers.nodes import Node
from opserve_server.serving.workers.worker_handle import WorkerHandle

_log = logging.getLogger(__name__)
# A worker that lasts this long resets the counts of restarts and failures.
_STABLE_S = 10.0
# This many workers in a row that do not load, or die with nothing to do, put the version out of service.
_MAX_FAILURES = 3
# It is back in service once a worker has lasted this long.
_PROBATION_S = 3.0


def _restart_delay_s(restarts: int, out_of_service: bool) -> float:
    """While in service the pause stays short, since callers are waiting."""
    return min(0.1 * (2.0 ** min(restarts, 20) - 1), 30.0 if out_of_service else 0.3)


class SupervisorListener(Protocol):
    """The worker group, as a supervisor knows it."""

    stamps: dict[Path, Stamp]

    def on_load(self, worker: WorkerHandle) -> None: ...

    def on_change(self) -> None:
        """A worker has come into service or left it, or a `fault` has changed."""


class Supervisor:
    def __init__(
        self, load: Load, node: Node, label: str, metrics: VersionMetrics, listener: SupervisorListener
    ) -> None:
        self._load, self._node, self._label, self._metrics, self._listener = load, node, label, metrics, listener
        # The one that takes requests, if there is one.
        self.worker: WorkerHandle | None = None
        # Why the version is out of service here, or "".
        self.fault = ""
        self.alive: set[WorkerHandle] = set()
        # The first load that works shows how long one should take.
        self._load_timeout_s: float | None = None
        self._restarts = self._failures = 0
        self._dismissed = asyncio.Event()

    async def run(self, *, insist: bool) -> None:
        """Runs until cancelled. Raises StartupError if the first worker does not load, unless it is to `insist`."""
        try:
            worker = await self._new_worker()
        except StartupError as fault:
            if not insist:
                raise
            worker = await self._replace(str(fault), failed=True)
        while True:
            cause, idle = await self._serve(worker)
            if time.monotonic() - worker.loaded_at > _STABLE_S:
                self._restarts = self._failures = 0
            worker = await self._replace(cause, failed=idle)

    def dismiss(self, worker: WorkerHandle) -> None:
        """Give `worker` no more requests, and start another. The caller kills it when it has ended its work."""
        worker.dismissed = True
        if worker is self.worker:
            self.worker = None
            self._dismissed.set()
            self._listener.on_change()

    async def _replace(self, cause: str, *, failed: bool) -> WorkerHandle:
        self._failures = self._failures + 1 if failed else 0
        while True:
            if self._failures >= _MAX_FAILURES or self.fault:
                self.fault = f"it cannot stay up: {cause}"
                self._listener.on_change()
            delay_s = _restart_delay_s(self._restarts, bool(self.fault))
            _log.error("%s: %s; starting another worker in %.1f s", self._label, cause, delay_s)
            await asyncio.sleep(delay_s)
            self._restarts += 1
            self._metrics.restarts += 1
            try:
                async with asyncio.timeout(self._load_timeout_s):
                    return await self._new_worker()
            except TimeoutError:
                cause, self._failures = f"a new worker did not load in {self._load_timeout_s:.0f} s", _MAX_FAILURES
            except StartupError as fault:
                cause, self._failures = str(fault), self._failures + 1

    async def _serve(self, worker: WorkerHandle) -> tuple[str, bool]:
        """Keep `worker` in service while it lasts. Returns why it left, and whether it died idle."""
        if self.fault and not (await asyncio.wait([worker.ended], timeout=_PROBATION_S))[0]:
            self.fault = ""
            _log.info("%s is back in service%s", self._label, self._node.where)
        self._dismissed.clear()
        if not worker.ended.done():
            self.worker = worker
            self._listener.on_change()
        dismissed: asyncio.Task[Any] = asyncio.create_task(self._dismissed.wait())
        try:
            await asyncio.wait([worker.ended, dismissed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            dismissed.cancel()
        self.worker = None
        if self._dismissed.is_set():
            return f"its worker{self._node.where} is stuck in a request", False
        return f"its worker{self._node.where} {worker.ended.result()}", worker.ended.result().idle

    async def _new_worker(self) -> WorkerHandle:
        began = time.monotonic()
        try:
            worker = WorkerHandle(self._load, self._node, self._listener.stamps)
        except OSError as fault:
            raise StartupError(f"cannot start a worker: {describe(fault)}") from None
        await worker.load()
        if self._load_timeout_s is None:
            self._load_timeout_s = max(5 * (time.monotonic() - began), self._load.model.max_queue_wait_s, _STABLE_S)
            self._load = replace(self._load, copied=True)
        self.alive.add(worker)
        worker.ended.add_done_callback(lambda _: self.alive.discard(worker))
        self._listener.on_load(worker)
        return worker

"""Keeps one version supplied with a worker on one node."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from opserve_server.base.errors import StartupError, describe
from opserve_server.base.storage import Stamp
from opserve_server.base.worker_protocol import Load
from opserve_server.serving.metrics import VersionMetrics
from opserve_server.serving.workers.asked_calls import Answerer
from opserve_server.serving.workers.memory_budget import MemoryBudget, NoRoom, Reservation
from opserve_server.serving.workers.nodes import Node
from opserve_server.serving.workers.worker_handle import DiedLoading, NotShared, WorkerHandle

_log = logging.getLogger(__name__)
# A worker that lasts this long resets the counts of restarts and failures.
_STABLE_S = 10.0
# This many workers in a row that do not load, or die with nothing to do, put the version out of service.
_MAX_FAILURES = 3
# It is back in service once a worker has lasted this long.
_PROBATION_S = 3.0
# A new worker is not evicted for this long, unless its first requests have come.
_GRACE_S = 1.5
# How often a loading worker is measured, so that others make room as it grows.
_MEASURE_S = 0.1
# A load in the shared worker that takes this long may have frozen it. The model then gets a process of its own.
_SHARED_LOAD_S = 30.0
# First guesses at a worker's memory: a model in the shared worker, and a process that has no weights yet.
_TENANT_BYTES, _PROCESS_BYTES = 16 * 2**20, 80 * 2**20


def _restart_delay_s(restarts: int, out_of_service: bool) -> float:
    """While in service the pause stays short, since callers are waiting."""
    return min(0.1 * (2.0 ** min(restarts, 20) - 1), 30.0 if out_of_service else 0.3)


class SupervisorListener(Protocol):
    """The worker group, as a supervisor knows it."""

    stamps: dict[Path, Stamp]
    answerer: Answerer
    on_trial: Callable[[], bool]

    def on_load(self, worker: WorkerHandle) -> None: ...

    def on_change(self) -> None:
        """A worker has come into service or left it, or a `fault` has changed."""

    def is_idle(self) -> bool:
        """Whether no caller would miss the worker."""

    def on_no_room(self, cause: str) -> None: ...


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
        # Whether it has no worker and starts none until `wake`; and whether it is starting that one.
        self.asleep = self.waking = False
        self._wanted = asyncio.Event()
        # Whether a fault in the shared worker may have been its doing. It then runs in a process of its own.
        self._suspect = False
        # What its next worker should take, by whether that is shared.
        self._expected_bytes = {True: _TENANT_BYTES, False: _PROCESS_BYTES + (load.model.memory_limit or 0)}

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
            if worker.evicted or (worker.shared and idle):
                self._suspect &= not worker.evicted
                worker = await self._sleep()
                continue
            if self._suspect and not worker.shared:
                self._load = replace(self._load, shared=False)
            self._suspect = True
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

    def idle_since(self) -> float | None:
        if not (worker := self.worker) or worker.busy_slots or not self._listener.is_idle():
            return None
        return worker.worked_at or (worker.loaded_at if time.monotonic() - worker.loaded_at > _GRACE_S else None)

    def evict(self) -> None:
        if worker := self.worker:
            _log.debug("%s leaves memory", self._label)
            self._metrics.evictions += 1
            worker.evicted, self.worker, self.asleep = True, None, True
            self._evicting = asyncio.create_task(worker.stop())

    def wake(self) -> None:
        if self.asleep:
            self.asleep, self.waking = False, True
            self._wanted.set()

    async def _sleep(self) -> WorkerHandle:
        """Returns a new worker once a request wants one."""
        while True:
            self.asleep = not self.waking
            self._listener.on_change()
            await self._wanted.wait()
            self._wanted.clear()
            try:
                return await self._new_worker()
            except NoRoom as fault:
                self._listener.on_no_room(str(fault))
            except (StartupError, TimeoutError) as fault:
                cause = str(fault) or "it took too long to load again"
                break
            finally:
                self.waking = False
        return await self._replace(cause, failed=True)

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
                return await self._new_worker()
            except NoRoom as fault:
                # That is no fault of the version's, so it stays in service, and its next request tries again.
                self._listener.on_no_room(cause := str(fault))
                if not (self.fault or self._load.pinned):
                    return await self._sleep()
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
        shared = self._load.shared and not (self._suspect or self._listener.on_trial())
        load, began = replace(self._load, shared=shared), time.monotonic()
        try:
            worker = await (self._start_within(self._node.budget, load) if self._node.budget else self._start(load))
        except NotShared as declined:
            # The runtime holds the weights twice while it loads them.
            self._expected_bytes[False] += 2 * declined.args[0].files_bytes
            self._load = replace(self._load, shared=False)
            return await self._new_worker()
        except DiedLoading:
            if not load.shared:
                raise
            self._suspect = True
            return await self._new_worker()
        if self._load_timeout_s is None:
            self._load_timeout_s = max(5 * (time.monotonic() - began), self._load.model.max_queue_wait_s, _STABLE_S)
            self._load = replace(self._load, copied=True)
        self.alive.add(worker)
        worker.ended.add_done_callback(lambda _: self.alive.discard(worker))
        self._listener.on_load(worker)
        return worker

    async def _start(self, load: Load, reservation: Reservation | None = None) -> WorkerHandle:
        try:
            worker = WorkerHandle(load, self._node, self._listener.stamps, self._listener.answerer)
        except OSError as fault:
            raise StartupError(f"cannot start a worker: {describe(fault)}") from None
        if reservation and not load.shared:
            reservation.measure = worker.resident_bytes
        with contextlib.ExitStack() as loading:
            if load.shared:
                loading.callback(asyncio.get_running_loop().call_later(_SHARED_LOAD_S, worker.kill).cancel)
            async with asyncio.timeout(self._load_timeout_s):
                await worker.load()
        return worker

    async def _start_within(self, budget: MemoryBudget, load: Load) -> WorkerHandle:
        reservation = Reservation(self, self._expected_bytes[load.shared], load.pinned, load.shared)
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.callback(budget.release, reservation)
            await budget.reserve(reservation, load.model.max_queue_wait_s)
            starting = asyncio.create_task(self._start(load, reservation))
            on_failure.push_async_callback(_abandon, starting)
            while not (await asyncio.wait([starting], timeout=_MEASURE_S))[0]:
                await budget.check_fit(reservation)
            worker, reservation.loaded = starting.result(), True
            if load.shared:
                reservation.size_bytes = worker.resident_bytes()
            await budget.check_fit(reservation)
            on_failure.pop_all()
        self._expected_bytes[load.shared] = reservation.size_bytes
        worker.ended.add_done_callback(lambda _: budget.release(reservation))
        return worker


async def _abandon(starting: asyncio.Task[WorkerHandle]) -> None:
    starting.cancel()
    for outcome in await asyncio.gather(starting, return_exceptions=True):
        if isinstance(outcome, WorkerHandle):
            await outcome.stop()

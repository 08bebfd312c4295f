"""One load of one version of a model, from its private copy to its retirement."""

import asyncio
import contextlib
import functools
import shutil
import tempfile
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path

from opserve_protos.metadata import ModelMetadata
from opserve_protos.wording import shown
from opserve_server.base.config.formats import Formats
from opserve_server.base.config.schema import ServerSettings
from opserve_server.base.machine import granted_cores
from opserve_server.base.storage import off_loop, stamp_of, written_times
from opserve_server.base.worker_protocol import Load
from opserve_server.serving.metrics import Levels, Metrics
from opserve_server.serving.models.discovery import Found
from opserve_server.serving.object_storage.mirror import Mirror
from opserve_server.serving.rollouts.traffic import Shadows
from opserve_server.serving.scheduling.scheduler import Scheduler
from opserve_server.serving.workers.nodes import Nodes

# Downloaders and copiers give these suffixes to a file until it is whole.
_UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", ".filepart", ".gstmp", "._COPYING_")
_LOOK_AGAIN_S = 1.0
# A load that takes longer than this lets the next one begin: at start-up, and when callers are waiting.
_TURN_S, _ON_DEMAND_TURN_S = 20.0, 0.5


@dataclass(frozen=True)
class Host:
    """What all the versions in a server share."""

    settings: ServerSettings
    formats: Formats
    nodes: Nodes
    metrics: Metrics
    scratch: Path
    mirror: Mirror
    # Bounds how many versions load at once.
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(max(granted_cores(), 2)))
    retiring: dict["Version", asyncio.Task[None]] = field(default_factory=dict)
    shadows: Shadows = field(default_factory=Shadows)
    # Work that the server finishes before it stops.
    chores: set[asyncio.Task[None]] = field(default_factory=set)

    def in_background(self, work: Coroutine[None, None, None]) -> None:
        self.chores.add(task := asyncio.create_task(work))
        task.add_done_callback(self.chores.discard)

    def retire(self, version: "Version", after: asyncio.Task[None] | None = None) -> None:
        async def retire() -> None:
            if after:
                await asyncio.wait([after])
            await version.retire()

        self.retiring[version] = task = asyncio.create_task(retire())
        task.add_done_callback(lambda _: self.retiring.pop(version))


class Version:
    def __init__(self, found: Found, number: int, host: Host) -> None:
        self.model = model = found.versions[number]
        self.native_config, self._stamps, self._formats = found.native_config, found.stamps, host.formats
        self.number, self._folder = number, found.folders.get(number)
        self._download = host.mirror.download_for(model, self._folder)
        if self._download and self._folder and host.mirror.holds(self._folder):
            self._folder = None
        # What it waits for, besides its worker.
        self.awaiting = ""
        self.metrics = host.metrics.of(model.name, str(number))
        settings = host.settings
        # A cleaner of temporary files may have taken it.
        host.scratch.mkdir(0o700, exist_ok=True)
        self._private_dir = Path(tempfile.mkdtemp(dir=host.scratch))
        budget, pinned = settings.memory_budget, model.name in settings.pin_model
        load = Load(
            self._download.model if self._download else model,
            str(number),
            host.nodes.threads,
            settings.max_body_size,
            settings.log_format,
            settings.log_level,
            self._private_dir,
            host.formats,
            budget_bytes=budget,
            pinned=pinned,
            # These limits, and a GPU's faults, are a whole process's.
            shared=bool(budget) and not pinned and model.device == "cpu" and not model.memory_limit,
        )
        self.scheduler = Scheduler(load, host.nodes, self.metrics)

    @property
    def fault(self) -> str:
        """Why it has stopped answering, or ""."""
        return self.scheduler.workers.fault

    @property
    def metadata(self) -> ModelMetadata:
        """Only once it has loaded."""
        return self.scheduler.workers.loaded.metadata

    async def download(self, serving: "Version | None", on_wait: Callable[[], None]) -> None:
        """Get what it needs from object storage, to take the place of `serving`. Raises StartupError."""

        def wait(why: str) -> None:
            self.awaiting = why
            if why:
                on_wait()

        if self._download:
            try:
                await self._download.fetch(serving._download if serving else None, wait)
            finally:
                self.awaiting = ""

    async def start(self, turns: asyncio.Semaphore, *, on_demand: bool) -> None:
        """Load it, in its turn. Raises StartupError."""
        await turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(turns.release)
            asyncio.get_running_loop().call_later(_ON_DEMAND_TURN_S if on_demand else _TURN_S, turn.close)
            await self.scheduler.workers.start()

    async def files_changed(self) -> bool:
        if self._download and self._download.outdated:
            return True
        stamps = self._stamps | self.scheduler.workers.stamps
        try:
            return await off_loop(lambda: any(stamp_of(path, self._formats) != stamp for path, stamp in stamps.items()))
        except OSError:
            return False

    async def still_for_s(self) -> float:
        """How long ago the last of its files was written."""
        paths = [path for path, stamp in self.scheduler.workers.stamps.items() if stamp]
        try:
            written_at = await off_loop(
                lambda: max((path.stat().st_ctime for path in paths if path.is_file()), default=0)
            )
        except OSError:
            return 0
        return max(time.time() - written_at, 0)

    async def until_copied(self, quiet_s: float, on_wait: Callable[[], None]) -> None:
        """Wait until nothing in its folder has changed for `quiet_s`. Any file may be the last of a copy."""
        before: dict[Path, float] = {}
        pause_s = quiet_s or _LOOK_AGAIN_S
        while folder := self._folder:
            try:
                times = await off_loop(functools.partial(written_times, folder))
            except OSError:
                # A file was renamed or removed while it looked.
                await asyncio.sleep(pause_s)
                continue
            unfinished = [path for path in times if path.name.endswith(_UNFINISHED)]
            if not times or (times == before and not unfinished):
                break
            before, newest = times, max(unfinished or times, key=times.__getitem__)
            if wait_s := pause_s if unfinished else quiet_s - min(max(time.time() - times[newest], 0), quiet_s):
                self.awaiting = f"it may still be being copied: {shown(newest.name)} is new or unfinished"
                on_wait()
                await asyncio.sleep(wait_s)
        self.awaiting = ""

    def lost_its_copy(self) -> bool:
        return bool(self.fault) and not self._private_dir.exists()

    def levels(self) -> Levels:
        workers, queue = self.scheduler.workers, self.scheduler.queue
        memory_bytes = sum(worker.resident_bytes() for worker in workers.alive)
        return Levels(not self.fault, len(queue), queue.bytes, len(workers.in_service), memory_bytes)

    async def retire(self) -> None:
        """Wait for the requests and the sequences that it has, then release everything."""
        await self.scheduler.drained()
        await self.scheduler.workers.stop()
        await off_loop(lambda: shutil.rmtree(self._private_dir, ignore_errors=True))
        if download := self._download:
            await off_loop(lambda: shutil.rmtree(download.root, ignore_errors=True))

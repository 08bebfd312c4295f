"""One load of one version of a model, from its private copy to its retirement."""

import asyncio
import contextlib
import hashlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata
from opserve_protos.validation import check_request
from opserve_server.config.schema import ModelConfig, ServerSettings
from opserve_server.metrics import Levels, Metrics
from opserve_server.storage import off_loop, stamp_of
from opserve_server.workers.cores import Cores
from opserve_server.workers.memory import resident_bytes
from opserve_server.workers.pool import Pool
from opserve_server.workers.protocol import Load, Loaded


@dataclass(frozen=True)
class Host:
    """What the server lends to each of its versions."""

    settings: ServerSettings
    cores: Cores
    metrics: Metrics
    scratch: Path


class Version:
    def __init__(self, model: ModelConfig, number: int, host: Host) -> None:
        self.model = model
        self.number = number
        self.metrics = host.metrics.of(model.name, str(number))
        self._settings = settings = host.settings
        self._private_dir = Path(tempfile.mkdtemp(dir=host.scratch))
        load = Load(model, host.cores.count, settings.log_format, settings.log_level, self._private_dir)
        self.pool = Pool(load, str(number), host.cores, self.metrics)
        self._described: tuple[Loaded, ModelMetadata] | None = None

    @property
    def fault(self) -> str:
        """Why it has stopped answering, or ""."""
        return self.pool.supervisor.fault

    @property
    def metadata(self) -> ModelMetadata:
        """Only once it has loaded. A restarted worker can bring a user's changed op, and so another signature."""
        loaded = self.pool.supervisor.loaded
        if self._described is None or self._described[0] is not loaded:
            metadata = ModelMetadata(
                name=self.model.name,
                version=str(self.number),
                signature_id=hashlib.sha256(repr(loaded.inputs).encode()).hexdigest()[:16],
                max_request_bytes=self._settings.max_body_size,
                **vars(loaded),
            )
            self._described = loaded, metadata
        return self._described[1]

    async def load(self) -> None:
        """Raises StartupError."""
        await self.pool.supervisor.start()

    async def files_changed(self) -> bool:
        stamps = dict(self.pool.supervisor.stamps)
        try:
            return await off_loop(lambda: any(stamp_of(path) != stamp for path, stamp in stamps.items()))
        except OSError:
            return False

    def submit(self, request: Request) -> asyncio.Future[Response]:
        check_request(request, self.metadata)
        return self.pool.submit(request)

    def levels(self) -> Levels:
        memory_bytes = 0
        for worker in self.pool.supervisor.alive:
            with contextlib.suppress(OSError):
                memory_bytes += resident_bytes(worker.pid)
        return Levels(not self.fault, len(self.pool.queue), self.pool.queue.bytes, memory_bytes)

    async def retire(self) -> None:
        """Wait for the requests that it has, then release everything."""
        while self.pool.unanswered:
            await asyncio.wait([job.answer for job in self.pool.unanswered])
        await self.pool.supervisor.stop()
        await off_loop(lambda: shutil.rmtree(self._private_dir, ignore_errors=True))

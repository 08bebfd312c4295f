"""One version of a model, from loading to retirement."""

import asyncio
import hashlib

from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata, ModelStatus, State
from opserve_protos.validation import check_request
from opserve_server.config.schema import ModelConfig
from opserve_server.faults import StartupError, without_folders
from opserve_server.workers.pool import Pool
from opserve_server.workers.protocol import Load


class Version:
    # Set once it has loaded.
    metadata: ModelMetadata

    def __init__(self, model: ModelConfig, number: str, threads: int, max_request_bytes: int) -> None:
        self.model = model
        self.number = number
        self._max_request_bytes = max_request_bytes
        self._pool = Pool(Load(model, number, threads))
        self._state: State = "loading"
        self._fault = ""

    @property
    def ready(self) -> bool:
        return self._state == "ready" and not self._pool.fault

    def status(self) -> ModelStatus:
        fault = without_folders(self._fault or self._pool.fault)
        return ModelStatus(self.model.name, self.number, "failed" if fault else self._state, fault, self.model.optional)

    async def load(self) -> None:
        """Raises StartupError."""
        try:
            loaded = await self._pool.start()
        except StartupError as fault:
            self._state, self._fault = "failed", str(fault)
            raise
        self.metadata = ModelMetadata(
            name=self.model.name,
            version=self.number,
            signature_id=hashlib.sha256(repr(loaded.inputs).encode()).hexdigest()[:16],
            max_request_bytes=self._max_request_bytes,
            **vars(loaded),
        )
        self._state = "ready"

    def submit(self, request: Request) -> asyncio.Future[Response]:
        check_request(request, self.metadata)
        return self._pool.submit(request)

    async def stop(self) -> None:
        await self._pool.stop()

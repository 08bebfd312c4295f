"""The models that a server has. Every dialect's requests come through here."""

import asyncio
import logging

from opserve_protos.errors import InvalidArgument, NotFound, Unavailable
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ServerStatus
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.config.schema import Config
from opserve_server.faults import StartupError
from opserve_server.machine import granted_cores
from opserve_server.repository.version import Version

_log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, config: Config) -> None:
        threads = config.server.thread or granted_cores()
        self._models = {
            model.name: Version(model, "1", threads, config.server.max_body_size) for model in config.models
        }
        self._loading = asyncio.Semaphore(max(threads, 2))

    async def load(self) -> None:
        """Raises StartupError for the first model that fails and is not optional."""
        try:
            async with asyncio.TaskGroup() as loads:
                for version in self._models.values():
                    loads.create_task(self._load(version))
        except* StartupError as faults:
            raise faults.exceptions[0] from None

    async def stop(self) -> None:
        await asyncio.gather(*(version.stop() for version in self._models.values()))

    def submit(self, request: Request) -> asyncio.Future[Response]:
        """Raises a ServingError, or gives a future that may hold one. Cancel it to drop the request."""
        return self.find(request.model, request.version).submit(request)

    def find(self, name: str, number: str) -> Version:
        """A version that can answer. `name` may be empty if there is one model, and `number` for the newest."""
        if not name and len(self._models) != 1:
            raise InvalidArgument(f"name a model; this server has {listed(self._models)}")
        version = self._models.get(name or next(iter(self._models)))
        if version is None:
            raise NotFound(
                f"unknown model {shown(name)}{suggestion(name, self._models)}; this server has {listed(self._models)}"
            )
        if number not in ("", version.number):
            raise NotFound(
                f"model {shown(version.model.name)} has no version {shown(number)}; it has {listed([version.number])}"
            )
        if not version.ready:
            status = version.status()
            why = f"failed: {status.error}" if status.error else "is still loading"
            raise Unavailable(f"model {shown(status.name)} {why}")
        return version

    def status(self) -> ServerStatus:
        versions = self._models.values()
        ready = all(version.ready or version.model.optional for version in versions)
        return ServerStatus(ready, tuple(version.status() for version in versions))

    async def _load(self, version: Version) -> None:
        try:
            async with self._loading:
                await version.load()
        except StartupError as fault:
            if not version.model.optional:
                raise StartupError(f"model {shown(version.model.name)}: {fault}") from None
            _log.error("optional model %s did not load: %s", shown(version.model.name), fault)

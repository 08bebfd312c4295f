"""Decides which models a server has, from what storage holds."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import replace

from opserve_protos.errors import Overloaded, Unavailable
from opserve_protos.metadata import ModelStatus
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.schema import Config
from opserve_server.base.errors import StartupError, without_folders
from opserve_server.serving.models.discovery import Found, Listing
from opserve_server.serving.models.listing import Lister
from opserve_server.serving.models.model import Model
from opserve_server.serving.models.version import Host

_log = logging.getLogger(__name__)
# How long optional models that are still loading can keep the server from being ready.
_OPTIONAL_WAIT_S = 60.0


class Loader:
    def __init__(self, config: Config, host: Host) -> None:
        self._config, self._host = config, host
        self._lister = Lister(config, host.formats, host.mirror)
        self.models: dict[str, Model] = {}
        # Whether `load` has returned, and whether the server is stopping.
        self.started = self.closed = False
        # Why the repository cannot be used, or "".
        self.outage = ""
        # Whether the last look could read every model's folder.
        self.found_all = True

    async def load(self) -> None:
        """Returns when the server is ready. Raises StartupError for a model that fails and is not optional."""
        await self.look()
        patience = time.monotonic() + _OPTIONAL_WAIT_S
        while True:
            required = [model for model in self.models.values() if not model.optional]
            for model in required:
                if not (model.serving or model.loading or model.awaits_first_load):
                    raise StartupError(f"model {shown(model.name)}: {model.fault}")
            awaited = self.models.values() if time.monotonic() < patience else required
            if not any(model.loading for model in awaited):
                break
            await self._pause()
        self.started = True

    async def try_all(self) -> None:
        """Returns when every model has loaded or failed. Raises StartupError if none can be tried."""
        await self.look()
        for model in self.models.values():
            model.rollout.decides = False
        await asyncio.gather(*map(_load_when_there_is_room, self.models.values()))
        while any(model.loading for model in self.models.values()):
            await self._pause()

    async def _pause(self) -> None:
        self._host.nodes.check()
        await asyncio.sleep(0.02)

    async def follow_storage(self) -> None:
        settings = self._config.server
        while settings.reload_interval and settings.model_control_mode == "poll":
            await asyncio.sleep(settings.reload_interval)
            try:
                await self.look()
            except Exception:
                _log.exception("failed to look for changed models")

    async def list_storage(self) -> Listing:
        return await self._lister.list()

    async def look(self) -> None:
        """Start the loads and retirements that storage now calls for."""
        listing = await self.list_storage()
        if listing.outage and not self.started and not listing.empty:
            raise StartupError(listing.outage)
        if not self.started:
            _check_named("--pin-model", self._config.server.pin_model, listing)
            await self._host.nodes.open()
        if listing.outage != self.outage:
            self.outage = listing.outage
            _log.warning("%s", f"{self.outage}; what is loaded keeps serving" if self.outage else "storage is back")
        faults = (found.fault and not found.refused for found in listing.models.values())
        self.found_all = not (self.outage or any(faults))
        for name, found in self._wanted(listing).items():
            if name not in self.models or found.versions or not self.outage:
                await self.take(found)
        for name in () if self.outage else self.models.keys() - listing.models.keys():
            self.drop(name)
        self._forget_retired()

    async def take(self, found: Found, *, retry: bool = False) -> Model:
        """Start to serve a model as `found` has it. With `retry`, its failed versions are tried again."""
        if self.closed:
            raise Unavailable("the server is stopping")
        if model := self.models.get(found.model.name):
            await model.update(found, retry=retry)
        else:
            model = self.models[found.model.name] = Model(found, self._host)
            if retry:
                model.wake()
        return model

    def drop(self, name: str) -> None:
        self.models.pop(name).retire()
        self._forget_retired()

    def noting_outage(self, status: ModelStatus) -> ModelStatus:
        note = status.note
        if self.outage and all(model.name != status.name for model in self._config.models):
            note = f"{without_folders(self.outage)}; what is loaded keeps serving"
        return replace(status, note="; ".join(filter(None, (self._lister.outage_of(status.name), note))))

    def _wanted(self, listing: Listing) -> dict[str, Found]:
        """In explicit mode, only the models that were named at start-up."""
        settings = self._config.server
        if settings.model_control_mode != "explicit" or "*" in settings.load_model:
            return listing.models
        _check_named("--load-model", settings.load_model, listing)
        names = (*(model.name for model in self._config.models), *settings.load_model)
        return {name: listing.models[name] for name in names}

    def _forget_retired(self) -> None:
        statuses = (status for model in self.models.values() for status in model.statuses())
        present = ((status.name, number) for status in statuses for number in (status.version, ""))
        self._host.metrics.forget_all_but(present)


async def _load_when_there_is_room(model: Model) -> None:
    while model.awaits_first_load:
        try:
            await model.first_load(math.inf)
        except Overloaded:
            continue
        except Unavailable as error:
            raise StartupError(error.message) from None


def _check_named(flag: str, names: Iterable[str], listing: Listing) -> None:
    for name in names:
        if name not in (models := listing.models):
            raise StartupError(
                f"{flag} is {shown(name)}{suggestion(name, models)}, but the models are {listed(models)}"
            )

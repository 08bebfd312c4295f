"""Loads and unloads models when a caller asks, under `model_control_mode: explicit`."""

import asyncio

from opserve_protos.errors import InvalidArgument, NotFound, Unavailable
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.errors import without_folders
from opserve_server.serving.models.discovery import Found
from opserve_server.serving.models.manager import ModelManager


class Control:
    """A caller's name is only looked up among those that storage lists, so it cannot lead anywhere else."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager, self._mode = manager, manager.config.server.model_control_mode
        # So that calls take effect in the order in which they came.
        self._turn = asyncio.Lock()

    async def load(self, name: str) -> None:
        """Returns once the model, as storage now has it, is serving. If it fails, what served goes on serving."""
        self._check_mode()
        async with self._turn:
            model = await self._manager.take(await self._find(name), retry=True)
        while model.loading:
            await asyncio.sleep(0.02)
        if self._manager.models.get(name) is not model:
            raise Unavailable(f"model {shown(name)} was unloaded while it loaded")
        if model.fault:
            raise InvalidArgument(f"failed to load model {shown(name)}: {without_folders(model.fault)}")

    async def unload(self, name: str) -> None:
        """Requests that the model has accepted still get their answers."""
        self._check_mode()
        async with self._turn:
            if name in self._manager.models:
                self._manager.drop(name)
            else:
                await self._find(name)

    async def not_loaded(self) -> list[str]:
        """The models that a caller could load."""
        if self._mode != "explicit":
            return []
        listing = await self._manager.list_storage()
        return [name for name in listing.models if name not in self._manager.models]

    def _check_mode(self) -> None:
        if self._mode != "explicit":
            raise InvalidArgument(
                "models are loaded and unloaded by a call only with --model-control-mode explicit; "
                f"this server's mode is {self._mode}"
            )

    async def _find(self, name: str) -> Found:
        listing = await self._manager.list_storage()
        if name in listing.models:
            return listing.models[name]
        if listing.outage and not listing.empty:
            raise Unavailable(without_folders(listing.outage))
        names = listing.models
        raise NotFound(f"unknown model {shown(name)}{suggestion(name, names)}; the repository has {listed(names)}")

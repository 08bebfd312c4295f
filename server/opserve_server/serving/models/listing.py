"""Finds the models on disk and in object storage, with their labels."""

import asyncio
from dataclasses import replace

from opserve_server.base.config.formats import Formats
from opserve_server.base.config.schema import Config
from opserve_server.base.storage import off_loop
from opserve_server.serving.models.discovery import Found, Listing, find_models, with_labels
from opserve_server.serving.object_storage.mirror import Mirror
from opserve_server.serving.object_storage.place import Place


class Lister:
    def __init__(self, config: Config, formats: Formats, mirror: Mirror) -> None:
        self._config, self._formats, self._mirror = config, formats, mirror
        self._places: dict[str, tuple[Place, ...]] = {}
        # The mirror's outlines must not change while they are read.
        self._turn = asyncio.Lock()

    async def list(self) -> Listing:
        state_dir = self._config.server.state_dir
        if not self._mirror:
            return await off_loop(lambda: with_labels(find_models(self._config, self._formats), state_dir))
        async with self._turn:
            config = await self._mirror.look()
            listing = await off_loop(lambda: with_labels(self._in_mirror(config), state_dir))
            return replace(listing, models={name: self._unless_behind(each) for name, each in listing.models.items()})

    def outage_of(self, name: str) -> str:
        """What is wrong with the object storage that a model comes from, or ""."""
        return next((place.outage for place in self._places.get(name, ()) if place.groups and place.fault), "")

    def _unless_behind(self, found: Found) -> Found:
        """Another server may have promoted a version that an old listing lacks. It must not count as removed."""
        stable, outage = found.labels.stable, self.outage_of(found.model.name)
        if outage and not found.fault and stable is not None and stable not in found.versions:
            return Found(found.model, fault=f"its stable version, {stable}, is not in the last listing of storage")
        return found

    def _in_mirror(self, config: Config) -> Listing:
        listing, mirror = find_models(config, self._formats), self._mirror
        self._places = {name: mirror.places_of(found.model) for name, found in listing.models.items()}
        models = {name: self._with_urls(found) for name, found in listing.models.items()}
        if fault := mirror.unlisted_repository():
            return Listing(models, fault)
        return Listing(models, mirror.as_urls(listing.outage), listing.empty)

    def _with_urls(self, found: Found) -> Found:
        # Labels are kept by a model's source, and the mirror's paths differ at each start.
        path = found.model.source or str(found.model.base_dir)
        model = found.model if (url := self._mirror.as_urls(path)) == path else replace(found.model, source=url)
        if fault := self._mirror.fault_of(found.model):
            return Found(model, fault=fault)
        return replace(found, model=model, fault=self._mirror.as_urls(found.fault))

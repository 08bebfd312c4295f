"""One load's own files from object storage. They never change, whatever becomes of storage or of the cache."""

import asyncio
import functools
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.storage import off_loop
from opserve_server.serving.object_storage.cache import Cache
from opserve_server.serving.object_storage.place import Group, Place
from opserve_server.serving.object_storage.store import StorageFault
from opserve_server.serving.object_storage.uploads import CHECKSUMS, check_overwrite, check_sums

# Loads that begin at about the same time share a listing.
_FRESH_S = 1.0


class Download:
    def __init__(
        self, model: ModelConfig, root: Path, needs: dict[tuple[Place, str], Path], cache: Cache, settle_s: float
    ) -> None:
        """`needs` has each group's place and folder, and where under `root` that place's paths start."""
        # With its paths under `root`.
        self.model, self.root = model, root
        self._needs, self._cache, self._settle_s = needs, cache, settle_s
        self._taken: dict[tuple[Place, str], Group] | None = None
        # Why storage failed it, and when.
        self.fault, self._failed_at = "", 0.0

    @property
    def places(self) -> set[Place]:
        return {place for place, _ in self._needs}

    @property
    def outdated(self) -> bool:
        """Whether another try would get other files, or might get these."""
        if self.fault:
            return all(place.listed_at > self._failed_at and not place.fault for place in self.places)
        if self._taken is None:
            return False
        taken, listed = ({key: group.objects for key, group in each.items()} for each in (self._taken, self._listed()))
        return taken != listed

    async def fetch(self, serving: "Download | None", on_wait: Callable[[str], None]) -> None:
        """Raises StartupError. `serving` is the one that this is to replace; `on_wait` hears why it must wait."""
        try:
            try:
                await self._fetch(serving, on_wait)
            except StartupError:
                # The listing may be an old one.
                down = [place for place in self.places if place.fault]
                await asyncio.gather(*(place.refresh(_FRESH_S) for place in self.places))
                if not self.outdated and all(place.fault for place in down):
                    raise
                await self._fetch(serving, on_wait)
        except StorageFault as fault:
            self.fault, self._failed_at = str(fault), time.time()
            raise

    def _listed(self) -> dict[tuple[Place, str], Group]:
        return {(place, folder): place.groups[folder] for place, folder in self._needs if folder in place.groups}

    async def _fetch(self, serving: "Download | None", on_wait: Callable[[str], None]) -> None:
        self._taken = None
        await self._until_settled(on_wait)
        taken = self._taken = self._listed()
        for (place, folder), group in taken.items():
            before = (serving._taken or {}).get((place, folder)) if serving else None
            if before and folder + CHECKSUMS not in group.objects and self._is_one_upload(place, folder):
                check_overwrite(_url(place, folder), before.objects, group.objects)
        # An earlier try may have left files that storage no longer has.
        await off_loop(lambda: shutil.rmtree(self.root, ignore_errors=True))
        try:
            for (place, folder), group in taken.items():
                await self._fetch_group(place, folder, group)
        finally:
            await off_loop(self._cache.trim)
        for (place, folder), group in taken.items():
            await off_loop(functools.partial(place.remember, folder, group))

    async def _until_settled(self, on_wait: Callable[[str], None]) -> None:
        while unsettled := [(*key, group) for key, group in self._listed().items() if not group.settled]:
            place, folder, group = unsettled[0]
            if not place.fault:
                on_wait(f"it may still be being uploaded: {_url(place, folder)} has just changed")
                await asyncio.sleep(min(max(group.changed_at + self._settle_s - time.time(), 0.05), self._settle_s))
            await place.refresh(_FRESH_S if place.fault else 0.05)
            if place.fault:
                raise StorageFault(f"{place.fault}; the upload of {_url(place, folder)} may not have ended")
        on_wait("")

    async def _fetch_group(self, place: Place, folder: str, group: Group) -> None:
        base = self._needs[place, folder]
        try:
            # The first failure ends the others, or each would wait out its own timeout.
            async with asyncio.TaskGroup() as tasks:
                fetches = {
                    path: tasks.create_task(place.fetch(stored, base / path)) for path, stored in group.objects.items()
                }
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None
        digests = {path.removeprefix(folder): fetch.result() for path, fetch in fetches.items()}
        if CHECKSUMS in digests and self._is_one_upload(place, folder):
            text = await off_loop((base / folder / CHECKSUMS).read_bytes)
            check_sums(_url(place, folder), text, digests, place.wants)

    def _is_one_upload(self, place: Place, folder: str) -> bool:
        """The files beside a model's versions, such as its configuration, are edited one by one."""
        if place.role == "repository":
            return place.groups_of(folder) != [folder]
        return not any(other is place and name != folder and name.startswith(folder) for other, name in self._needs)


def _url(place: Place, folder: str) -> str:
    return f"{place.base}/{folder}".rstrip("/")

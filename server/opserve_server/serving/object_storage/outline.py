"""A folder with the shape of a place, for the formats to read as they read a disk.

Configuration files are real there. Any other file is a hole of the right size, which no worker ever sees.
"""

import asyncio
import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from opserve_server.base.storage import off_loop
from opserve_server.serving.object_storage.place import Place
from opserve_server.serving.object_storage.store import StorageFault
from opserve_server.serving.object_storage.uploads import Objects

# No format reads a larger file before a version loads.
_MAX_READ_BYTES = 64 * 2**20


class Outline:
    def __init__(self, place: Place, root: Path, config_files: Collection[str]) -> None:
        self.place, self._root, self._config_files = place, root, config_files
        # For each model's folder whose configuration could not be downloaded, why.
        self.unread: dict[str, str] = {}
        self._drawn: dict[str, Objects] = {}

    def path_of(self, url: str) -> Path:
        return self._root / url.partition("://")[2]

    async def redraw(self) -> None:
        """Raises OSError."""
        if not self._root.exists():
            # A cleaner of temporary files may have taken it.
            self._drawn = {}
        groups = {folder: group.objects for folder, group in self.place.groups.items()}
        stale = {folder: old for folder, old in self._drawn.items() if groups.get(folder) != old}
        fresh = {folder: new for folder, new in groups.items() if self._drawn.get(folder) != new}
        await off_loop(lambda: self._draw(stale, fresh))
        unread, self._drawn, self.unread = self.unread, groups, {}
        await asyncio.gather(*(self._fill(folder, groups[folder]) for folder in groups.keys() & {*fresh, *unread}))

    def _draw(self, stale: dict[str, Objects], fresh: dict[str, Objects]) -> None:
        for stored in (stored for objects in stale.values() for stored in objects.values()):
            path = self.path_of(stored.url)
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                while (path := path.parent) != self._root:
                    path.rmdir()
        self.path_of(self.place.base).mkdir(parents=True, exist_ok=True)
        for stored in (stored for objects in fresh.values() for stored in objects.values()):
            (path := self.path_of(stored.url)).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            os.truncate(path, stored.size)

    async def _fill(self, folder: str, objects: Objects) -> None:
        """Download a model's configuration files, and the files beside its versions that those name."""
        configs = [folder + name for name in self._config_files if folder + name in objects]
        if not configs or self.place.groups_of(folder) != [folder]:
            return
        small = {path: stored for path, stored in objects.items() if stored.size <= _MAX_READ_BYTES}
        try:
            for config in small.keys() & configs:
                await self.place.fetch(small[config], file := self.path_of(small[config].url))
                text = await off_loop(file.read_bytes)
                for path in small.keys() - configs:
                    if path.rpartition("/")[2].encode() in text:
                        await self.place.fetch(small[path], self.path_of(small[path].url))
        except StorageFault as fault:
            self.unread[folder] = str(fault)
            # An ensemble must not take its member's empty file for a valid one.
            for config in configs:
                self.path_of(objects[config].url).write_bytes(b"\0")

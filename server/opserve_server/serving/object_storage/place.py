"""One URL of the configuration, and what storage last listed there."""

import asyncio
import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, TypeAlias

from opserve_server.base.config.schema import ServerSettings
from opserve_server.base.storage import off_loop
from opserve_server.serving.object_storage.cache import Cache
from opserve_server.serving.object_storage.store import StorageFault, Store, StoredObject
from opserve_server.serving.object_storage.uploads import Objects, by_path, goes_with, grouped, groups_of

_log = logging.getLogger(__name__)
# How many objects are fetched at once. Small ones have turns of their own, so that they never wait for gigabytes.
_SMALL_TRANSFERS, _LARGE_TRANSFERS, _SMALL_BYTES = 6, 4, 8 * 2**20
# What a listing may take besides its calls: to import the libraries, and for their search for credentials.
_CONNECT_S = 30.0

Role: TypeAlias = Literal["repository", "source", "tokenizer", "file"]


@dataclass(frozen=True)
class Group:
    """The objects of a version, or those beside a model's versions."""

    objects: Objects
    # Whether a listing has shown them unchanged for `storage_settle_s`, and from when that counts.
    settled: bool
    changed_at: float


@dataclass(frozen=True)
class _Listed:
    # The URL of the folder that the paths start from.
    base: str
    groups: dict[str, Group]


class Place:
    """Lives on the event loop. A listing that fails or is empty leaves the last one in force."""

    def __init__(
        self, url: str, role: Role, store: Store, cache: Cache, settings: ServerSettings, side_files: Collection[str]
    ) -> None:
        self.url, self.role, self.base = url, role, url
        self._store, self._cache, self._settings, self._side_files = store, cache, settings, side_files
        self.groups: dict[str, Group] = {}
        # Why the last listing failed, or "".
        self.fault = ""
        self.listed_at = self._tried_at = -math.inf
        self._missing_since: dict[str, float] = {}
        self._listing = asyncio.Lock()
        self._small, self._large = asyncio.Semaphore(_SMALL_TRANSFERS), asyncio.Semaphore(_LARGE_TRANSFERS)

    def groups_of(self, path: str) -> list[str]:
        return groups_of(path, in_repository=self.role == "repository")

    def wants(self, path: str) -> bool:
        if self.base != self.url:
            return goes_with(self.url[len(self.base) + 1 :], path, self._side_files)
        return self.role != "tokenizer" or any(fnmatchcase(path, pattern) for pattern in self._side_files)

    async def refresh(self, max_age_s: float = 0) -> None:
        """List it again, unless a listing has ended since `max_age_s` before this call."""
        wanted_at = time.monotonic() - max_age_s
        async with self._listing:
            if self._tried_at <= wanted_at:
                await self._refresh()
                self._tried_at = time.monotonic()

    async def fetch(self, stored: StoredObject, into: Path) -> str:
        """Writes the file, from the cache if it can, and returns its SHA-256. Raises StorageFault."""

        def download() -> str:
            self._cache.keep(stored, digest := self._store.download(stored, file), file)
            return digest

        try:
            async with self._small if stored.size <= _SMALL_BYTES else self._large:
                into.parent.mkdir(parents=True, exist_ok=True)
                # Cancelling this closes the file, which ends the thread's transfer at its next write.
                with into.open("w+b") as file:
                    if digest := await off_loop(lambda: self._cache.restore(stored, file)):
                        return digest
                    if not self.fault:
                        return await off_loop(download)
        except OSError as fault:
            raise StorageFault(
                f"cannot write a copy of {stored.url} in the temporary folder: {fault.strerror}"
            ) from None
        raise StorageFault(f"{self.fault}; the cache lacks {stored.url}")

    def remember(self, folder: str, group: Group) -> None:
        """Note a whole upload, for a restart in an outage to prefer to whatever was listed later. It blocks."""
        self._cache.write_record(self._key(folder), group)

    async def _refresh(self) -> None:
        began, was_down = time.time(), bool(self.fault)
        try:
            listing = asyncio.ensure_future(off_loop(self._list))
            base, objects = await asyncio.wait_for(listing, _CONNECT_S + 2 * self._settings.storage_timeout_s)
            self.fault = "" if objects else f"{self.url} lists no objects"
        except StorageFault as fault:
            self.fault = str(fault)
        except TimeoutError:
            self.fault = f"cannot list {self.url}: no answer from storage, or from the source of its credentials"
        if not self.fault:
            await self._accept(base, objects, began)
        elif not self.groups and (saved := await off_loop(self._recall)):
            self.base, self.groups = saved.base, saved.groups
        if self.groups and bool(self.fault) != was_down:
            _log.warning("%s", self.outage or f"{self.url} is back")

    @property
    def is_empty(self) -> bool:
        return not self.groups and self.fault == f"{self.url} lists no objects"

    @property
    def outage(self) -> str:
        return self.fault and f"{self.fault}; what is loaded or in the cache keeps serving"

    def _list(self) -> tuple[str, dict[str, Objects]]:
        base, store = self.url, self._store
        is_bucket = "/" not in self.url.partition("://")[2]
        if self.role == "repository" or is_bucket or not (named := store.object_at(self.url)):
            found = [] if self.role == "file" else store.under(base)
        elif self.role == "file":
            base, found = base.rpartition("/")[0], [named]
        else:
            # Hugging Face folders keep graphs in onnx/, and everything else above it.
            base = base.rpartition("/")[0]
            base = base.removesuffix("/onnx") if base.count("/") > 2 else base
            folders = ["onnx", *(pattern.partition("/")[0] for pattern in self._side_files if "/" in pattern)]
            found = store.within(base, lambda name: any(fnmatchcase(name, pattern) for pattern in folders))
        return base, grouped(by_path(found, base), in_repository=self.role == "repository")

    async def _accept(self, base: str, listed: dict[str, Objects], began: float) -> None:
        settle_s, before, groups = self._settings.storage_settle_s, self.groups, {}
        self.base = base
        for folder, found in listed.items():
            if objects := {path: stored for path, stored in found.items() if self.wants(path)}:
                if folder in before and before[folder].objects == objects:
                    changed_at = before[folder].changed_at
                elif self.listed_at > 0:
                    changed_at = began
                else:
                    # Only for what was there before the first listing must the two clocks agree.
                    changed_at = min(began, max(stored.modified_at for stored in objects.values()))
                groups[folder] = Group(objects, began - changed_at >= settle_s, changed_at)
        # Some tools delete a folder before they upload it again.
        missing = before.keys() - groups.keys() if self.listed_at > 0 else ()
        self._missing_since = {folder: self._missing_since.get(folder, began) for folder in missing}
        groups |= {folder: before[folder] for folder, since in self._missing_since.items() if began - since < settle_s}
        self.groups, self.listed_at = groups, began
        if groups != before:
            await off_loop(lambda: self._save(_Listed(base, groups), before.keys() - groups.keys()))

    def _save(self, listed: _Listed, gone: Collection[str]) -> None:
        self._cache.write_record(self._key(None), listed)
        for folder in gone:
            self._cache.forget_record(self._key(folder))

    def _recall(self) -> _Listed | None:
        if saved := self._cache.read_record(self._key(None), _Listed):
            for folder, group in saved.groups.items():
                saved.groups[folder] = self._cache.read_record(self._key(folder), Group) or group
        return saved

    def _key(self, folder: str | None) -> str:
        return repr((self._store.endpoint, self.url, self.role, folder))

"""One version number of a model, across the loads that it has."""

import asyncio
import math
import time
from dataclasses import dataclass

from opserve_protos.metadata import State
from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.errors import cause_of
from opserve_server.serving.models.version import Host, Version
from opserve_server.serving.object_storage.store import StorageFault
from opserve_server.serving.workers.memory_budget import NoRoom
from opserve_server.serving.workers.worker_handle import DiedLoading

_MAX_RETRY_S = 600.0


@dataclass
class Slot:
    """Its `latest` load, once ready, takes the place of the one that is `serving`."""

    host: Host
    latest: Version
    loading: asyncio.Task[None] | None = None
    # Why `latest` did not load.
    fault: str = ""
    # Whether that is because object storage failed.
    storage_failed: bool = False
    serving: Version | None = None
    # When to try again after a worker died loading, and how many have in a row.
    retry_at: float = math.inf
    deaths: int = 0
    # Whether a model's first callers go on without `latest`: its folder is still being copied, or it is a slow canary.
    late: bool = False

    @property
    def state(self) -> State:
        if self.serving:
            return "failed" if self.serving.fault else "ready"
        return "failed" if self.fault else "loading"

    async def needs_load(self, model: ModelConfig, *, retry: bool) -> bool:
        """`model` is the version as storage now has it."""
        again = bool(self.fault) and not self.loading and (retry or self.retry_at < time.monotonic())
        stranded = self.serving is self.latest and self.latest.lost_its_copy()
        return again or stranded or model != self.latest.model or await self.latest.files_changed()

    def take_over(self) -> None:
        if self.serving:
            self.host.retire(self.serving)
        self.serving, self.fault, self.deaths = self.latest, "", 0

    def fail(self, fault: Exception) -> None:
        self.fault, self.storage_failed = self.host.mirror.as_urls(cause_of(fault)), isinstance(fault, StorageFault)
        self.deaths = self.deaths + 1 if isinstance(fault, DiedLoading | NoRoom) else 0
        pause_s = min(4.0 ** min(self.deaths - 1, 9), _MAX_RETRY_S) if self.deaths else math.inf
        self.retry_at = time.monotonic() + pause_s

    def abandon_load(self) -> None:
        if self.loading:
            self.loading.cancel()
            self.host.retire(self.latest, after=self.loading)

    def close(self) -> None:
        self.abandon_load()
        if self.serving:
            self.host.retire(self.serving)

"""Runs the HTTP proxy as a child process, and starts it again when it dies."""

import asyncio
import json
import logging
import signal
import time
from collections.abc import Callable
from dataclasses import asdict, replace

from opserve_server.addresses import reachable
from opserve_server.config.schema import ProxySettings
from opserve_server.faults import StartupError
from opserve_server.machine import granted_cores
from opserve_server.processes import Child
from opserve_server.workers.memory import malloc_settings

_log = logging.getLogger(__name__)
# A proxy that lasts this long is restarted at once.
_STABLE_S = 10.0
_MAX_DELAY_S = 5.0


def _processes(cores: int) -> int:
    """A request costs the proxy several times what it costs the server, which has one core."""
    return min(max(cores // 2, 2), cores, 4)


class ProxyProcess:
    def __init__(self, settings: ProxySettings, *, only_metrics: bool = False) -> None:
        self._only_metrics = only_metrics
        self._settings = replace(settings, proxy_processes=settings.proxy_processes or _processes(granted_cores()))
        self._child = self._start()

    async def until_listening(self) -> None:
        """Raises StartupError."""
        while not self._child.exited.done():
            try:
                _, connection = await asyncio.open_connection(reachable(self._settings.host), self._settings.port)
            except OSError:
                await asyncio.sleep(0.02)
            else:
                connection.close()
                return
        raise StartupError(f"the HTTP proxy {self._child.exited.result()}")

    async def keep_up(self, on_restart: Callable[[], None] = lambda: None) -> None:
        """Runs until it is cancelled."""
        delay_s = 0.0
        while True:
            started_at = time.monotonic()
            how = await self._child.wait()
            delay_s = 0 if time.monotonic() - started_at > _STABLE_S else min(2 * delay_s + 0.1, _MAX_DELAY_S)
            _log.error("the HTTP proxy %s; starting another in %.1f s", how, delay_s)
            await asyncio.sleep(delay_s)
            try:
                self._child = self._start()
            except OSError:
                _log.exception("cannot start the HTTP proxy")
            on_restart()

    async def drain(self) -> None:
        """Have it take no more connections, and wait until it has answered the requests that it has."""
        self._child.terminate()
        await self._child.wait()

    def abandon(self) -> None:
        """Have it answer the requests that it still has with a 503."""
        self._child.signal_group(signal.SIGUSR1)

    async def stop(self, patience_s: float) -> None:
        self._child.terminate()
        await self._child.wait(patience_s)

    def _start(self) -> Child:
        settings = json.dumps(asdict(self._settings) | {"only_metrics": self._only_metrics})
        return Child("opserve_proxy", env=malloc_settings(None) | {"_OPSERVE_PROXY_SETTINGS": settings})

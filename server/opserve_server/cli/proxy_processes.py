"""Runs the HTTP proxy's processes, and replaces any that dies."""

import asyncio
import json
import logging
import signal
import socket
import time
from dataclasses import asdict

from opserve_server.base.addresses import listening_socket
from opserve_server.base.config.schema import ProxySettings
from opserve_server.base.errors import StartupError
from opserve_server.base.machine import granted_cores
from opserve_server.base.memory import malloc_settings
from opserve_server.base.processes import Child
from opserve_server.serving.metrics import Metrics

_log = logging.getLogger(__name__)
# A process that lasts this long is replaced at once.
_STABLE_S = 10.0
_MAX_DELAY_S = 5.0


def _processes(cores: int) -> int:
    """A request costs the proxy several times what it costs the server, which has one core."""
    return min(max(cores // 2, 2), cores, 4)


class ProxyProcesses:
    """Each process has a listening socket that stays open here, so new connections wait for its replacement."""

    def __init__(self, settings: ProxySettings, keys_copy: str | None, *, only_metrics: bool = False) -> None:
        self._settings = json.dumps(asdict(settings) | {"keys_copy": keys_copy, "only_metrics": only_metrics})
        count = settings.proxy_processes or _processes(granted_cores())
        self._listeners = [listening_socket(settings.host, settings.port) for _ in range(count)]
        # Each process writes one byte to the second of these once it serves.
        self._started, self._starting = socket.socketpair()
        self._started.setblocking(False)
        self._children = [self._start(listener) for listener in self._listeners]

    async def until_listening(self) -> None:
        """Raises StartupError."""
        for _ in self._children:
            started = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(self._started, 1))
            exits = [child.exited for child in self._children]
            try:
                await asyncio.wait([started, *exits], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            finally:
                started.cancel()
            if how := next((exited.result() for exited in exits if exited.done()), None):
                raise StartupError(f"the HTTP proxy {how}")

    async def keep_up(self, metrics: Metrics | None = None) -> None:
        """Runs until it is cancelled."""
        loop = asyncio.get_running_loop()
        loop.add_reader(self._started, self._started.recv, 1024)
        try:
            await asyncio.gather(*(self._keep_up(index, metrics) for index in range(len(self._children))))
        finally:
            loop.remove_reader(self._started)

    async def drain(self, patience_s: float | None = None) -> None:
        """Close the port, and wait until the processes have answered the requests that they have."""
        for listener, child in zip(self._listeners, self._children, strict=True):
            listener.close()
            child.terminate()
        await asyncio.gather(*(child.wait(patience_s) for child in self._children))

    def abandon(self) -> None:
        """Have them answer the requests that they still have with a 503."""
        for child in self._children:
            child.signal_group(signal.SIGUSR1)

    async def stop(self, patience_s: float) -> None:
        await self.drain(patience_s)
        self._started.close()
        self._starting.close()

    async def _keep_up(self, index: int, metrics: Metrics | None) -> None:
        delay_s = 0.0
        while True:
            started_at = time.monotonic()
            how = await self._children[index].wait()
            delay_s = 0 if time.monotonic() - started_at > _STABLE_S else min(2 * delay_s + 0.1, _MAX_DELAY_S)
            _log.error("a process of the HTTP proxy %s; starting another in %.1f s", how, delay_s)
            await asyncio.sleep(delay_s)
            try:
                self._children[index] = self._start(self._listeners[index])
            except OSError:
                _log.exception("cannot start a process of the HTTP proxy")
            if metrics:
                metrics.proxy_restarts += 1

    def _start(self, listener: socket.socket) -> Child:
        files = [listener.fileno(), self._starting.fileno()]
        env = malloc_settings(None) | {"_OPSERVE_PROXY_SETTINGS": self._settings}
        return Child("opserve_proxy", *map(str, files), keep=files, env=env)

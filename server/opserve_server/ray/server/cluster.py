"""The nodes that a Ray cluster gives the server."""

import asyncio
import contextlib
import importlib.util
import logging
import re
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

from opserve_protos.wording import counted, shown
from opserve_server.base.channel import AsyncChannel
from opserve_server.base.config.formats import Formats
from opserve_server.base.config.schema import Config
from opserve_server.base.errors import StartupError
from opserve_server.base.processes import Child
from opserve_server.ray.protocol import Demand, Hello, Joined, Plan
from opserve_server.ray.server.remote_node import RemoteNode
from opserve_server.ray.transport import Link, listen, socket_of
from opserve_server.serving.workers.nodes import Nodes

_log = logging.getLogger(__name__)
# How long start-up waits to join the cluster, for the first replica, which may need a new node, and for the rest.
_JOIN_S, _FIRST_S, _REST_S = 120.0, 900.0, 60.0
_REMOVE_S = 30.0
_SAMPLE_S, _SAMPLES_PER_REPORT = 0.05, 20


def plan_for(config: Config, formats: Formats) -> Plan:
    """Raises StartupError."""
    settings, models = config.server, [config.shared, *config.models]
    address, count = (settings.ray or "").strip(), settings.replicas or "1"
    if not re.fullmatch(r"local|auto|(\[[\w:]+\]|[\w.-]+):\d{1,5}", address):
        raise StartupError(
            f"--ray is {shown(address)}; expected local, auto, or the HOST:PORT that `ray start --head` printed, "
            "such as 10.0.0.1:6379"
        )
    if settings.memory_budget:
        raise StartupError("--memory-budget cannot go with --ray, where every replica holds every model")
    found = re.fullmatch(r"\s*(\d{1,6})\s*(?::\s*(\d{1,6})\s*)?", count)
    if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
        raise StartupError(f"--replicas is {shown(count)}; expected a number from 1, or a rising range such as 2:8")
    gpus = (
        int(model.device.partition(":")[2] or 0) + model.tensor_parallel_size
        for model in models
        if model.device.startswith("gpu")
    )
    return Plan(
        address=address,
        fewest=int(found[1]),
        most=int(found[2] or found[1]),
        cpus=settings.thread or max(model.tensor_parallel_size for model in models),
        gpus=max(gpus, default=0),
        gpu_if_any=any(model.device == "auto" for model in models),
        log_format=settings.log_format,
        log_level=settings.log_level,
        formats=formats,
    )


class Cluster(Nodes):
    def __init__(self, config: Config, formats: Formats) -> None:
        """Raises StartupError."""
        self._plan = plan_for(config, formats)
        if not importlib.util.find_spec("ray"):
            raise StartupError("--ray needs opserve's `ray` extra: in its folder, run `pip install '.[ray]'`")
        super().__init__(self._plan.cpus)
        self._driver: Child | None = None
        self._channel = AsyncChannel(self._receive)
        self._joined: Joined | None = None
        self._failure = ""
        # Those that are leaving too.
        self._replicas: dict[RemoteNode, asyncio.Task[None]] = {}
        self._closing = False

    async def open(self) -> None:
        plan, loop = self._plan, asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with theirs:
            self._driver = Child("opserve_server.ray.driver.main", str(theirs.fileno()), keep=[theirs.fileno()])
        await self._channel.connect(ours)
        self._channel.send(plan)
        await self._until(lambda: self._joined is not None, _JOIN_S)
        if not (joined := self._joined):
            raise StartupError(f"cannot join Ray at {plan.address}: it gave no answer in {_JOIN_S:.0f} s")
        shortage = (
            f"Ray has room for {counted(joined.room, 'replica')} with {joined.needs}, "
            f"and --replicas asks for {plan.fewest}"
        )
        if joined.room < plan.fewest:
            if plan.address == "local":
                raise StartupError(f"{shortage}; lower --replicas or --thread, or change --device")
            _log.warning("%s; the rest will start when there is room", shortage)

        def on_connection(link: Link) -> None:
            greeting = link.recv()
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._admit, greeting, socket_of(link))

        self._channel.send(listen(joined.host, on_connection))
        await self._until(lambda: bool(self.present), _FIRST_S)
        if not self.present:
            raise StartupError(f"Ray started no replica with {joined.needs} in {_FIRST_S:.0f} s; see `ray status`")
        await self._until(lambda: len(self.present) >= min(plan.fewest, joined.room), _REST_S)

    def check(self) -> None:
        if self._failure:
            raise StartupError(self._failure)
        if self._driver and self._driver.exited.done() and self._channel.closed.is_set():
            raise StartupError(f"Ray ({self._plan.address}) is gone: the driver {self._driver.exited.result()}")

    async def keep_up(self, demand: Callable[[], float]) -> None:
        while True:
            samples = []
            for _ in range(_SAMPLES_PER_REPORT):
                await asyncio.sleep(_SAMPLE_S)
                samples.append(demand())
            self.check()
            for replica in self._replicas.keys() & self.present:
                replica.send(Demand(statistics.fmean(samples)))

    async def close(self) -> None:
        self._closing = True
        for replica in self._replicas.keys() & self.present:
            replica.leave()
        if self._driver:
            if self._joined:
                self._channel.hang_up()
            await self._driver.wait(_REMOVE_S if self._joined else 0)

    async def _until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition() and time.monotonic() < deadline:
            self.check()
            await asyncio.sleep(_SAMPLE_S)

    def _receive(self, message: Joined | StartupError) -> None:
        if isinstance(message, Joined):
            self._joined = message
        else:
            self._failure = str(message)

    def _admit(self, greeting: Any, connection: socket.socket) -> None:
        if isinstance(greeting, Hello) and not self._closing:
            node = RemoteNode(greeting.host, self)
            self._replicas[node] = task = asyncio.create_task(node.run(connection))
            task.add_done_callback(lambda _: self._replicas.pop(node))
        elif awaited := [replica.processes[greeting] for replica in self._replicas if greeting in replica.processes]:
            awaited[0].connected.set_result(connection)
        else:
            connection.close()

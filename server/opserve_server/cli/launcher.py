"""Wires the server's parts together, and runs them until a signal says stop."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Awaitable, Iterator
from dataclasses import replace
from typing import Any

from opserve_common.heap import keep_heap, keep_returning_memory, settle_collector, use_one_heap
from opserve_common.logs import start_logging
from opserve_server.base.addresses import address, reachable, reserve
from opserve_server.base.config.access import ready_to_listen
from opserve_server.base.config.parsing import fields_of
from opserve_server.base.config.schema import (
    Config,
    HttpSettings,
    ProxySettings,
    ServerSettings,
    dialect_ports,
    flag_name,
)
from opserve_server.base.errors import StartupError
from opserve_server.base.scratch import scratch_folder
from opserve_server.cli import banner
from opserve_server.cli.live_keys import following_keys
from opserve_server.cli.proxy_processes import ProxyProcesses
from opserve_server.cli.wiring import check_tracing, open_manager
from opserve_server.compat.dialects import DIALECTS, LISTENERS
from opserve_server.serving.callers.teams import Teams
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.rpc.server import listen, listen_privately, make_server

_log = logging.getLogger(__name__)
# How long replies that are already made have to leave.
_FLUSH_S = 3.0


async def serve(config: Config) -> None:
    """Raises StartupError."""
    start_logging("server", config.server.log_format, config.server.log_level)
    use_one_heap()
    async with contextlib.AsyncExitStack() as running:
        settings = running.enter_context(_with_ports(ready_to_listen(config.server)))
        manager = await running.enter_async_context(open_manager(config))
        keys_copy = await running.enter_async_context(following_keys(settings.keys_file, manager.teams))
        stopping = asyncio.Event()
        server = make_server(manager, settings, stopping, DIALECTS)
        listen(server, settings)
        # Our own proxy has no certificate to show and no name to verify, so under TLS it keeps off the network.
        upstream = (
            listen_privately(server, running.enter_context(scratch_folder()))
            if settings.tls_cert
            else address(reachable(settings.host), settings.grpc_port)
        )
        await server.start()
        running.push_async_callback(server.stop, _FLUSH_S)
        running.callback(stopping.set)
        for _, port, wire in dialect_ports(settings):
            await running.enter_async_context(LISTENERS[wire](manager, settings, stopping).listening(port, _FLUSH_S))
        proxy, proxies = _start_proxies(settings, upstream, keys_copy)
        for each in proxies:
            running.push_async_callback(each.stop, _FLUSH_S)
        running.callback(manager.abandon)

        async def run() -> None:
            await manager.loader.load()
            for each in proxies:
                await each.until_listening()
            settle_collector()
            keep_heap()
            banner.announce_server(settings, manager)
            with contextlib.ExitStack() as keeping:
                keeping.callback(asyncio.create_task(keep_returning_memory()).cancel)
                for each in proxies:
                    keeping.callback(asyncio.create_task(each.keep_up(manager.metrics)).cancel)
                await manager.watch()

        await _until_signal(run())
        _log.info("stopping: requests have %g s to finish, or until a second signal", settings.drain_timeout_s)
        await _until_signal(_drain(manager, proxy), settings.drain_timeout_s)


async def _drain(manager: ModelManager, proxy: ProxyProcesses | None) -> None:
    """The ports close from the outside in, so that whatever passed one gets through the next."""
    manager.draining = True
    await manager.finish_accepted()
    if proxy:
        await proxy.drain()
    manager.close()
    await manager.finish_accepted()


async def serve_proxy(settings: ProxySettings) -> None:
    start_logging("server", settings.log_format, settings.log_level)
    check_tracing()
    async with following_keys(settings.keys_file, Teams(settings)) as keys_copy:
        await _run_proxy(ready_to_listen(settings), keys_copy)


async def _run_proxy(settings: ProxySettings, keys_copy: str | None) -> None:
    reserved = reserve(settings.host, settings.port, "--port")
    settings = replace(settings, port=reserved.getsockname()[1])
    proxy = ProxyProcesses(settings, keys_copy)

    async def run() -> None:
        await proxy.until_listening()
        banner.announce_proxy(settings)
        await proxy.keep_up()

    try:
        await _until_signal(run())
        await _until_signal(proxy.drain(), settings.drain_timeout_s)
    finally:
        proxy.abandon()
        await proxy.stop(_FLUSH_S)
        reserved.close()


@contextlib.contextmanager
def _with_ports(settings: ServerSettings) -> Iterator[ServerSettings]:
    wanted = {"grpc_port": settings.grpc_port, "port": None if settings.no_proxy else settings.port}
    wanted |= {key: port for key, port, _ in dialect_ports(settings)} | {"metrics_port": settings.metrics_port}
    chosen: dict[str, Any] = {}
    with contextlib.ExitStack() as reserved:
        for key, port in wanted.items():
            if other := next((other for other in chosen if chosen[other] == port), None):
                raise StartupError(
                    f"two protocols cannot share port {port}; change {flag_name(key)} or {flag_name(other)}"
                )
            if port is not None:
                chosen[key] = reserved.enter_context(reserve(settings.host, port, flag_name(key))).getsockname()[1]
        yield replace(settings, **chosen)


def _start_proxies(
    settings: ServerSettings, upstream: str, keys_copy: str | None
) -> tuple[ProxyProcesses | None, list[ProxyProcesses]]:
    """The one that takes requests, and all of them."""
    shared = ProxySettings(upstream=upstream, **{key: getattr(settings, key) for key in fields_of(HttpSettings)})
    proxy = None if settings.no_proxy else ProxyProcesses(shared, keys_copy)
    proxies = [proxy] if proxy else []
    if settings.metrics_port is not None:
        proxies.append(
            ProxyProcesses(replace(shared, port=settings.metrics_port, proxy_processes=1), keys_copy, only_metrics=True)
        )
    return proxy, proxies


async def _until_signal(work: Awaitable[None], timeout_s: float | None = None) -> None:
    task = asyncio.ensure_future(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError, TimeoutError):
        await asyncio.wait_for(task, timeout_s)

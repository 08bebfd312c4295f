"""Wires the server's parts together, and runs them until a signal says stop."""

import asyncio
import contextlib
import gc
import json
import signal
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace

from opserve_protos.logs import start_logging
from opserve_server.addresses import address, numeric_host, reachable, reserve
from opserve_server.config.parsing import fields_of
from opserve_server.config.schema import Config, HttpSettings, ProxySettings, ServerSettings
from opserve_server.faults import StartupError
from opserve_server.processes import Child
from opserve_server.repository.catalog import Catalog
from opserve_server.rpc.server import make_server

_STOP_S = 5.0


async def serve(config: Config, on_ready: Callable[[ServerSettings, Catalog], None]) -> None:
    """`on_ready` gets the settings with the ports that were chosen. Raises StartupError."""
    start_logging("server")
    settings = _with_ports(config.server)
    async with contextlib.AsyncExitStack() as running:
        catalog = Catalog(config)
        running.push_async_callback(catalog.stop)
        server = make_server(catalog, settings, address(settings.host, settings.grpc_port))
        await server.start()
        running.push_async_callback(server.stop, _STOP_S)
        proxy = None if settings.no_proxy else _start_proxy(_proxy_settings(settings), running)

        async def run() -> None:
            await catalog.load()
            if proxy:
                await _until_listening(proxy, settings)
            gc.freeze()
            on_ready(settings, catalog)
            await _until_exit(proxy)

        await _until_signal(run())


async def serve_proxy(settings: ProxySettings, on_ready: Callable[[ProxySettings], None]) -> None:
    start_logging("server")
    host = numeric_host(settings.host)
    with reserve(host, settings.port, "--port") as http:
        settings = replace(settings, host=host, port=http.getsockname()[1])
    async with contextlib.AsyncExitStack() as running:
        proxy = _start_proxy(settings, running)

        async def run() -> None:
            await _until_listening(proxy, settings)
            on_ready(settings)
            await _until_exit(proxy)

        await _until_signal(run())


def _with_ports(settings: ServerSettings) -> ServerSettings:
    host = numeric_host(settings.host)
    with reserve(host, settings.grpc_port, "--grpc-port") as rpc:
        settings = replace(settings, host=host, grpc_port=rpc.getsockname()[1])
        if settings.no_proxy:
            return settings
        if settings.port == settings.grpc_port:
            raise StartupError(f"HTTP and gRPC cannot share port {settings.port}; change --port or --grpc-port")
        with reserve(host, settings.port, "--port") as http:
            return replace(settings, port=http.getsockname()[1])


def _proxy_settings(settings: ServerSettings) -> ProxySettings:
    shared = {key: getattr(settings, key) for key in fields_of(HttpSettings)}
    return ProxySettings(upstream=address(reachable(settings.host), settings.grpc_port), **shared)


def _start_proxy(settings: ProxySettings, running: contextlib.AsyncExitStack) -> Child:
    proxy = Child("opserve_proxy", env={"_OPSERVE_PROXY_SETTINGS": json.dumps(asdict(settings))})
    running.push_async_callback(proxy.wait, _STOP_S)
    running.callback(proxy.terminate)
    return proxy


async def _until_listening(proxy: Child, settings: HttpSettings) -> None:
    while not proxy.exited.done():
        try:
            _, connection = await asyncio.open_connection(reachable(settings.host), settings.port)
        except OSError:
            await asyncio.sleep(0.02)
        else:
            connection.close()
            return
    await _until_exit(proxy)


async def _until_exit(proxy: Child | None) -> None:
    how = await (proxy.wait() if proxy else asyncio.Future[str]())
    raise StartupError(f"the HTTP proxy {how}")


async def _until_signal(work: Awaitable[None]) -> None:
    task = asyncio.ensure_future(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task

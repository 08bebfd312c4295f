"""One process of the proxy: `SOCKET READY` serves HTTP on granian, and `offload` answers its large requests."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import uvloop
from granian.constants import HTTPModes, Interfaces, SSLProtocols
from granian.log import LogLevels
from granian.net import SocketHolder  # type: ignore[attr-defined]
from granian.server.embed import Server

from opserve_common.heap import keep_returning_memory, settle_collector
from opserve_common.logs import start_logging
from opserve_protos.tracing import tracer_for
from opserve_proxy.factory import create_app
from opserve_proxy.gate import Gate
from opserve_proxy.offload import serve_offloaded
from opserve_proxy.settings import Settings
from opserve_proxy.upstream import Upstream

# granian makes connections past this number wait, idle ones included. Refusing is the gate's job.
_MAX_CONNECTIONS = 65_536
_BACKLOG = 4096


class _HttpServer(Server):
    """granian on the launcher's socket, which goes on listening if this process dies."""

    def __init__(self, gate: Gate, settings: Settings, listener: int) -> None:
        cert, key, ca = (
            Path(file) if file else None for file in (settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        )
        super().__init__(
            gate,
            interface=Interfaces.ASGINL,
            # With any other mode, granian ignores its timeout for headers.
            http=HTTPModes.http1,
            websockets=False,
            backpressure=_MAX_CONNECTIONS,
            ssl_cert=cert,
            ssl_key=key,
            ssl_ca=ca,
            ssl_client_verify=ca is not None,
            # As for gRPC.
            ssl_protocol_min=SSLProtocols.tls12,
            log_level=LogLevels.error,
            log_dictconfig={"loggers": {"_granian": {"propagate": True}}},
        )
        self._listener = listener

    def _init_shared_socket(self) -> None:
        # granian has no option for a socket that is already open.
        self._ssp, self._shd = None, SocketHolder(self._listener, False, _BACKLOG)  # type: ignore[call-arg, assignment]


async def _run(settings: Settings, arguments: list[str]) -> None:
    upstream, loop = Upstream(settings), asyncio.get_running_loop()
    app = create_app(settings, upstream)
    # The launcher sends it when the time to drain is up.
    loop.add_signal_handler(signal.SIGUSR1, lambda: loop.create_task(upstream.abandon()))
    settle_collector()
    if arguments == ["offload"]:
        await serve_offloaded(app)
        return
    listener, ready = map(int, arguments)
    gate = Gate(app, settings, tracer_for("opserve-proxy"))
    server = _HttpServer(gate, settings, listener)
    server.on_startup(lambda: os.write(ready, b"."))
    loop.add_signal_handler(signal.SIGTERM, server.stop)
    returning = asyncio.create_task(keep_returning_memory())
    following = asyncio.create_task(gate.follow_keys(upstream.keep_only))
    await server.serve()
    following.cancel()
    returning.cancel()


def main() -> None:
    settings = Settings.from_environment()
    start_logging("proxy", settings.log_format, settings.log_level)
    uvloop.run(_run(settings, sys.argv[1:]))


if __name__ == "__main__":
    main()

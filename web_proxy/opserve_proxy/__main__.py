"""Runs the proxy on granian."""

import asyncio
import functools
import os
import signal
from pathlib import Path
from typing import Any

from granian import Granian
from granian.constants import HTTPModes, Interfaces, Loops, SSLProtocols
from granian.log import LogLevels

from opserve_protos.collector import settle_collector
from opserve_protos.logs import start_logging
from opserve_proxy.app import create_app, create_metrics_app
from opserve_proxy.gate import Gate
from opserve_proxy.settings import Settings
from opserve_proxy.upstream import Upstream

# granian makes connections past this number wait, idle ones included. Refusing is the server's job.
_MAX_CONNECTIONS = 65_536
# A worker loses any signal that comes between its fork and its loop's first turn, so the kernel holds these till then.
_STOPPING = {signal.SIGTERM, signal.SIGUSR1}
_hold_signals = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, _STOPPING)
_release_signals = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, _STOPPING)


def _load_gate(*_: Any) -> Gate:
    """Called in each of granian's worker processes."""
    settings = Settings.from_environment()
    start_logging("proxy", settings.log_format, settings.log_level)
    upstream = Upstream(settings)
    gate = Gate((create_metrics_app if settings.only_metrics else create_app)(settings, upstream), settings)
    # The launcher sends it when the time to drain is up.
    loop = asyncio.get_event_loop()
    loop.add_signal_handler(signal.SIGUSR1, lambda: loop.create_task(upstream.abandon()))
    loop.call_soon(_release_signals)
    settle_collector()
    return gate


def main() -> None:
    settings = Settings.from_environment()
    start_logging("proxy", settings.log_format, settings.log_level)
    # That signal reaches this process too.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals)
    cert, key, ca = (
        Path(file) if file else None for file in (settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    )
    Granian(
        "opserve_proxy",
        address=settings.host,
        port=settings.port,
        workers=settings.proxy_processes,
        interface=Interfaces.ASGINL,
        loop=Loops.uvloop,
        # With any other mode, granian ignores its timeout for headers.
        http=HTTPModes.http1,
        websockets=False,
        backlog=4096,
        backpressure=_MAX_CONNECTIONS,
        ssl_cert=cert,
        ssl_key=key,
        ssl_ca=ca,
        ssl_client_verify=ca is not None,
        # As for gRPC.
        ssl_protocol_min=SSLProtocols.tls12,
        log_level=LogLevels.error,
        log_dictconfig={"loggers": {"_granian": {"propagate": True}}},
    ).serve(target_loader=_load_gate)


if __name__ == "__main__":
    main()

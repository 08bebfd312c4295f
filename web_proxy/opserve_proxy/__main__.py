"""Runs the proxy on granian."""

from typing import Any

from granian import Granian
from granian.constants import HTTPModes, Interfaces, Loops
from granian.log import LogLevels

from opserve_protos.collector import settle_collector
from opserve_protos.logs import start_logging
from opserve_proxy.app import create_app
from opserve_proxy.gate import Gate
from opserve_proxy.settings import Settings

# granian makes connections past this number wait, idle ones included. Refusing is the server's job.
_MAX_CONNECTIONS = 65_536


def load_gate(*_: Any) -> Gate:
    """Called in each of granian's worker processes."""
    settings = Settings.from_environment()
    start_logging("proxy", settings.log_format, settings.log_level)
    gate = Gate(create_app(settings), settings)
    settle_collector()
    return gate


def main() -> None:
    settings = Settings.from_environment()
    start_logging("proxy", settings.log_format, settings.log_level)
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
        log_level=LogLevels.error,
        log_dictconfig={"loggers": {"_granian": {"propagate": True}}},
    ).serve(target_loader=load_gate)


if __name__ == "__main__":
    main()

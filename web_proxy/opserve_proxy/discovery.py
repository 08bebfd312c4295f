"""Finds the addresses behind the servers' names, and follows them as they change."""

import contextlib
import logging
import re
import socket
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

_log = logging.getLogger(__name__)
_INTERVAL_S = 1.0
# Anything else is an address already, or a target in gRPC's own syntax.
_NAMED = re.compile(r"(?![\d.]+:|unix:)([\w.-]+):(\d+)")


class Target(NamedTuple):
    address: str
    # The HOST:PORT that led here, which is what a certificate must be for.
    name: str | None = None


class Discovery:
    """`targets` is never empty, and is another object only once it has changed."""

    def __init__(self, endpoints: Sequence[str]) -> None:
        # Until a name resolves, gRPC gets it as it is, and tells callers what is wrong with it.
        self._found: dict[str, tuple[Target, ...]] = {endpoint: (Target(endpoint),) for endpoint in endpoints}
        self._names = [named for endpoint in self._found if (named := _NAMED.fullmatch(endpoint))]
        self.targets: tuple[Target, ...] = ()
        self._look()
        if self._names:
            # The system's resolver blocks.
            threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        while True:
            time.sleep(_INTERVAL_S)
            if self._look():
                _log.info("the servers are now %s", ", ".join(target.address for target in self.targets))

    def _look(self) -> bool:
        for named in self._names:
            # The servers may well outlast a failure of DNS.
            with contextlib.suppress(OSError, UnicodeError):
                self._found[named[0]] = tuple(Target(f"{host}:{named[2]}", named[0]) for host in _hosts(named[1]))
        targets = tuple({target.address: target for found in self._found.values() for target in found}.values())
        if changed := targets != self.targets:
            self.targets = targets
        return changed


def _hosts(name: str) -> list[str]:
    """IPv4 addresses if there are any, so that a server with both kinds counts once."""
    hosts = sorted({str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)})
    return [host for host in hosts if ":" not in host] or [f"[{host}]" for host in hosts]

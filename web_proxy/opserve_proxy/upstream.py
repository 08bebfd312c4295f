"""The proxy's way to the gRPC servers."""

import functools
import time

from opserve_client.connections import StreamingConnection
from opserve_client.routing import Router

# For calls that run no model, and so should answer at once.
_QUICK_CALL_S = 5.0


class Upstream:
    def __init__(self, endpoints: str) -> None:
        self._endpoints = [endpoint.strip() for endpoint in endpoints.split(",")]

    @functools.cached_property
    def router(self) -> Router:
        """Made on first use, since a channel belongs to one process and its running event loop."""
        return Router([StreamingConnection(endpoint, {}) for endpoint in self._endpoints])


def quick_deadline() -> float:
    return time.monotonic() + _QUICK_CALL_S

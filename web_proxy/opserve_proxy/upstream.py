"""The proxy's way to the gRPC servers."""

import asyncio
import functools
import random
import time

from opserve_client.connections import StreamingConnection
from opserve_client.routing import Router
from opserve_protos.errors import Unavailable

# For calls that run no model, and so should answer at once.
_QUICK_CALL_S = 5.0


class Upstream:
    def __init__(self, endpoints: str) -> None:
        self.endpoints = [endpoint.strip() for endpoint in endpoints.split(",")]

    @functools.cached_property
    def router(self) -> Router:
        return Router(self._connections)

    async def metrics(self) -> dict[str, str]:
        """The metrics of each server that answers, by its endpoint."""
        calls = (connection.metrics(quick_deadline()) for connection in self._connections)
        answers = dict(zip(self.endpoints, await asyncio.gather(*calls, return_exceptions=True), strict=True))
        texts = {endpoint: text for endpoint, text in answers.items() if isinstance(text, str)}
        if not texts:
            raise Unavailable(str(answers[self.endpoints[0]]))
        return texts

    def report_refusal(self, model: str, code: str) -> None:
        """Have a server count a request that none of them saw. The count is lost if that server is down."""
        random.choice(self._connections).stream().report_refusal(model, code)

    @functools.cached_property
    def _connections(self) -> list[StreamingConnection]:
        """Made on first use, since a channel belongs to one process and its running event loop."""
        return [StreamingConnection(endpoint, {}) for endpoint in self.endpoints]


def quick_deadline() -> float:
    return time.monotonic() + _QUICK_CALL_S

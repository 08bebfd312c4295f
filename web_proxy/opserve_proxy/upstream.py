"""The proxy's way to the gRPC servers."""

import asyncio
import contextlib
import functools
import random
import time
from typing import Any

from google.protobuf.message import Message

from opserve_client.connections import StreamingConnection
from opserve_client.routing import Router
from opserve_protos.errors import DeadlineExceeded, Unavailable
from opserve_protos.open_inference.service import METHODS, SERVICE

# For calls that run no model, and so should answer at once.
_QUICK_CALL_S = 5.0


class _Connection(StreamingConnection):
    async def open_inference(self, method: str, message: Message, deadline: float | None) -> Any:
        asked, answer = METHODS[method]
        stub = self._channel.unary_unary(f"/{SERVICE}/{method}", asked.SerializeToString, answer.FromString)
        return await self._call(stub, message, deadline)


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

    async def ask_any(self, method: str, message: Message) -> Any:
        """Call a quick method of the Open Inference Protocol, on the first server that can answer."""
        for connection in self._connections[:-1]:
            with contextlib.suppress(Unavailable, DeadlineExceeded):
                return await connection.open_inference(method, message, quick_deadline())
        return await self._connections[-1].open_inference(method, message, quick_deadline())

    async def tell_all(self, method: str, message: Message, deadline: float | None) -> None:
        """Call such a method on every server. Once all have answered, raises the first failure."""
        calls = (connection.open_inference(method, message, deadline) for connection in self._connections)
        for answer in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer

    def report_refusal(self, model: str, code: str) -> None:
        """Have a server count a request that none of them saw. The count is lost if that server is down."""
        random.choice(self._connections).stream().report_refusal(model, code)

    @functools.cached_property
    def _connections(self) -> list[_Connection]:
        """Made on first use, since a channel belongs to one process and its running event loop."""
        return [_Connection(endpoint, {}) for endpoint in self.endpoints]


def quick_deadline() -> float:
    return time.monotonic() + _QUICK_CALL_S

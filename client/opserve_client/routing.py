"""Chooses a server for each call, and keeps what each server said about its models."""

import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from opserve_client.connections import Connection
from opserve_protos.errors import InvalidArgument, Overloaded, TooLarge, Unavailable
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata, ServerStatus
from opserve_protos.wording import shown

_Result = TypeVar("_Result")
Translate = Callable[[ModelMetadata], Awaitable[Request]]

# How long a server that was unavailable goes to the back of the line.
_AVOID_S = 1.0


@dataclass
class _Server:
    connection: Connection
    models: dict[tuple[str, str], ModelMetadata] = field(default_factory=dict)
    avoid_until: float = 0.0


class _MayHaveRun(Exception):
    """Wraps a failure after which the request must not be sent again."""


class Router:
    """Takes servers in turn, and tries the next when one is unavailable or overloaded."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self._servers = [_Server(connection) for connection in connections]
        self._turns = itertools.count()

    async def predict(self, model: str, version: str, translate: Translate, deadline: float | None) -> Response:
        """Send the request that `translate` builds from the model's metadata.

        Metadata is kept between calls. A refusal may mean that it is stale, so it is fetched again,
        and if the inputs have changed the request is translated anew.
        """

        async def on(server: _Server) -> Response:
            known = server.models.get((model, version))
            if known is not None:
                try:
                    return await _predict(server, known, version, translate, deadline)
                except InvalidArgument:
                    current = await _describe(server, model, version, deadline)
                    if current.signature_id == known.signature_id:
                        raise
            else:
                current = await _describe(server, model, version, deadline)
            return await _predict(server, current, version, translate, deadline)

        return await self._first_answer(on)

    async def metadata(self, model: str, version: str, deadline: float | None) -> ModelMetadata:
        return await self._first_answer(lambda server: _describe(server, model, version, deadline))

    async def status(self, deadline: float | None) -> ServerStatus:
        """The status of a server that is ready or, if none is, of one that answers."""
        unready: list[ServerStatus] = []

        async def on(server: _Server) -> ServerStatus:
            status = await server.connection.status(deadline)
            if not status.ready:
                unready.append(status)
                raise Unavailable("not ready")
            return status

        try:
            return await self._first_answer(on)
        except Unavailable:
            if not unready:
                raise
            return unready[0]

    async def close(self) -> None:
        for server in self._servers:
            await server.connection.close()

    async def _first_answer(self, call: Callable[[_Server], Awaitable[_Result]]) -> _Result:
        servers = self._in_order()
        for server in servers:
            try:
                return await call(server)
            except (Unavailable, Overloaded, _MayHaveRun) as failure:
                if not isinstance(failure, Overloaded):
                    server.avoid_until = time.monotonic() + _AVOID_S
                    server.models.clear()
                if isinstance(failure, _MayHaveRun):
                    raise failure.args[0] from None
                if server is servers[-1]:
                    raise
        raise Unavailable("there is no server to call")

    def _in_order(self) -> list[_Server]:
        if len(self._servers) < 2:
            return self._servers
        first, now = next(self._turns) % len(self._servers), time.monotonic()
        in_turn = self._servers[first:] + self._servers[:first]
        return sorted(in_turn, key=lambda server: server.avoid_until > now)


async def _describe(server: _Server, model: str, version: str, deadline: float | None) -> ModelMetadata:
    metadata = server.models[model, version] = await server.connection.metadata(model, version, deadline)
    return metadata


async def _predict(
    server: _Server, model: ModelMetadata, version: str, translate: Translate, deadline: float | None
) -> Response:
    request = await translate(model)
    request.version, request.signature_id = version, model.signature_id
    message = request.to_proto()
    # Checked here because an oversize message would end the stream that other requests share.
    if (size := message.ByteSize()) > model.max_request_bytes:
        raise TooLarge(
            f"the request takes {size} bytes as tensors; the limit for model {shown(model.name)} is "
            f"{model.max_request_bytes} (max_body_size)"
        )
    try:
        return Response.from_proto(await server.connection.predict(message, deadline))
    except Unavailable as failure:
        raise failure if model.idempotent else _MayHaveRun(failure) from None

"""Chooses a server for each call, and keeps what each server said about its models."""

import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from opserve_client.balancing import Pace, draw_order
from opserve_client.connections import Connection
from opserve_client.hedging import Race
from opserve_protos.errors import DeadlineExceeded, InvalidArgument, Overloaded, SequenceLost, TooLarge, Unavailable
from opserve_protos.messages import Request, Response, SequenceId
from opserve_protos.metadata import ModelMetadata, ServerStatus
from opserve_protos.tensors import size_of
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
    pace: Pace = field(default_factory=Pace)


class _MayHaveRun(Exception):
    """Wraps a failure after which the request must not be sent again."""


class Router:
    """Favours the servers that answer soonest, and tries another when one is unavailable or overloaded.

    A call goes to each server at most once, and to at most `retries` after its first. With a `race`, which must suit
    the connections, a slow call also goes to the next server.
    """

    def __init__(self, connections: Sequence[Connection], retries: int | None = None, race: Race | None = None) -> None:
        self._servers = [_Server(connection) for connection in connections]
        self._most_tries = None if retries is None else retries + 1
        self._race = race

    async def predict(self, model: str, version: str, translate: Translate, deadline: float | None) -> Response:
        """Send the request that `translate` builds from the model's metadata."""
        on: Callable[[_Server], Awaitable[Response]] = _Call(model, version, translate, deadline).send_to
        if len(self._servers) == 1:
            return await _first_answer(on, self._servers.copy())
        timed = functools.partial(_timed, on)
        if self._race and (await self._any_metadata(model, version, deadline)).idempotent:
            return await self._hedged(timed)
        return await _first_answer(timed, self._line_up())

    async def stream(
        self, model: str, version: str, translate: Translate, deadline: float | None
    ) -> AsyncGenerator[Response, None]:
        """`predict`, in parts. It is never hedged, and stays with a server once that has given a part."""
        on = _Call(model, version, translate, deadline, in_parts=True).send_to
        part, rest = await _first_answer(functools.partial(_timed, on), self._line_up())
        async with contextlib.aclosing(rest):
            while part is not None:
                yield Response.from_proto(part)
                part = await anext(rest, None)

    async def metadata(self, model: str, version: str, deadline: float | None) -> ModelMetadata:
        return await self._hedged(lambda server: _describe(server, model, version, deadline))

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
            return await self._hedged(on)
        except Unavailable:
            if not unready:
                raise
            return unready[0]

    async def pinned(self, model: str, version: str, deadline: float | None) -> "Router":
        """A router to just one server that has the model, for calls that share state there."""

        async def on(server: _Server) -> Router:
            router = Router([server.connection])
            await router.metadata(model, version, deadline)
            return router

        return await self._hedged(on)

    async def end_sequence(self, model: str, sequence_id: SequenceId, deadline: float | None) -> None:
        for server in self._servers:
            await server.connection.end_sequence(model, sequence_id, deadline)

    def is_stackable(self, model: str, version: str) -> bool:
        """Whether a server is known to take groups of requests for the model."""
        for server in self._servers:
            if known := server.models.get((model, version)):
                return known.stackable
        return False

    def replace(self, connections: Sequence[Connection]) -> None:
        """Send new calls to these servers. What is known of those that stay is kept."""
        before = {server.connection: server for server in self._servers}
        self._servers = [before.pop(each) if each in before else _Server(each) for each in connections]
        for gone in before.values():
            gone.models.clear()

    async def close(self) -> None:
        for server in self._servers:
            await server.connection.close()

    async def _any_metadata(self, model: str, version: str, deadline: float | None) -> ModelMetadata:
        """Where the servers differ, that of one whose model is not idempotent."""
        known = [metadata for server in self._servers if (metadata := server.models.get((model, version)))]
        return min(known, key=lambda each: each.idempotent) if known else await self.metadata(model, version, deadline)

    async def _hedged(self, call: Callable[[_Server], Awaitable[_Result]]) -> _Result:
        """For a call that may safely run twice. Both attempts draw on one line of servers."""
        attempt = functools.partial(_first_answer, call, self._line_up())
        return await (self._race(attempt) if self._race else attempt())

    def _line_up(self) -> list[_Server]:
        now = time.monotonic()
        drawn = [self._servers[index] for index in draw_order([server.pace for server in self._servers], now)]
        return sorted(drawn, key=lambda server: server.avoid_until > now)[: self._most_tries]


async def _first_answer(call: Callable[[_Server], Awaitable[_Result]], untried: list[_Server]) -> _Result:
    while untried:
        server = untried.pop(0)
        try:
            return await call(server)
        except (Unavailable, Overloaded, _MayHaveRun) as failure:
            if not isinstance(failure, Overloaded):
                server.avoid_until = time.monotonic() + _AVOID_S
                server.models.clear()
            if isinstance(failure, _MayHaveRun):
                raise failure.args[0] from None
            if not untried:
                raise
    raise Unavailable("there is no server to call")


async def _timed(call: Callable[[_Server], Awaitable[_Result]], server: _Server) -> _Result:
    # A first call also pays for connecting, and so is no measure.
    connected, answered, began_at = bool(server.models), False, time.monotonic()
    server.pace.begin(began_at)
    try:
        result = await call(server)
        answered = connected
        return result
    finally:
        server.pace.end(began_at, time.monotonic(), answered=answered)


async def _describe(server: _Server, model: str, version: str, deadline: float | None) -> ModelMetadata:
    metadata = server.models[model, version] = await server.connection.metadata(model, version, deadline)
    return metadata


@dataclass(slots=True)
class _Call:
    model: str
    version: str
    translate: Translate
    deadline: float | None
    in_parts: bool = False

    async def send_to(self, server: _Server) -> Any:
        """Gives a Response; or, `in_parts`, the first part and a generator of the rest.

        Metadata is kept between calls. A refusal may mean that it is stale, so it is fetched again,
        and if the inputs have changed the request is translated anew.
        """
        if known := server.models.get((self.model, self.version)):
            try:
                return await self._send(server.connection, known)
            except SequenceLost:
                raise
            except InvalidArgument:
                current = await _describe(server, self.model, self.version, self.deadline)
                if current.signature_id == known.signature_id:
                    raise
        else:
            current = await _describe(server, self.model, self.version, self.deadline)
        return await self._send(server.connection, current)

    async def _send(self, connection: Connection, model: ModelMetadata) -> Any:
        request = await self.translate(model)
        request.version, request.signature_id = self.version, model.signature_id
        message = request.to_wire()
        # Checked here because an oversize message would end the stream that other requests share.
        if (size := size_of(message)) > model.max_request_bytes:
            raise TooLarge(
                f"the request takes {size} bytes as tensors; the limit for model {shown(model.name)} is "
                f"{model.max_request_bytes} (max_body_size)"
            )
        try:
            if not self.in_parts:
                return Response.from_proto(await connection.predict(message, self.deadline))
            parts = connection.parts(message, self.deadline)
            return await anext(parts, None), parts
        except DeadlineExceeded as failure:
            failure.request_id = failure.request_id or request.request_id
            raise
        except Unavailable as failure:
            raise failure if model.idempotent else _MayHaveRun(failure) from None

"""The ASGI gate in front of Flask. It owns the connection, which plain WSGI cannot."""

import asyncio
import contextlib
import functools
import time
from typing import Any

from flask import Response

from opserve_protos.errors import Overloaded, ServingError
from opserve_proxy.admission import InFlight, Ticket
from opserve_proxy.app import App
from opserve_proxy.failures import OVERLOAD, TARGET
from opserve_proxy.offload import Offload, is_large
from opserve_proxy.replies import StreamedReply
from opserve_proxy.settings import Settings
from opserve_proxy.uploads import Receive, discard, read_body

# Most requests are answered sooner, and never pay for a task that watches their connection.
_WATCH_AFTER_S = 0.1


class Gate:
    def __init__(self, app: App, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._in_flight = InFlight(settings.max_in_flight, settings.max_body_size)
        self._offload = Offload()

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Any) -> None:
        environ, arrived_at = _environ(scope), time.monotonic()
        body = self._app.admit(environ)
        if isinstance(body, ServingError):
            await _turn_away(await self._app.respond(environ, body, arrived_at), environ, receive, send)
            return
        with Ticket(self._in_flight) as ticket:
            try:
                body = await self._take_in(environ, receive, ticket) if body is None else body
            except ServingError as refusal:
                response = await self._app.respond(environ, refusal, arrived_at)
                # The rest of the upload may still be on the wire. Under overload, new connections would add to it.
                if not isinstance(refusal, Overloaded):
                    response.headers["Connection"] = "close"
                await _send_whole(response, environ, send)
                return
            watch = _DisconnectWatch(receive)
            try:
                if is_large(body) and environ["REQUEST_METHOD"] != "HEAD":
                    response = await self._respond_elsewhere(environ, body, arrived_at)
                else:
                    response = await self._app.respond(environ, body, arrived_at)
                    ticket.answered(environ.get(OVERLOAD))
                if isinstance(response, StreamedReply):
                    await _send_chunks(response, send, watch)
                    return
            except asyncio.CancelledError:
                if not watch.caller_left:
                    raise
                # Nobody reads this, but granian logs an error if there is no reply.
                response = self._app.response_class(status=499)
            finally:
                watch.stop()
        await _send_whole(response, environ, send)

    async def _take_in(self, environ: dict[str, Any], receive: Receive, ticket: Ticket) -> bytes:
        """The body of a request that is within the caps. Raises a ServingError."""
        path, is_post = environ["PATH_INFO"], environ["REQUEST_METHOD"] == "POST"
        dialect = self._app.dialect_at(path)
        # No model's name looks like a path.
        target = environ[TARGET] = dialect.model_in_head(environ) if is_post and dialect.model_in_head else path
        try:
            ticket.admit(target, always=not is_post and path in self._app.health_paths)
        except Overloaded:
            await discard(receive, environ)
            raise
        body = await read_body(receive, environ, self._settings, ticket.hold)
        if body and dialect.model_in_body:
            target = environ[TARGET] = dialect.model_in_body(body)
            ticket.admit(target)
        return body

    async def _respond_elsewhere(self, environ: dict[str, Any], body: bytes, arrived_at: float) -> Response:
        try:
            return await self._offload.respond(environ, body, arrived_at)
        except ServingError as failure:
            return await self._app.respond(environ, failure, arrived_at)


class _DisconnectWatch:
    """Cancels the task that made it if the caller hangs up, and with it the RPC."""

    def __init__(self, receive: Receive) -> None:
        self.caller_left = False
        self._receive = receive
        self._handler = asyncio.current_task()
        self._pending: asyncio.Handle | asyncio.Task[None]
        self._pending = asyncio.get_running_loop().call_later(_WATCH_AFTER_S, self._start)

    def stop(self) -> None:
        self._pending.cancel()

    def _start(self) -> None:
        self._pending = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.caller_left = True
        if self._handler:
            self._handler.cancel()


async def _send_head(response: Response, send: Any) -> None:
    headers = [(name.encode(), value.encode()) for name, value in response.headers]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})


async def _send_whole(response: Response, environ: dict[str, Any], send: Any) -> None:
    await _send_head(response, send)
    body = b"" if environ["REQUEST_METHOD"] == "HEAD" else response.get_data()
    await send({"type": "http.response.body", "body": body})


async def _turn_away(response: Response, environ: dict[str, Any], receive: Receive, send: Any) -> None:
    """Answers at once. Then drops what is still coming, since some clients read nothing until they have sent it."""
    response.headers["Connection"] = "close"
    # Given a length, granian would close the connection as soon as it had sent that much.
    del response.headers["Content-Length"]
    await _send_head(response, send)
    if environ["REQUEST_METHOD"] != "HEAD":
        await send({"type": "http.response.body", "body": response.get_data(), "more_body": True})
        await discard(receive, environ)
    await send({"type": "http.response.body", "body": b""})


async def _send_chunks(response: StreamedReply, send: Any, watch: _DisconnectWatch) -> None:
    try:
        async with contextlib.aclosing(response.chunks):
            await _send_head(response, send)
            async for chunk in response.chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        watch.stop()
        await send({"type": "http.response.body", "body": b""})
    except asyncio.CancelledError:
        if not watch.caller_left:
            raise


def _environ(scope: dict[str, Any]) -> dict[str, Any]:
    """As much of a WSGI environment as routing and headers need. The body goes its own way."""
    environ = {
        "REQUEST_METHOD": scope["method"],
        "PATH_INFO": (scope["path"].rstrip("/") or "/").encode(errors="replace").decode("latin-1"),
        "QUERY_STRING": scope["query_string"].decode("latin-1"),
        "SERVER_NAME": "opserve",
        "SERVER_PORT": "80",
        "wsgi.url_scheme": scope["scheme"],
    }
    for name, value in scope["headers"]:
        environ[_environ_key(name)] = value.decode("latin-1")
    return environ


@functools.lru_cache(256)
def _environ_key(header: bytes) -> str:
    key = header.decode("latin-1").upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"

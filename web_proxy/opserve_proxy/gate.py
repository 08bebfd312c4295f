"""The ASGI gate in front of Flask. It owns the connection, which plain WSGI cannot.

granian's RSGI is quicker, but it buffers a streamed reply without bound, and hides a broken chunked upload.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from flask import Response

from opserve_client.groups import Gatherer, deadline_key
from opserve_common.logs import log_access
from opserve_protos import callers
from opserve_protos.callers import CALLER, read_routing_key
from opserve_protos.errors import InvalidArgument, Overloaded, ServingError
from opserve_protos.messages import request_id_from
from opserve_protos.tracing import Tracer, is_sampled
from opserve_proxy.admission import InFlight, Ticket
from opserve_proxy.app import App
from opserve_proxy.dialect import Environ, path_of
from opserve_proxy.failures import OVERLOAD, TARGET
from opserve_proxy.groups import MAX_MEMBER_BYTES, Member, Reading, WholeReply
from opserve_proxy.offload import Offload, is_large
from opserve_proxy.replies import StreamedReply, encoded_headers
from opserve_proxy.settings import Settings
from opserve_proxy.uploads import Caller, Receive

# Requests that differ only in these headers have the same head.
_OWN_HEADERS = {b"content-length", b"x-request-id", b"traceparent", b"tracestate"}
_REMEMBERED_HEADS = 256
_KEYS_POLL_S = 0.25


@dataclass(eq=False, slots=True)
class _Head:
    """What follows from a request's method, path and headers. Most requests repeat those of an earlier one."""

    environ: Environ
    # None if the body should be read. Otherwise, what the app gets in its place.
    instead_of_body: bytes | ServingError | None
    model_in_body: Callable[[bytes], str] | None
    is_health_check: bool
    read_member: Callable[[bytes], Reading | None] | None
    # Its team and its routing key. A group has one head, so its members agree on both.
    caller: callers.Caller


class Gate:
    def __init__(self, app: App, settings: Settings, tracer: Tracer | None = None) -> None:
        self._app = app
        self._tracer = tracer
        self._settings = settings
        self._in_flight = InFlight(settings.max_in_flight, settings.max_body_size)
        self._offload = Offload()
        self._groups = Gatherer(app.respond_to_group)
        self._head = functools.lru_cache(_REMEMBERED_HEADS)(self._read_head)

    async def follow_keys(self, on_change: Callable[[Collection[str]], None]) -> None:
        """Runs until it is cancelled. `on_change` gets the hashes that are left."""
        while self._settings.keys_copy:
            await asyncio.sleep(_KEYS_POLL_S)
            if self._app.access.reload_keys():
                self._head.cache_clear()
                on_change(self._app.access.keyring.teams)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Any) -> None:
        arrived_at, shared, own = time.monotonic(), [], {}
        for name, value in scope["headers"]:
            if name in _OWN_HEADERS:
                own[_environ_key(name)] = value.decode("latin-1")
            else:
                shared.append((name, value))
        head = self._head(scope["method"], scope["scheme"], scope["path"], scope["query_string"], *shared)
        CALLER.set(head.caller)
        observed = (self._tracer or self._settings.access_log) and not head.is_health_check
        await (self._observe if observed else self._serve)(head, head.environ | own, receive, send, arrived_at)

    async def _observe(self, head: _Head, environ: Environ, receive: Receive, send: Any, arrived_at: float) -> None:
        """`_serve`, with a span and an entry in the access log."""
        method, path, team, span = environ["REQUEST_METHOD"], path_of(environ), head.caller.team, None
        if self._tracer:
            parent, state = environ.get("HTTP_TRACEPARENT", ""), environ.get("HTTP_TRACESTATE", "")
            offered, route = head.caller._replace(traceparent=parent, tracestate=state), self._app.route_of(environ)
            attributes = {"http.request.method": method, "http.route": route, "url.path": path, "opserve.team": team}
            span = self._tracer.start(f"{method} {route}".strip(), offered, "SERVER", attributes, arrived_at)
            CALLER.set(span.caller)
        start: dict[str, Any] = {"status": 499, "headers": ()}

        async def noting_start(message: dict[str, Any]) -> None:
            if "status" in message:
                start.update(message)
            await send(message)

        try:
            await self._serve(head, environ, receive, noting_start, arrived_at)
        finally:
            status = start["status"]
            request_id = next((v.decode() for name, v in start["headers"] if name.lower() == b"x-request-id"), "")
            if span:
                outcome = {"http.response.status_code": status, "opserve.request_id": request_id}
                span.end(outcome, str(status) if status >= 500 else "")
            if self._settings.access_log:
                log_access(f"{method} {quote(path)}", status, team, request_id, time.monotonic() - arrived_at)

    async def _serve(self, head: _Head, environ: Environ, receive: Receive, send: Any, arrived_at: float) -> None:
        caller = Caller(receive, self._settings)
        try:
            if isinstance(refusal := head.instead_of_body, ServingError):
                refusal = type(refusal)(refusal.message)
                await _turn_away(await self._app.respond(environ, refusal, arrived_at), environ, caller, send)
                return
            with Ticket(self._in_flight, head.caller.team) as ticket:
                reply = await self._answer(head, environ, caller, ticket, arrived_at)
                if isinstance(reply, StreamedReply):
                    await _send_chunks(reply, caller, send)
                    return
        except asyncio.CancelledError:
            if not caller.left:
                raise
            # Nobody reads this, but granian logs an error if there is no reply.
            reply = 499, [], b""
        finally:
            caller.stop_watching()
        if isinstance(reply, Response):
            reply = (
                reply.status_code,
                encoded_headers(reply),
                b"" if environ["REQUEST_METHOD"] == "HEAD" else reply.get_data(),
            )
        await send({"type": "http.response.start", "status": reply[0], "headers": reply[1]})
        await send({"type": "http.response.body", "body": reply[2]})

    def _read_head(self, method: str, scheme: str, path: str, query: bytes, *headers: tuple[bytes, bytes]) -> _Head:
        # As much of a WSGI environment as routing and headers need. The body goes its own way.
        path = (path.rstrip("/") or "/").encode(errors="replace").decode("latin-1")
        environ = {_environ_key(name): value.decode("latin-1") for name, value in headers} | {
            "REQUEST_METHOD": method,
            "PATH_INFO": path,
            "QUERY_STRING": query.decode("latin-1"),
            "SERVER_NAME": "opserve",
            "SERVER_PORT": "80",
            "wsgi.url_scheme": scheme,
        }
        instead_of_body, dialect, is_post = self._app.admit(environ), self._app.dialect_at(path), method == "POST"
        # Flask leaves its request there, with all that it has worked out from the first caller's headers.
        environ.pop("werkzeug.request", None)
        caller = self._app.access.caller(environ)
        try:
            routing_key = read_routing_key(environ.get("HTTP_X_ROUTING_KEY", ""), "X-Routing-Key")
            caller = caller._replace(routing_key=routing_key)
        except InvalidArgument as refusal:
            instead_of_body = instead_of_body or refusal.with_traceback(None)
        if instead_of_body is None:
            # No model's name looks like a path.
            environ[TARGET] = dialect.model_in_head(environ) if is_post and dialect.model_in_head else path
        is_health_check = not is_post and path in self._app.health_paths
        read_member = self._app.member_reader(environ) if is_post and instead_of_body is None else None
        return _Head(environ, instead_of_body, dialect.model_in_body, is_health_check, read_member, caller)

    async def _answer(
        self, head: _Head, environ: Environ, caller: Caller, ticket: Ticket, arrived_at: float
    ) -> Response | WholeReply:
        if isinstance(body := head.instead_of_body, bytes):
            return await self._app.respond(environ, body, arrived_at)
        try:
            try:
                ticket.admit(environ[TARGET], always=head.is_health_check)
            except Overloaded:
                await caller.discard_body(environ)
                raise
            body = await caller.read_body(environ, ticket.hold)
            if body and head.model_in_body:
                environ[TARGET] = head.model_in_body(body)
                ticket.admit(environ[TARGET])
        except ServingError as refusal:
            response = await self._app.respond(environ, refusal, arrived_at)
            # The rest of the upload may still be on the wire. Under overload, new connections would add to it.
            if not isinstance(refusal, Overloaded):
                response.headers["Connection"] = "close"
            return response

        outcome: Response | WholeReply | ServingError | None = None
        may_join = len(body) <= MAX_MEMBER_BYTES and not (self._tracer and is_sampled(CALLER.get()))
        if may_join and head.read_member and (reading := head.read_member(body)):
            request_id = environ["HTTP_X_REQUEST_ID"] = request_id_from(environ.get("HTTP_X_REQUEST_ID", ""))
            # Their timeouts are equal, but each counts from its own arrival, and an upload may have been slow.
            key = head, reading[0], "HTTP_X_REQUEST_TIMEOUT" in environ and deadline_key(arrived_at)
            outcome = await self._groups.join(key, Member(environ, *reading, request_id, arrived_at))
        elif is_large(body) and environ["REQUEST_METHOD"] != "HEAD":
            try:
                outcome = await self._offload.respond(environ, body, arrived_at)
            except ServingError as failure:
                outcome = failure
        if outcome is None or isinstance(outcome, ServingError):
            outcome = await self._app.respond(environ, outcome or body, arrived_at)
        ticket.answered(environ.get(OVERLOAD))
        return outcome


async def _turn_away(response: Response, environ: Environ, caller: Caller, send: Any) -> None:
    """Answers at once. Then drops what is still coming, since some clients read nothing until they have sent it."""
    response.headers["Connection"] = "close"
    # Given a length, granian would close the connection as soon as it had sent that much.
    del response.headers["Content-Length"]
    await send({"type": "http.response.start", "status": response.status_code, "headers": encoded_headers(response)})
    if environ["REQUEST_METHOD"] != "HEAD":
        await send({"type": "http.response.body", "body": response.get_data(), "more_body": True})
        await caller.discard_body(environ)
    await send({"type": "http.response.body", "body": b""})


async def _send_chunks(response: StreamedReply, caller: Caller, send: Any) -> None:
    try:
        async with contextlib.aclosing(response.chunks):
            await send(
                {"type": "http.response.start", "status": response.status_code, "headers": encoded_headers(response)}
            )
            async for chunk in response.chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        caller.stop_watching()
        await send({"type": "http.response.body", "body": b""})
    except asyncio.CancelledError:
        if not caller.left:
            raise


@functools.lru_cache(256)
def _environ_key(header: bytes) -> str:
    key = header.decode("latin-1").upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"

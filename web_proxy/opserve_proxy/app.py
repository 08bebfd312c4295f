"""The Flask application, which owns every route."""

import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from types import CoroutineType, SimpleNamespace
from typing import Any

from flask import Blueprint, Flask, Request, Response, abort, request
from flask.sessions import NullSession, SessionInterface
from werkzeug.exceptions import HTTPException

from opserve_protos import errors
from opserve_protos.messages import request_id_from
from opserve_protos.wording import shown
from opserve_proxy.access import Access, has_key
from opserve_proxy.dialect import Dialect, Environ, path_of
from opserve_proxy.failures import error_reply
from opserve_proxy.groups import GroupReply, Member, Reading, WholeReply
from opserve_proxy.origins import is_preflight
from opserve_proxy.replies import encoded_headers
from opserve_proxy.routes import RememberedRoutes
from opserve_proxy.settings import Settings
from opserve_proxy.upstream import Upstream

_log = logging.getLogger(__name__)
_LONGEST_TIMEOUT_S = 1e7


class App(Flask):
    """Flask on the event loop. A view must not block; it awaits its RPC, and no thread waits for it.

    Hooks and error handlers are plain functions.
    """

    def __init__(self, settings: Settings, upstream: Upstream, dialects: Sequence[Dialect]) -> None:
        super().__init__(__name__, static_folder=None)
        # It would answer with an HTML redirect.
        self.url_map.merge_slashes = False
        self.config["PROVIDE_AUTOMATIC_OPTIONS"] = False
        self.access = Access(settings)
        self.session_interface = _NoSessions()
        self._by_root = {dialect.root: dialect for dialect in dialects}
        self.health_paths = {path for dialect in dialects for path in dialect.health_paths}
        for dialect in dialects:
            routes = Blueprint(dialect.name, __name__)
            dialect.add_routes(routes, upstream)
            self.register_blueprint(routes, url_prefix=f"/{dialect.root}" if dialect.root else None)
        self.register_error_handler(
            Exception, lambda failure: error_reply(failure, self.dialect_at(request.path), upstream)
        )
        self._routes = RememberedRoutes(
            self.url_map, next(dialect.fallback for dialect in dialects if dialect.fallback)
        )

    def dialect_at(self, path: str) -> Dialect:
        return self._by_root.get(path[1:].partition("/")[0]) or self._by_root[""]

    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func

    def create_url_adapter(self, request: Request | None) -> Any:
        """As much of a MapAdapter as Flask needs to dispatch one request."""
        return request and SimpleNamespace(match=lambda return_rule: self._routes.find(request.path, request.method))

    def admit(self, environ: dict[str, Any]) -> bytes | errors.ServingError | None:
        """None if the request's body should be read. Otherwise, what `respond` gets in its place."""
        if self.access.is_plain(environ):
            return None
        with self.request_context(environ):
            refusal = self.access.admit(self.view_functions.get(request.endpoint or ""))
            return refusal or (None if has_key() else b"")

    def route_of(self, environ: Environ) -> str:
        """The pattern that a request's path matches."""
        try:
            return self._routes.find(path_of(environ), environ["REQUEST_METHOD"])[0].rule
        except HTTPException:
            return ""

    def member_reader(self, environ: Environ) -> Callable[[bytes], Reading | None] | None:
        """If the view of a POST can answer groups, its function that reads a body for one."""
        try:
            rule, arguments = self._routes.find(path_of(environ), "POST")
        except HTTPException:
            return None
        read = getattr(self.view_functions[rule.endpoint], "takes_groups", None)
        return read and functools.partial(read, **arguments)

    async def respond(self, environ: Environ, body: bytes | errors.ServingError, arrived_at: float) -> Response:
        """The gate calls this in place of `wsgi_app`. `body` may be the error that stopped the request there."""
        request_id = request_id_from(environ.get("HTTP_X_REQUEST_ID", ""))
        response = await self._dispatch(environ, body, request_id, arrived_at)
        response.headers.add("X-Request-Id", request_id)
        _log_answer(environ, response.status_code, request_id)
        return response

    async def respond_to_group(self, members: list[Member]) -> list[WholeReply | errors.ServingError | None]:
        """For each member: its reply, an error to `respond` with, or None if it has to be answered alone."""
        environ, arrived_at = members[0].environ, max(member.arrived_at for member in members)
        reply = await self._dispatch(environ, b"", members[0].request_id, arrived_at, members)
        if not isinstance(reply, GroupReply):
            return [None] * len(members)
        if _log.isEnabledFor(logging.DEBUG):
            for member, answer in zip(members, reply.bodies, strict=True):
                if isinstance(answer, bytes):
                    _log_answer(environ, reply.status_code, member.request_id)
        status, headers = reply.status_code, encoded_headers(reply)
        return [
            (
                status,
                [*headers, (b"x-request-id", member.request_id.encode()), (b"content-length", b"%d" % len(answer))],
                answer,
            )
            if isinstance(answer, bytes)
            else answer
            for member, answer in zip(members, reply.bodies, strict=True)
        ]

    async def _dispatch(
        self,
        environ: Environ,
        body: bytes | errors.ServingError,
        request_id: str,
        arrived_at: float,
        members: Sequence[Member] = (),
    ) -> Response:
        with self.app_context() as shared, self.request_context(environ) as context:
            shared.g.request_id, shared.g.body, shared.g.members = request_id, body, members
            try:
                if isinstance(body, errors.ServingError):
                    raise body
                shared.g.deadline = _deadline(environ.get("HTTP_X_REQUEST_TIMEOUT"), arrived_at)
                if is_preflight(environ):
                    abort(Response(status=204))
            except (errors.ServingError, HTTPException) as early_end:
                # Flask raises it in place of calling the view, as it does a 404.
                context.request.routing_exception = early_end  # type: ignore[assignment]
            try:
                reply: Any = self.full_dispatch_request()
                response: Response = await reply if isinstance(reply, CoroutineType) else reply
            except Exception as failure:
                response = self.handle_exception(failure)
        if self.access.origins.listed:
            response.headers.extend(self.access.origins.headers(environ))
        return response

    def finalize_request(self, rv: Any, from_error_handler: bool = False) -> Any:
        """Flask calls this with what the view returned. A coroutine has to finish first."""
        if isinstance(rv, CoroutineType):
            return self._finalize_later(rv)
        return super().finalize_request(rv, from_error_handler)

    async def _finalize_later(self, view: Awaitable[Any]) -> Response:
        try:
            result = await view
        except Exception as failure:
            result = self.handle_user_exception(failure)
        return super().finalize_request(result)


class _NoSessions(SessionInterface):
    """Flask would build an empty session for each request."""

    _NONE = NullSession()

    def open_session(self, app: Flask, request: Request) -> NullSession:
        return self._NONE


def _log_answer(environ: Environ, status: int, request_id: str) -> None:
    if _log.isEnabledFor(level := logging.WARNING if status == 500 else logging.DEBUG):
        _log.log(
            level, "%s %s %d", environ["REQUEST_METHOD"], environ["PATH_INFO"], status, extra={"request_id": request_id}
        )


def _deadline(header: str | None, arrived_at: float) -> float | None:
    if header is None:
        return None
    try:
        if 0 < (seconds := float(header)) < _LONGEST_TIMEOUT_S:
            return arrived_at + seconds
    except ValueError:
        pass
    raise errors.InvalidArgument(f"X-Request-Timeout is {shown(header)}; expected a number of seconds, such as 2.5")

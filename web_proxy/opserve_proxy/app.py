"""The Flask application, which owns every route."""

import functools
import inspect
import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

from flask import Flask, Request, Response, g, request

from opserve_protos import errors
from opserve_protos.messages import request_id_from
from opserve_protos.wording import shown
from opserve_proxy import console, health, metrics, openapi
from opserve_proxy.access import Access, has_key
from opserve_proxy.dialects import feed_fetch, open_inference, openai, paddle, simple_server
from opserve_proxy.failures import error_reply
from opserve_proxy.floods import Floods
from opserve_proxy.origins import is_preflight
from opserve_proxy.routes import RememberedRoutes
from opserve_proxy.settings import Settings
from opserve_proxy.upstream import Upstream

_log = logging.getLogger(__name__)
_LONGEST_TIMEOUT_S = 1e7


class App(Flask):
    """Flask on the event loop. A view must not block; it awaits its RPC, and no thread waits for it."""

    def __init__(self, settings: Settings, fallback: str) -> None:
        """`fallback` is the view for paths that match no rule."""
        super().__init__(__name__, static_folder=None)
        # It would answer with an HTML redirect.
        self.url_map.merge_slashes = False
        self._access = Access(settings)
        self._fallback = fallback
        self.floods = Floods()

    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func

    def create_url_adapter(self, request: Request | None) -> Any:
        return request and self._routes.adapter(request.path, request.method)

    @functools.cached_property
    def _routes(self) -> RememberedRoutes:
        return RememberedRoutes(self.url_map, self._fallback)

    def admit(self, environ: dict[str, Any]) -> bytes | errors.ServingError | None:
        """None if the request's body should be read. Otherwise, what `respond` gets in its place."""
        if self._access.is_plain(environ):
            return None
        with self.request_context(environ):
            refusal = self._access.admit(self.view_functions.get(request.endpoint or ""))
            return refusal or (None if has_key() else b"")

    async def respond(self, environ: dict[str, Any], body: bytes | errors.ServingError, arrived_at: float) -> Response:
        """What `wsgi_app` does, for views that are coroutines. `body` may be why there is none."""
        request_id = request_id_from(environ.get("HTTP_X_REQUEST_ID", ""))
        if (
            isinstance(body, bytes)
            and environ["REQUEST_METHOD"] == "POST"
            and (refusal := self.floods.refusal_for(environ["PATH_INFO"], body, time.monotonic()))
        ):
            response = refusal.repeat(request_id)
        else:
            with self.floods.answering(environ["PATH_INFO"]):
                response = await self._dispatch(environ, body, request_id, arrived_at)
        response.headers.add("X-Request-Id", request_id)
        if self._access.origins.listed:
            response.headers.extend(self._access.origins.headers(environ))
        status = response.status_code
        level = logging.WARNING if status == 500 else logging.DEBUG
        _log.log(
            level, "%s %s %d", environ["REQUEST_METHOD"], environ["PATH_INFO"], status, extra={"request_id": request_id}
        )
        return response

    async def _dispatch(
        self, environ: dict[str, Any], body: bytes | errors.ServingError, request_id: str, arrived_at: float
    ) -> Response:
        with self.request_context(environ):
            g.request_id = request_id
            try:
                if isinstance(body, errors.ServingError):
                    raise body
                g.body = body
                g.deadline = _deadline(environ.get("HTTP_X_REQUEST_TIMEOUT"), arrived_at)
                result: Any = ("", 204) if is_preflight(environ) else self.dispatch_request()
                if inspect.isawaitable(result):
                    result = await result
            except Exception as failure:
                result = self.handle_user_exception(failure)
            return self.make_response(result)


def create_app(settings: Settings, upstream: Upstream) -> App:
    app = App(settings, simple_server.FALLBACK)
    app.register_blueprint(health.blueprint(upstream))
    app.register_blueprint(console.blueprint(upstream))
    app.register_blueprint(openapi.blueprint(upstream))
    app.register_blueprint(metrics.blueprint(upstream))
    app.register_blueprint(feed_fetch.blueprint(upstream))
    app.register_blueprint(paddle.blueprint(upstream))
    app.register_blueprint(open_inference.blueprint(upstream))
    app.register_blueprint(openai.blueprint(upstream))
    app.register_blueprint(simple_server.blueprint(upstream))
    app.register_error_handler(Exception, functools.partial(error_reply, upstream, app.floods))
    return app


def create_metrics_app(settings: Settings, upstream: Upstream) -> App:
    def elsewhere() -> NoReturn:
        raise errors.NotFound(f"there is nothing at {shown(request.path)}; this port has only GET /metrics")

    app = App(settings, "elsewhere")
    app.add_url_rule("/<path:path>", view_func=elsewhere, build_only=True, provide_automatic_options=False)
    app.register_blueprint(metrics.blueprint(upstream))
    app.register_error_handler(Exception, functools.partial(error_reply, upstream, app.floods))
    return app


def _deadline(header: str | None, arrived_at: float) -> float | None:
    if header is None:
        return None
    try:
        if 0 < (seconds := float(header)) < _LONGEST_TIMEOUT_S:
            return arrived_at + seconds
    except ValueError:
        pass
    raise errors.InvalidArgument(f"X-Request-Timeout is {shown(header)}; expected a number of seconds, such as 2.5")

"""The Flask application, which owns every route."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from flask import Flask, Response, g, request
from werkzeug import exceptions

from opserve_protos import errors
from opserve_protos.messages import request_id_from
from opserve_protos.wording import shown
from opserve_proxy import health
from opserve_proxy.dialects import feed_fetch
from opserve_proxy.replies import json_reply
from opserve_proxy.settings import Settings
from opserve_proxy.upstream import Upstream

_log = logging.getLogger(__name__)
_RETRY_AFTER_S = "1"


class App(Flask):
    """Flask on the event loop. A view must not block; it awaits its RPC, and no thread waits for it."""

    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func

    async def respond(self, environ: dict[str, Any], body: bytes | errors.ServingError) -> Response:
        """What `wsgi_app` does, for views that are coroutines. `body` may be why there is none."""
        with self.request_context(environ):
            g.request_id = request_id = request_id_from(environ.get("HTTP_X_REQUEST_ID", ""))
            try:
                if isinstance(body, errors.ServingError):
                    raise body
                g.body = body
                result: Any = self.dispatch_request()
                if inspect.isawaitable(result):
                    result = await result
            except Exception as failure:
                result = self.handle_user_exception(failure)
            response = self.make_response(result)
        response.headers["X-Request-Id"] = request_id
        return response


def create_app(settings: Settings) -> App:
    app = App(__name__, static_folder=None)
    # It would answer with an HTML redirect.
    app.url_map.merge_slashes = False
    upstream = Upstream(settings.upstream)
    app.register_blueprint(health.blueprint(upstream))
    app.register_blueprint(feed_fetch.blueprint(upstream))
    app.register_error_handler(Exception, _error_reply)
    return app


def _error_reply(failure: Exception) -> Response:
    error = _as_serving_error(failure)
    body = {"code": error.code, "message": error.message, "request_id": g.request_id}
    reply = json_reply({"error": body}, error.http_status)
    if error.http_status == 503:
        reply.headers["Retry-After"] = _RETRY_AFTER_S
    if isinstance(failure, exceptions.MethodNotAllowed):
        reply.headers["Allow"] = ", ".join(sorted(failure.valid_methods or ()))
    return reply


def _as_serving_error(failure: Exception) -> errors.ServingError:
    if isinstance(failure, errors.ServingError):
        return failure
    if isinstance(failure, exceptions.NotFound):
        return errors.NotFound(
            f"there is nothing at {shown(request.path)}; try POST /<model>/prediction, GET /<model>/metadata "
            "or GET /health/ready"
        )
    if isinstance(failure, exceptions.MethodNotAllowed):
        allowed = " or ".join(sorted(set(failure.valid_methods or ()) - {"HEAD", "OPTIONS"}))
        return errors.MethodNotAllowed(f"{shown(request.path)} takes {allowed}, not {shown(request.method)}")
    if isinstance(failure, exceptions.HTTPException):
        return errors.InvalidArgument(failure.description or failure.name)
    _log.error("unexpected failure", exc_info=failure, extra={"request_id": g.request_id})
    return errors.Internal(f"the proxy failed with {type(failure).__name__}; its log has the details")

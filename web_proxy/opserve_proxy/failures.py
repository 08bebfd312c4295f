"""Turns whatever a view raised into a reply, in its dialect."""

import logging
import time
from collections.abc import Callable

from flask import Response, g, request
from werkzeug import exceptions

from opserve_protos import errors
from opserve_protos.wording import shown
from opserve_proxy.dialects import open_inference, openai
from opserve_proxy.floods import Floods, Refusal
from opserve_proxy.replies import json_reply
from opserve_proxy.upstream import Upstream

_log = logging.getLogger(__name__)
_RETRY_AFTER_S = "1"
_ErrorBody = Callable[[errors.ServingError], object]


def error_reply(upstream: Upstream, floods: Floods, failure: Exception) -> Response:
    """A view may set `g.error_body`; and `g.for_newest`, a Refusal's `covers`, to have floods refused unparsed."""
    error, name = _as_serving_error(failure), (request.view_args or {}).get("name", "")
    if request.blueprint == open_inference.NAME:
        g.error_body = open_inference.error_body
    elif request.path.split("/")[1] == openai.ROOT:
        g.error_body = openai.error_body
    error_body = g.get("error_body")
    # An error has an id if its request reached a server.
    if not error.request_id:
        if request.method == "POST" and name:
            upstream.report_refusal(name, error.code)
    elif isinstance(error, errors.Overloaded) and "for_newest" in g and g.for_newest(g.body):
        # The original's traceback holds its request's tensors.
        bare = errors.Overloaded(error.message)

        def repeat(request_id: str) -> Response:
            upstream.report_refusal(name, bare.code)
            return _reply(bare, error_body, request_id)

        floods.note(request.environ["PATH_INFO"], Refusal(g.for_newest, repeat), time.monotonic())
    reply = _reply(error, error_body, g.request_id)
    if isinstance(failure, exceptions.MethodNotAllowed):
        reply.headers["Allow"] = ", ".join(sorted(failure.valid_methods or ()))
    return reply


def _reply(error: errors.ServingError, error_body: _ErrorBody | None, request_id: str) -> Response:
    own = {"error": {"code": error.code, "message": error.message, "request_id": request_id}}
    reply = json_reply(error_body(error) if error_body else own, error.http_status)
    if error.http_status == 503:
        reply.headers["Retry-After"] = _RETRY_AFTER_S
    if error.http_status == 401:
        reply.headers["WWW-Authenticate"] = "Bearer"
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

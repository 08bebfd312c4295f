"""Turns whatever a view raised into a reply, in its dialect."""

import logging

from flask import Response, g, request
from werkzeug import exceptions

from opserve_protos import errors
from opserve_protos.wording import shown
from opserve_proxy.dialect import Dialect
from opserve_proxy.replies import json_reply
from opserve_proxy.upstream import Upstream

_log = logging.getLogger(__name__)
_RETRY_AFTER_S = "1"
# Keys of a request's WSGI environment. The gate sets the model that it counted the request for, and reads the
# message with which a server refused it as overloaded.
TARGET, OVERLOAD = "opserve.target", "opserve.overload"


def error_reply(failure: Exception, dialect: Dialect, upstream: Upstream) -> Response:
    """A view may set `g.model`, under which a refusal is counted, and `g.error_body`, in place of its dialect's."""
    error, environ = _as_serving_error(failure), request.environ
    # An error has an id if its request reached a server.
    if error.request_id:
        if isinstance(error, errors.Overloaded):
            environ[OVERLOAD] = error.message
    elif request.method == "POST" and not g.members:
        name = g.get("model", (request.view_args or {}).get("name"))
        if (name := environ.get(TARGET, name) if error is g.body else name) is not None:
            upstream.report_refusal(name, error.code)
    error_body = g.get("error_body", dialect.error_body)
    own = {"error": {"code": error.code, "message": error.message, "request_id": g.request_id}}
    if error.reason:
        own["error"]["reason"] = error.reason
    reply = json_reply(error_body(error) if error_body else own, error.http_status)
    if error.http_status == 503:
        reply.headers["Retry-After"] = _RETRY_AFTER_S
    if isinstance(error, errors.RateLimited):
        reply.headers["Retry-After"] = str(error.retry_after_s)
    if error.http_status == 401:
        reply.headers["WWW-Authenticate"] = "Bearer"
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
    if isinstance(failure, exceptions.InternalServerError):
        # An after_request hook failed, and Flask has logged it.
        return errors.Internal("the proxy failed while it finished the reply; its log has the details")
    if isinstance(failure, exceptions.HTTPException):
        return errors.InvalidArgument(failure.description or failure.name)
    _log.error("unexpected failure", exc_info=failure, extra={"request_id": g.request_id})
    return errors.Internal(f"the proxy failed with {type(failure).__name__}; its log has the details")

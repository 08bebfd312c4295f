"""What every servicer does alike: deadlines and failures."""

import logging
import time
from typing import Any, NoReturn, TypeAlias

import grpc

from opserve_protos import errors
from opserve_server.base.errors import describe, without_folders

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_log = logging.getLogger(__name__)
# gRPC reports a call with no deadline as having centuries.
_FOREVER_S = 1e7


def deadline_after(timeout_s: float | None) -> float | None:
    return time.monotonic() + timeout_s if timeout_s is not None and timeout_s < _FOREVER_S else None


def as_serving_error(failure: Exception, request_id: str) -> errors.ServingError:
    """A new error with this request's id, since one failure may end many requests."""
    if isinstance(failure, errors.ServingError):
        return type(failure)(failure.message, request_id or failure.request_id)
    _log.error("unexpected failure", exc_info=failure, extra={"request_id": request_id})
    return errors.Internal(f"the server failed: {without_folders(describe(failure))}", request_id)


async def abort(context: Context, failure: Exception, request_id: str = "") -> NoReturn:
    error = as_serving_error(failure, request_id)
    trailers = ((errors.CODE_TRAILER, error.code), (errors.REQUEST_ID_TRAILER, error.request_id))
    reason = ((errors.REASON_TRAILER, error.reason),) if error.reason else ()
    await context.abort(grpc.StatusCode[error.grpc_status], error.message, trailers + reason)


async def refuse(refusal: errors.ServingError, message: object, context: Context) -> NoReturn:
    """With `refusal` bound, a handler that fails every call."""
    await abort(context, refusal)

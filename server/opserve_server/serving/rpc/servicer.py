"""The interface of a gRPC dialect, and what all of them do alike: deadlines and failures."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.message import Message

from opserve_protos import errors
from opserve_server.base.errors import describe, without_folders
from opserve_server.serving.models.manager import ModelManager

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_log = logging.getLogger(__name__)
# gRPC reports a call with no deadline as having centuries.
_FOREVER_S = 1e7


class Servicer:
    """Translates its callers' messages to and from the model manager's, and decides nothing else."""

    # The gRPC services that reflection lists, and the methods that need no API key, as /SERVICE/METHOD.
    reflected_services: tuple[str, ...] = ()
    open_methods: tuple[str, ...] = ()
    # Those that a team may call only if it administers.
    admin_methods: tuple[str, ...] = ()

    def __init__(self, manager: ModelManager, stopping: asyncio.Event) -> None:
        """Its streams must end once `stopping` is set."""
        self._manager, self._stopping = manager, stopping

    def services(self) -> dict[str, dict[str, Any]]:
        """gRPC's method handlers, by service and by method."""
        raise NotImplementedError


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
    wait = (("retry-after", str(error.retry_after_s)),) if isinstance(error, errors.RateLimited) else ()
    await context.abort(grpc.StatusCode[error.grpc_status], error.message, trailers + reason + wait)


def unary(
    method: Callable[[Any, Context], Awaitable[Message]],
    takes: type[Message],
    reword: Callable[[errors.ServingError], errors.ServingError] = lambda error: error,
) -> Any:
    """The handler of a method that gives a message. Whatever that raises becomes the call's status."""

    async def answer(message: Message, context: Context) -> bytes:
        try:
            return (await method(message, context)).SerializeToString()
        except Exception as failure:
            await abort(context, reword(as_serving_error(failure, "")))

    return grpc.unary_unary_rpc_method_handler(answer, takes.FromString)


async def refuse(refusal: errors.ServingError, message: object, context: Context) -> NoReturn:
    """With `refusal` bound, a handler that fails every call."""
    await abort(context, refusal)

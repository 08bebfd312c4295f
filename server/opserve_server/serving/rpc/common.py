"""What every servicer does alike: deadlines, sizes and failures."""

import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from opserve_protos import errors, limits
from opserve_protos.messages import Response
from opserve_protos.tensors import byte_size
from opserve_server.base.errors import describe, without_folders

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_Message = TypeVar("_Message", bound=Message)

_log = logging.getLogger(__name__)
# gRPC reports a call with no deadline as having centuries.
_FOREVER_S = 1e7


def deadline_after(timeout_s: float | None) -> float | None:
    return time.monotonic() + timeout_s if timeout_s is not None and timeout_s < _FOREVER_S else None


def with_size(kind: type[_Message]) -> Callable[[bytes], tuple[_Message, int]]:
    """A deserializer that also gives the size, since protobuf can measure a message only by writing it."""
    return lambda data: (kind.FromString(data), len(data))


def check_request_size(size: int, limit: int) -> None:
    if size > limit:
        raise errors.TooLarge(f"the request has {size} bytes; the limit is {limit} (max_body_size)")


def response_size(response: Response) -> int:
    size = sum(map(byte_size, response.outputs.values()))
    if size > limits.MAX_MESSAGE_BYTES:
        raise errors.TooLarge(
            f"the reply would take {size} bytes; the limit is {limits.MAX_MESSAGE_BYTES}. "
            "Send fewer rows, or fetch fewer outputs"
        )
    return size


def as_serving_error(failure: Exception, request_id: str) -> errors.ServingError:
    if isinstance(failure, errors.ServingError):
        return failure
    _log.error("unexpected failure", exc_info=failure, extra={"request_id": request_id})
    return errors.Internal(f"the server failed: {without_folders(describe(failure))}")


async def abort(context: Context, failure: Exception, request_id: str = "") -> NoReturn:
    error = as_serving_error(failure, request_id)
    trailers = ((errors.CODE_TRAILER, error.code), (errors.REQUEST_ID_TRAILER, request_id))
    reason = ((errors.REASON_TRAILER, error.reason),) if error.reason else ()
    await context.abort(grpc.StatusCode[error.grpc_status], error.message, trailers + reason)

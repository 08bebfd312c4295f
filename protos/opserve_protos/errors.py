"""The one error table: each kind of failure, with its code and its HTTP and gRPC status."""

import re
from typing import ClassVar

# gRPC turns a status with a much longer text into RESOURCE_EXHAUSTED.
_MAX_MESSAGE_BYTES = 2000


class ServingError(Exception):
    """A request failed. `message` names the cause, and `request_id` finds it in the server's log."""

    code: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500
    grpc_status: ClassVar[str] = "INTERNAL"
    # Tells a subclass from the kind whose code it shares.
    reason: ClassVar[str] = ""
    # The step of the pipeline that raised it, on its way from a worker.
    step = ""

    def __init__(self, message: str, request_id: str = "") -> None:
        encoded = str(message).encode(errors="replace")
        ellipsis = "…" if len(encoded) > _MAX_MESSAGE_BYTES else ""
        self.message = encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore") + ellipsis
        self.request_id = request_id
        super().__init__(self.message)


class InvalidArgument(ServingError):
    """The caller's data is at fault."""

    code, http_status, grpc_status = "INVALID_ARGUMENT", 400, "INVALID_ARGUMENT"


class TextTooLong(InvalidArgument):
    """A text or a prompt has more tokens than the model takes."""

    reason = "TEXT_TOO_LONG"


class SendAlone(InvalidArgument):
    """A group of requests failed as a whole. Its sender finds out which is at fault by sending each alone."""

    reason = "SEND_ALONE"


class SequenceLost(InvalidArgument):
    """The request continues a sequence whose state the server does not have. It did not run."""

    reason = "SEQUENCE_LOST"


class Unauthenticated(ServingError):
    code, http_status, grpc_status = "UNAUTHENTICATED", 401, "UNAUTHENTICATED"


class PermissionDenied(ServingError):
    """The caller's team may not do this, or a web page asked for what its origin may not."""

    code, http_status, grpc_status = "PERMISSION_DENIED", 403, "PERMISSION_DENIED"


class NotFound(ServingError):
    code, http_status, grpc_status = "NOT_FOUND", 404, "NOT_FOUND"


class MethodNotAllowed(ServingError):
    code, http_status, grpc_status = "METHOD_NOT_ALLOWED", 405, "UNIMPLEMENTED"


class RequestTimeout(ServingError):
    """An upload stalled."""

    code, http_status, grpc_status = "REQUEST_TIMEOUT", 408, "DEADLINE_EXCEEDED"


class TooLarge(ServingError):
    """A limit on bytes or on memory was passed."""

    code, http_status, grpc_status = "TOO_LARGE", 413, "RESOURCE_EXHAUSTED"


class UnsupportedEncoding(ServingError):
    code, http_status, grpc_status = "UNSUPPORTED_ENCODING", 415, "INVALID_ARGUMENT"


class RateLimited(ServingError):
    """The caller's team is past its rate limit. The request did not run."""

    code, http_status, grpc_status = "RATE_LIMITED", 429, "RESOURCE_EXHAUSTED"

    @property
    def retry_after_s(self) -> int:
        """It ends the message, which is all that some protocols carry of an error."""
        return int(found[1]) if (found := re.search(r"try again in (\d+) s$", self.message)) else 1


class Cancelled(ServingError):
    """The caller hung up. Only the metrics and the log see it."""

    code, http_status, grpc_status = "CANCELLED", 499, "CANCELLED"


class Internal(ServingError):
    """An op or the runtime failed or crashed."""


class Unimplemented(ServingError):
    code, http_status, grpc_status = "UNIMPLEMENTED", 501, "UNIMPLEMENTED"


class Unavailable(ServingError):
    """The server or the model cannot answer now. Trying later may work."""

    code, http_status, grpc_status = "UNAVAILABLE", 503, "UNAVAILABLE"


class Overloaded(ServingError):
    """The model's queue is full. The request did not run, and trying later may work."""

    code, http_status, grpc_status = "OVERLOADED", 503, "RESOURCE_EXHAUSTED"


class DeadlineExceeded(ServingError):
    code, http_status, grpc_status = "DEADLINE_EXCEEDED", 504, "DEADLINE_EXCEEDED"


KINDS = {kind.code: kind for kind in ServingError.__subclasses__()}
_BY_REASON = {kind.reason: kind for kind in (TextTooLong, SequenceLost, SendAlone)}

# Trailing metadata of a failed unary call.
CODE_TRAILER = "opserve-error"
REASON_TRAILER = "opserve-reason"
REQUEST_ID_TRAILER = "opserve-request-id"


def error_from_code(code: str, message: str, request_id: str = "", reason: str = "") -> ServingError:
    return (_BY_REASON.get(reason) or KINDS.get(code, Internal))(message, request_id)

"""OpenAI's shape for an error."""

from typing import Any

from opserve_protos.errors import InvalidArgument, NotFound, RateLimited, ServingError, TextTooLong, Unauthenticated


class BadParameter(InvalidArgument):
    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


class UnsupportedParameter(BadParameter):
    """A 400, as OpenAI gives: its SDKs would send a request again after a 501."""


class UnknownUrl(NotFound):
    pass


# Where OpenAI has a code that callers test for. Otherwise it is our own, in small letters.
_CODES: dict[type[ServingError], str] = {
    Unauthenticated: "invalid_api_key",
    NotFound: "model_not_found",
    RateLimited: "rate_limit_exceeded",
    TextTooLong: "context_length_exceeded",
    UnknownUrl: "unknown_url",
    UnsupportedParameter: "unsupported_parameter",
}


def error_body(error: ServingError) -> dict[str, Any]:
    return {
        "error": {
            "message": error.message,
            "type": "invalid_request_error" if error.http_status < 500 else "server_error",
            "param": error.param[:200] if isinstance(error, BadParameter) else None,
            "code": _CODES.get(type(error), error.code.lower()),
        }
    }

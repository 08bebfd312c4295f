"""Reads the request of either of Paddle's services, from its bytes or its JSON."""

from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

from opserve_protos.errors import InvalidArgument
from opserve_protos.messages import request_id_from

_Message = TypeVar("_Message", bound=Message)


def from_bytes(kind: type[_Message], data: bytes) -> _Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidArgument(
            f"the request is not a {kind.DESCRIPTOR.full_name} as Paddle Serving 0.7 to 0.9 write it"
        ) from None


def from_json(kind: type[_Message], document: dict[str, Any]) -> _Message:
    """Unknown keys are skipped, as Paddle Serving skips them."""
    try:
        return json_format.ParseDict(document, kind(), ignore_unknown_fields=True)
    except (json_format.ParseError, OverflowError) as fault:
        raise InvalidArgument(f"the body is not a {kind.DESCRIPTOR.full_name}: {fault}") from None


def request_id_for(log_id: int) -> str:
    return request_id_from(str(log_id or ""))

"""Reads the request of either of Paddle's services, from its bytes or its JSON."""

import contextlib
import re
from typing import Any, TypeVar, cast

from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from google.protobuf.message import DecodeError, Message

from opserve_common.base64_text import from_base64
from opserve_protos import limits
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.values import to_array
from opserve_protos.wording import shown

_Message = TypeVar("_Message", bound=Message)

# Protobuf's other types have our names.
_DTYPES = {"double": "float64", "float": "float32"}
# Protobuf's JSON writers put 64-bit integers in quotes: https://protobuf.dev/programming-guides/json/
_QUOTED_INTEGER = re.compile(r"-?[0-9]{1,20}")


def from_bytes(kind: type[_Message], data: bytes) -> _Message:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidArgument(
            f"the request is not a {kind.DESCRIPTOR.full_name} as Paddle Serving 0.7 to 0.9 write it"
        ) from None


def from_json(kind: type[_Message], document: dict[str, Any]) -> _Message:
    """Unknown keys are skipped, as Paddle Serving skips them.

    Not protobuf's own parser, which reads `true` as 1.0 and 10**39 as infinity, and skips what is not base64.
    """
    message = kind()
    _fill(message, document, "")
    return message


def _fill(message: Message, document: dict[str, Any], prefix: str) -> None:
    for field in message.DESCRIPTOR.fields:
        if (value := document.get(field.name, document.get(field.json_name))) is None:
            continue
        place, current = prefix + field.name, getattr(message, field.name)
        kind = FieldDescriptorProto.Type.Name(cast(Any, field.type)).removeprefix("TYPE_").lower()
        if kind == "message":
            for index, item in enumerate(_tensors(value, place)):
                _fill(current.add(), item, f"{place}[{index}].")
        elif kind == "bytes":
            setattr(message, field.name, _bytes(value, place))
        elif hasattr(current, "extend"):
            current.extend(_values(value if isinstance(value, list) else [value], _DTYPES.get(kind, kind), place))
        elif isinstance(value, list):
            raise InvalidArgument(f"{place} is a list; expected one value")
        else:
            setattr(message, field.name, _values(value, _DTYPES.get(kind, kind), place))


def _tensors(value: Any, place: str) -> list[dict[str, Any]]:
    tensors = value if isinstance(value, list) else [value]
    if len(tensors) > limits.MAX_NAMES:
        raise InvalidArgument(f"{place} has {len(tensors)} tensors; the limit is {limits.MAX_NAMES}")
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, dict):
            raise InvalidArgument(f"{place}[{index}] is {shown(tensor)}; expected an object with a name and values")
    return tensors


def _values(value: Any, dtype: str, place: str) -> Any:
    """One value or a flat list, by the rules of every other route."""
    if isinstance(value, list) and value and isinstance(value[0], list):
        wanted = "a string, even for an array" if dtype == "string" else "a flat list, with the sizes in shape"
        raise InvalidArgument(f"{place}[0] is a list; expected {wanted}")
    if dtype == "string" and isinstance(value, list) and len(value) > limits.MAX_STRINGS:
        raise InvalidArgument(f"{place} holds {len(value)} strings; the limit is {limits.MAX_STRINGS}")
    if dtype in ("int64", "uint64"):
        value = list(map(_unquoted, value)) if isinstance(value, list) else _unquoted(value)
    return to_array(value, TensorSpec(place, dtype, None), place).tolist()


def _unquoted(value: Any) -> Any:
    return int(value) if type(value) is str and _QUOTED_INTEGER.fullmatch(value) else value


def _bytes(value: Any, place: str) -> bytes:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return from_base64(value)
    raise InvalidArgument(f"{place} is {shown(value)}; expected bytes in base64")

"""Builds a schema class from plain data, and names the key or value at fault."""

import dataclasses
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.errors import StartupError

_Schema = TypeVar("_Schema")


def parse(schema: type[_Schema], data: object, where: str, **known: Any) -> _Schema:
    """`where` names `data` in messages. `known` sets fields that are not keys of `data`."""
    fields = {name: field for name, field in fields_of(schema).items() if name not in known}
    # A null is a key left blank.
    values = {key: value for key, value in as_mapping(data, where).items() if value is not None}
    if rest := next((name for name, field in fields.items() if field.metadata.get("rest")), None):
        del fields[rest]
        known[rest] = {key: value for key, value in as_mapping(data, where).items() if key not in fields}
    else:
        check_keys(as_mapping(data, where), fields, where)
    for name, field in fields.items():
        if name in values:
            known[name] = parse_field(field, values[name], _within(where, name))
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise StartupError(f"{where or 'it'} lacks the key {shown(name)}; it has {listed(values)}")
    return schema(**known)


def parse_field(field: "dataclasses.Field[Any]", value: object, where: str) -> Any:
    try:
        read = field.metadata.get("read")
        return _convert(read(value) if read else value, field.type, where)
    except ValueError as fault:
        raise StartupError(f"{where} is {shown(value)}: {fault}") from None


def fields_of(schema: Any) -> dict[str, "dataclasses.Field[Any]"]:
    return {field.name: field for field in dataclasses.fields(schema)}


def as_mapping(data: object, where: str) -> Mapping[str, Any]:
    if data is None:
        return {}
    if not isinstance(data, Mapping):
        raise StartupError(f"{where} is {shown(data)}; expected keys and values")
    return data


def check_keys(data: Mapping[str, Any], keys: Collection[str], where: str) -> None:
    for key in data:
        if key not in keys:
            raise StartupError(
                f"unknown key {shown(key)}{f' in {where}' if where else ''}{suggestion(key, keys)}; "
                f"the keys are {listed(keys)}"
            )


def _within(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


def _convert(value: Any, kind: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _convert(value, arguments[0], where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return parse(kind, value, where)
    if origin is dict:
        items = as_mapping(value, where).items()
        return {key: _convert(item, arguments[1], _within(where, key)) for key, item in items}
    if origin is tuple:
        sequence = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, arguments[0], f"{where}[{index}]") for index, item in enumerate(sequence))
    if kind is str and type(value) is int:
        # Exporters give tensors names such as 350.
        return str(value)
    if origin is typing.Literal and value not in arguments:
        raise StartupError(
            f"{where} is {shown(value)}{suggestion(str(value), arguments)}; expected one of {listed(arguments)}"
        )
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as fault:
        expected = str(fault).replace("`", "").replace("Expected", "expected")
        raise StartupError(f"{where} is {shown(value)}: {expected}") from None

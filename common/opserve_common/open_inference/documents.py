"""Protobuf messages as the protocol's JSON, which differs from protobuf's own: 64-bit numbers are not quoted."""

from typing import Any


def as_document(message: Any) -> dict[str, Any]:
    """Fields keep their names, enums are spelt out, and defaults are filled in."""
    document: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            kind = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): _plain(kind, item) for key, item in sorted(value.items())}
        elif field.is_repeated:
            document[field.name] = [_plain(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            document[field.name] = _plain(field, value)
    return document


def _plain(field: Any, value: Any) -> Any:
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return as_document(value) if field.message_type else value

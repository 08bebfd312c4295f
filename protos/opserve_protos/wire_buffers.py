"""Serialized messages in pieces, so that a tensor is not copied until they are joined.

Protobuf copies a field's bytes to set it, to nest it, to measure it and to write it. But serialized
fields can simply follow one another: https://protobuf.dev/programming-guides/encoding/#last-one-wins
"""

from typing import TypeAlias

from google.protobuf.message import Message

WireBuffers: TypeAlias = list[bytes | memoryview]

_LENGTH_DELIMITED = 2


def nested(number: int, pieces: WireBuffers) -> WireBuffers:
    """`pieces` as the value of the bytes or message field with that number."""
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(size_of(pieces)), *pieces]


def extended(message: Message, number: int, pieces: WireBuffers) -> WireBuffers:
    """`message`, with `pieces` as one more field."""
    return [message.SerializeToString(), *nested(number, pieces)]


def size_of(pieces: WireBuffers) -> int:
    return sum(map(len, pieces))


def _varint(value: int) -> bytes:
    digits = []
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])

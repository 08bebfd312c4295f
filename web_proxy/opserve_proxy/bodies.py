"""Reads a JSON request body, whatever its Content-Type: `curl -d` calls it a form."""

import asyncio
import json
import re
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from opserve_protos import limits
from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import listed, shown, suggestion
from opserve_proxy.json_arrays import parse_with_arrays

_Result = TypeVar("_Result")

# Work on more bytes than this would hold up every other connection.
_INLINE_BYTES = 256 * 1024
_ARRAYS_FROM_BYTES = 8 * 1024
_INLINE_ARRAYS_BYTES = 4 * 2**20
# Twice the samples that a request may have, which leaves room for any other objects.
_MAX_OBJECTS = 2 * limits.MAX_ROWS
_ALL_BUT_QUOTE_AND_BRACE = bytes(set(range(256)) - set(b'"{'))
# While a thread works, the event loop waits this long for the interpreter after each system call. At other times
# so short an interval would only add switches to granian's threads.
_BUSY_SWITCH_S, _USUAL_SWITCH_S = 0.0005, sys.getswitchinterval()
_HINTS = {
    "'": "JSON takes double quotes",
    "“": "JSON takes straight quotes",
    "NaN|-?Infinity": 'write "NaN", "Infinity" and "-Infinity" as strings',
    "True|False|None": "JSON has true, false and null",
}


_threads_at_work = 0


async def off_loop_if_large(size: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
    global _threads_at_work
    if size < _INLINE_BYTES:
        return work(*arguments)
    _threads_at_work += 1
    sys.setswitchinterval(_BUSY_SWITCH_S)
    try:
        return await asyncio.to_thread(work, *arguments)
    finally:
        _threads_at_work -= 1
        if not _threads_at_work:
            sys.setswitchinterval(_USUAL_SWITCH_S)


async def read_object(body: bytes, example: str, tensor_keys: Collection[str]) -> tuple[dict[str, Any], int]:
    """`parse_object` from the event loop. Also gives the size by which to judge further work on the object."""
    # This holds the interpreter for a few milliseconds wherever it runs, and leaves little to do.
    if _ARRAYS_FROM_BYTES <= len(body) <= _INLINE_ARRAYS_BYTES:
        if document := parse_with_arrays(body, tensor_keys):
            return document, 0
        tensor_keys = ()
    return await off_loop_if_large(len(body), parse_object, body, example, tensor_keys), len(body)


def parse_object(body: bytes, example: str, tensor_keys: Collection[str] = ()) -> dict[str, Any]:
    """`example` shows the caller what was expected. Integers stay exact, however large.

    Under `tensor_keys`, a list of numbers may come as a NumPy array.
    """
    _check_object_count(body)
    if tensor_keys and len(body) >= _ARRAYS_FROM_BYTES and (document := parse_with_arrays(body, tensor_keys)):
        return document
    try:
        text = body.decode(json.detect_encoding(body))
        document = msgspec.json.decode(text)
    except UnicodeDecodeError as fault:
        gzipped = "; it is gzip, so send Content-Encoding: gzip" if body.startswith(b"\x1f\x8b") else ""
        raise InvalidArgument(f"the body is not UTF-8 text (at byte {fault.start}){gzipped}") from None
    except RecursionError:
        raise InvalidArgument(f"the body nests too deep; the limit is {limits.MAX_NESTING} levels") from None
    except msgspec.ValidationError as fault:
        raise InvalidArgument(f"the body has a number too large for any type: {fault}") from None
    except msgspec.DecodeError as fault:
        raise InvalidArgument(f"{_syntax_fault(text, str(fault))}; expected a body like {example}") from None
    if not isinstance(document, dict):
        raise InvalidArgument(f"the body is {shown(document)}; expected an object like {example}")
    return document


def check_keys(given: Collection[str], keys: Sequence[str], place: str, example: str) -> None:
    """The first of `keys` is required."""
    for key in given:
        if key not in keys:
            raise InvalidArgument(
                f"{place} has the unknown key {shown(key)}{suggestion(key, keys)}; the keys are {listed(keys)}, "
                f"as in {example}"
            )
    if keys[0] not in given:
        raise InvalidArgument(f"{place} lacks {shown(keys[0])}; expected a body like {example}")


def _check_object_count(body: bytes) -> None:
    """Counts before anything is built, since an object takes twenty times the memory of its text."""
    if len(body) <= _MAX_OBJECTS or body.count(b"{") <= _MAX_OBJECTS:
        return
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        body = body.decode(encoding, "replace").encode()
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    is_quote = np.frombuffer(unescaped.translate(None, _ALL_BUT_QUOTE_AND_BRACE), np.uint8) == ord('"')
    if (count := len(is_quote) - np.count_nonzero(is_quote | np.logical_xor.accumulate(is_quote))) > _MAX_OBJECTS:
        raise InvalidArgument(
            f"the body has {count} JSON objects; the limit is {_MAX_OBJECTS}, and a request may have "
            f"{limits.MAX_ROWS} rows. Send the rows in several requests"
        )


def _syntax_fault(text: str, reason: str) -> str:
    if not text.strip():
        return "the body is empty"
    if "truncated" in reason and re.search(r"\\u[dD][89abAB]..(?!\\u)", text):
        reason = "a \\u escape holds half of a surrogate pair"
    fault = f"the body is not valid JSON: {reason.removeprefix('JSON is malformed: ')}"
    if place := re.search(r"byte (\d+)", reason):
        rest = text.encode()[int(place[1]) :][:30].decode(errors="ignore")
        hints = [hint for pattern, hint in _HINTS.items() if re.match(pattern, rest)]
        return "; ".join([f"{fault} at {shown(rest)}" if rest else fault, *hints])
    return fault

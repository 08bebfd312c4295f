"""Parts of error messages. Each is short and on one line, whatever a caller sent."""

import difflib
import itertools
import json
from collections.abc import Collection, Iterable

_MAX_SHOWN_CHARS = 80
_MAX_LISTED = 20


def shown(value: object) -> str:
    """A name or a value, spelt as in JSON."""
    if isinstance(value, list | tuple) or getattr(value, "shape", None):
        return "a list"
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, str):
        ellipsis = "…" if len(value) > _MAX_SHOWN_CHARS else ""
        return (
            json.dumps(value[:_MAX_SHOWN_CHARS] + ellipsis, ensure_ascii=False)
            .encode(errors="backslashreplace")
            .decode()
        )
    if isinstance(value, int) and value.bit_length() > 256:
        return f"a {value.bit_length()}-bit integer"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return f"a {type(value).__name__}"


def listed(names: Collection[str]) -> str:
    first = ", ".join(shown(name) for name in list(names)[:_MAX_LISTED])
    more = len(names) - _MAX_LISTED
    return f"{first} and {more} more" if more > 0 else first or "none"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Text to put after a misspelt name, or nothing if no known name is near."""
    near = difflib.get_close_matches(name[:_MAX_SHOWN_CHARS].lower(), list(known), n=1)
    return f" (did you mean {shown(near[0])}?)" if near else ""


def numbered(names: Iterable[str], taken: Collection[str]) -> list[str]:
    """Makes the names differ from one another and from those `taken`, as in "infer" and "infer_2"."""
    made: list[str] = []
    for name in names:
        candidates = (name if count == 1 else f"{name}_{count}" for count in itertools.count(1))
        made.append(next(each for each in candidates if each not in taken and each not in made))
    return made


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def subscript(index: Iterable[int]) -> str:
    return "".join(f"[{position}]" for position in index)


def sized(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.0f} MiB" if size_bytes >= 2 * 2**20 else counted(size_bytes, "byte")

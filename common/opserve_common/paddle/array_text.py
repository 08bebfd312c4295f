"""Arrays as text, which is how Paddle's pipeline carries them. Nothing here evaluates anything.

`parse` reads NumPy's `array([1., 2.], dtype=float32)`, JSON's `[1.0, 2.0]` and a bare `1, 2`.
"""

import math
import re
from typing import Any

import numpy as np
import orjson

from opserve_protos import limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import shown

_REPR_START = re.compile(r"\s*+array\(")
_REPR_END = re.compile(r"(?:shape=\([\d, ]*+\),?\s*+)?(?:dtype=[\w'<>|]++)?\)\s*+")
_ESCAPE = r"""\\(?:[\\'"bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"""
_GAP = r"\s*+,?\s*+"
# Words come in bounded runs: few enough turns of the loop, and none that holds the GIL for long.
_TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<open>\[)
      | (?P<close>\]){_GAP}
      | (?P<words>(?:[-+.0-9A-Za-z]++(?!=){_GAP}){{1,4096}})
      | (?P<string>'(?:[^'\\]++|{_ESCAPE})*+'|"(?:[^"\\]++|{_ESCAPE})*+")\s*+(?:,\s*+|(?=[\])]|\Z))
    )""",
    re.VERBOSE,
)
_CONSTANTS = {"true": True, "false": False, "nan": math.nan} | {
    sign + word: float(sign + word) for sign in ("", "-") for word in ("inf", "infinity")
}


def is_numpy_repr(text: str) -> bool:
    return text.startswith("array([") and text.endswith(")")


def parse(text: str, place: str) -> Any:
    """A scalar or nested lists. Raises InvalidArgument."""
    try:
        return _parse(text)
    except ValueError as fault:
        raise InvalidArgument(f'{place} {fault}; expected an array as text, such as "[1, 2]" or "1, 2"') from None


def write(array: Array) -> str:
    """Nested lists, as Python writes them. Unless they hold bools or non-finite numbers, that is also JSON."""
    if array.dtype.hasobject:
        return orjson.dumps(array.tolist()).decode()
    if array.dtype.kind in "iuf" and array.itemsize >= 4 and array.ndim and array.size and np.isfinite(array).all():
        return orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    return repr(array.tolist())


def _parse(text: str) -> Any:
    wrapped = _REPR_START.match(text)
    position = wrapped.end() if wrapped else 0
    open_lists: list[list[Any]] = [[]]
    while token := _TOKEN.match(text, position):
        position = token.end()
        if token["open"]:
            if len(open_lists) > limits.MAX_NESTING:
                raise ValueError(f"nests too deep; the limit is {limits.MAX_NESTING} levels")
            open_lists.append([])
            open_lists[-2].append(open_lists[-1])
        elif token["close"]:
            if len(open_lists) == 1:
                raise ValueError(f'has a "]" that closes nothing, at character {token.start("close")}')
            open_lists.pop()
        elif token["words"]:
            open_lists[-1] += map(_scalar, token["words"].replace(",", " ").split())
        else:
            open_lists[-1].append(_unquoted(token["string"]))
    rest = text[position:].strip()
    if rest and not (wrapped and _REPR_END.fullmatch(rest)):
        raise ValueError(f"cannot be read from character {position} on: {shown(rest)}")
    if len(open_lists) > 1 or (wrapped and not rest):
        raise ValueError("ends before its brackets close")
    if not (items := open_lists[0]):
        raise ValueError("is empty")
    return items[0] if len(items) == 1 else items


def _scalar(word: str) -> int | float:
    try:
        if word.lstrip("+-").isdigit():
            return int(word)
        if math.isfinite(number := float(word)):
            return number
    except ValueError:
        pass
    if word == "...":
        raise ValueError('is cut short by "..." (raise NumPy\'s print threshold)')
    if word.lower() not in _CONSTANTS:
        raise ValueError(f"holds {shown(word)}, which is not a number that fits float64")
    return _CONSTANTS[word.lower()]


def _unquoted(literal: str) -> str:
    try:
        return literal[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    except UnicodeError:
        raise ValueError(f"holds the string {shown(literal)}, whose escape is no character") from None

"""Reads a CSV cell as a value of an input's type."""

import math
import re
import unicodedata
from typing import Any

import msgspec

from opserve_protos import dtypes
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import shown

_WORDS = {"nan": math.nan, "inf": math.inf, "infinity": math.inf, "-inf": -math.inf, "-infinity": -math.inf}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
# By decimal mark. Thousands may be set apart with spaces, or with the other mark.
_NUMBERS = {
    mark: re.compile(
        rf"([+-]?)(?=[{mark}]?\d)([1-9]\d{{0,2}}(?:[ {other}]\d{{3}})+|\d*)(?:[{mark}](\d*))?(e[+-]?\d+)?", re.ASCII
    )
    for mark, other in (".,", ",.")
}
# Past this, no type can hold a number, and Python refuses to read it as an integer.
_LONGEST_NUMBER = 400


def read_cell(cell: str, column: str, spec: TensorSpec, *, alone: bool, decimal: str | None, separator: str) -> Any:
    """A cell that is `alone` holds all of its input, which may take a list. Raises InvalidArgument."""
    text = cell.strip()
    several = alone and any(size != 1 for size in (spec.shape or ())[1 if spec.batch_axis else 0 :])
    is_list = alone and text.startswith("[") and (several or spec.dtype != "string")
    if spec.dtype == "string" and not is_list:
        return text
    found = f"column {shown(column)} is {shown(text) if text else 'empty'}"
    if is_list or (several and re.search(r"[\s,]", text)):
        try:
            return msgspec.json.decode(text, type=list)
        except (msgspec.DecodeError, RecursionError):
            raise InvalidArgument(f"{found}; expected a list in JSON, such as [1, 2]") from None
    plain = unicodedata.normalize("NFKC", text).lower().replace("\N{MINUS SIGN}", "-")
    if spec.dtype == "bool":
        if plain not in _TRUTHS:
            raise InvalidArgument(f"{found}; expected true or false")
        return _TRUTHS[plain]
    values = _readings(plain, decimal, separator)
    if dtypes.is_integer(spec.dtype):
        values = {value for value in values if value % 1 == 0} or values
    if len(values) > 1:
        raise InvalidArgument(
            f"{found}, which could be {' or '.join(map(str, sorted(values)))}; "
            "give the file's decimal mark with --decimal . or --decimal ,"
        )
    if not values:
        raise InvalidArgument(
            f"{found}; expected a number{f' with the decimal mark {shown(decimal)}' if decimal else ''}"
        )
    return values.pop()


def _readings(text: str, decimal: str | None, separator: str) -> set[float]:
    if text in _WORDS:
        return {_WORDS[text]}
    # Semicolons come from the places where a point may set thousands apart.
    marks = decimal or (".," if separator == ";" or "," in text else ".")
    matches = (_NUMBERS[mark].fullmatch(text) for mark in marks if len(text) <= _LONGEST_NUMBER)
    numbers = {_number(*match.groups("")) for match in matches if match}
    return numbers - {math.inf, -math.inf}


def _number(sign: str, whole: str, fraction: str, exponent: str) -> int | float:
    digits = re.sub(r"\D", "", whole) or "0"
    return float(f"{sign}{digits}.{fraction}{exponent}") if fraction or exponent else int(sign + digits)

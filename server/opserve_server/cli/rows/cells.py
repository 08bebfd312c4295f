"""Reads CSV cells as a value of an input's type."""

import contextlib
import functools
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import msgspec

from opserve_protos import dtypes
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import shown

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
# How R, databases and Python write a missing value. Excel's #N/A is a formula that failed, and is not one.
_MISSING = {"", "NA", "N/A", "n/a", "<NA>", "NULL", "null", "None", "NaN", "nan"}
_composed = functools.partial(unicodedata.normalize, "NFC")


def read_cells(cells: list[tuple[str, str]], spec: TensorSpec, decimal: str | None, separator: str) -> Any:
    """`cells` are the input's, each after its column's name. One alone may hold a list. Raises InvalidArgument."""
    values = []
    for column, cell in cells:
        text = cell.strip()
        try:
            if len(cells) == 1 and _is_list(text, spec):
                return msgspec.json.decode(text, type=list)
            values.append(_string(text, spec) if spec.dtype == "string" else _value(text, spec, decimal, separator))
        except (ValueError, RecursionError) as fault:
            is_json = isinstance(fault, msgspec.DecodeError | RecursionError)
            cause = "; expected a list in JSON, such as [1, 2]" if is_json else fault
            raise InvalidArgument(f"column {shown(column)} is {shown(text) if text else 'empty'}{cause}") from None
    return values if len(cells) > 1 else values[0]


def _is_list(text: str, spec: TensorSpec) -> bool:
    several = any(size != 1 for size in (spec.shape or ())[1 if spec.batch_axis else 0 :])
    if spec.dtype == "string":
        return several and text.startswith("[")
    return text.startswith("[") or (several and bool(re.search(r"[\s,]", text)))


def _string(text: str, spec: TensorSpec) -> str:
    if not spec.labels or text in spec.labels:
        return text
    # A category keeps the spaces that its training file had around it, and its way to compose an accent.
    alike = [label for label in spec.labels if _composed(label.strip()) == _composed(text)]
    return alike[0] if len(alike) == 1 else "" if text in _MISSING else text


def _value(text: str, spec: TensorSpec, decimal: str | None, separator: str) -> float | None:
    """Raises ValueError, whose text follows the cell's."""
    if spec.nullable and text in _MISSING:
        return None
    text = unicodedata.normalize("NFKC", text).lower().replace("\N{MINUS SIGN}", "-")
    if spec.column and text in _TRUTHS:
        return _TRUTHS[text]
    if spec.dtype == "bool":
        if text not in _TRUTHS:
            raise ValueError("; expected true or false")
        return _TRUTHS[text]
    # Semicolons come from the places where a point may set thousands apart.
    marks = decimal or (".," if "," in text or (separator == ";" and "." in text) else ".")
    values = set(_readings(text, marks))
    if dtypes.is_integer(spec.dtype):
        values = {value for value in values if value % 1 == 0} or values
    if len(values) > 1:
        readings = " or ".join(map(str, sorted(values)))
        raise ValueError(f", which could be {readings}; give the file's decimal mark with --decimal . or --decimal ,")
    if not values:
        raise ValueError(f"; expected a number{f' with the decimal mark {shown(decimal)}' if decimal else ''}")
    return values.pop()


def _readings(text: str, marks: str) -> Iterator[float]:
    """The number under each decimal mark that suits it. Spaces, or the other mark, may set thousands apart."""
    for mark in marks:
        other = ".,".replace(mark, "")
        grouped = rf"^[+-]?[1-9]\d{{0,2}}([ {other}]\d{{3}})+(?!\d)"
        plain = re.sub(grouped, lambda whole: re.sub("[ .,]", "", whole[0]), text)
        with contextlib.suppress(ValueError):
            value = float(plain.replace(mark, "."))
            if other not in plain and "_" not in plain and ("inf" in plain or not math.isinf(value)):
                yield int(plain.rstrip(mark)) if re.fullmatch(r"[+-]?\d+[.,]?", plain) else value

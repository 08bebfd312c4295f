"""Turns what a caller wrote into an array of an input's type, exactly or not at all.

NumPy alone would turn 1.9 into 1, "false" into True and 1e6 into a float16 infinity.
"""

import base64
import functools
import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from opserve_protos import dtypes, limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import counted, shown, subscript

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# From here on, one float stands for several integers.
EXACT_FLOATS = 2**53
_FEW = 128
_SEQUENCES = {list, tuple}
_PLAIN = _SEQUENCES | {int, float, str, bool, type(None)}


class _Misfit(Exception):
    """One element cannot take the wanted type. The argument says what was expected."""


def to_array(value: Any, spec: TensorSpec, place: str) -> Array:
    """`value` is a scalar, nested lists or an array. Raises InvalidArgument naming the element at fault."""
    if not hasattr(value, "__array__"):
        return _from_nested(value, spec, place)
    if getattr(value, "mask", None) is not None and np.ma.is_masked(value):
        if not spec.nullable:
            raise InvalidArgument(f"{place} has masked values; fill them in")
        # This writes None for each masked element.
        return _from_nested(value.tolist(), spec, place)
    array = np.asarray(value)
    converted = _convert_whole(array, spec)
    if converted is None:
        return _from_nested(array.tolist(), spec, place).reshape(array.shape)
    return converted


def _from_nested(value: Any, spec: TensorSpec, place: str) -> Array:
    shape, elements, kinds = _flatten(value, place)
    array = _convert_uniform(elements, kinds, spec)
    if array is None:
        convert = _element_converter(spec)
        converted = []
        for index, element in enumerate(elements):
            try:
                converted.append(convert(element))
            except _Misfit as expected:
                where = place + _position(index, shape)
                raise InvalidArgument(f"{where} is {shown(element)}; expected {expected}") from None
        array = np.array(converted, dtypes.TO_NUMPY[spec.dtype])
    return array.reshape(shape)


def _flatten(value: Any, place: str) -> tuple[list[int], list[Any], set[type]]:
    """The shape of nested lists, their elements in order, and the elements' types."""
    shape: list[int] = []
    level = [value]
    while True:
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            level = [item.tolist() if hasattr(item, "tolist") else item for item in level]
            kinds = set(map(type, level))
        if not level or type(level[0]) not in _SEQUENCES:
            return shape, level, kinds
        if len(shape) == limits.MAX_NESTING:
            raise InvalidArgument(f"{place} nests too deep; the limit is {limits.MAX_NESTING} levels")
        size = len(level[0])
        if not kinds <= _SEQUENCES or len(set(map(len, level))) > 1:
            raise _ragged(level, shape, place)
        shape.append(size)
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))


def _ragged(level: list[Any], shape: list[int], place: str) -> InvalidArgument:
    size = len(level[0])
    index, odd = next(
        (index, item) for index, item in enumerate(level) if type(item) not in _SEQUENCES or len(item) != size
    )
    found = f"has {counted(len(odd), 'value')}" if type(odd) in _SEQUENCES else f"is {shown(odd)}"
    return InvalidArgument(
        f"{place}{_position(index, shape)} {found} but {place}{_position(0, shape)} has "
        f"{counted(size, 'value')}; lists side by side need equal lengths"
    )


def _position(flat_index: int, shape: list[int]) -> str:
    return subscript(map(int, np.unravel_index(flat_index, shape)))


def _convert_uniform(elements: list[Any], kinds: set[type], spec: TensorSpec) -> Array | None:
    """The usual case, with no Python code run per element. None leaves it to the careful path."""
    try:
        if dtypes.is_float(spec.dtype) and kinds <= {int, float}:
            # For a few values this is quicker than NumPy's reductions. NaN and infinity fail it.
            if len(elements) < _FEW and math.hypot(*elements) <= _range(spec.dtype, None)[1]:
                return np.array(elements, np.float64).astype(dtypes.TO_NUMPY[spec.dtype])
            return _convert_whole(np.array(elements, np.float64), spec)
        if dtypes.is_integer(spec.dtype) and kinds == {int}:
            return _convert_whole(np.array(elements, spec.dtype), spec)
    except OverflowError:
        pass
    return None


def _convert_whole(array: Array, spec: TensorSpec) -> Array | None:
    """`array` in the wanted type, or None if some element may not fit."""
    wanted = dtypes.TO_NUMPY[spec.dtype]
    if array.dtype == wanted and not wanted.hasobject and spec.id_limit is None:
        return array
    if array.dtype.kind not in "iuf" or not array.size:
        return None
    least, most = array.min().item(), array.max().item()
    if dtypes.is_float(spec.dtype):
        low, high = _range(spec.dtype, None)
        return array.astype(wanted) if low <= least and most <= high else None
    if dtypes.is_integer(spec.dtype) and array.dtype.kind != "f":
        low, high = _range(spec.dtype, spec.id_limit)
        return array.astype(wanted, copy=False) if low <= least and most <= high else None
    return None


@functools.cache
def _range(dtype: str, id_limit: int | None) -> tuple[float, float]:
    if dtypes.is_float(dtype):
        most = float(dtypes.float_limits(dtype).max)
        return -most, most
    bounds = np.iinfo(dtype)
    return (0, min(id_limit - 1, bounds.max)) if id_limit else (bounds.min, bounds.max)


def _element_converter(spec: TensorSpec) -> Callable[[Any], Any]:
    if dtypes.is_float(spec.dtype):
        return functools.partial(_to_float, spec=spec)
    if dtypes.is_integer(spec.dtype):
        return functools.partial(_to_integer, spec=spec)
    if spec.nullable and spec.dtype == "string":
        return _to_cell
    return {"string": _to_base64 if spec.base64 else _to_string, "bool": _to_bool}.get(spec.dtype, _to_complex)


def _to_float(element: Any, spec: TensorSpec) -> float:
    dtype = spec.dtype
    if element is None:
        if spec.nullable:
            return math.nan
        raise _Misfit(f"a number ({dtype}), since this input takes no missing values")
    if type(element) is str and element in _NON_FINITE:
        element = _NON_FINITE[element]
    if type(element) not in (int, float) and not (spec.column and type(element) is bool):
        raise _Misfit(f"a number ({dtype})")
    high = _range(dtype, None)[1]
    if abs(element) > high and not _rounds_to_itself(element, high, dtype):
        raise _Misfit(f"a number that fits {dtype}, whose largest is {high:g}")
    return float(element)


def _rounds_to_itself(element: float, high: float, dtype: str) -> bool:
    """Past the largest finite value lie its own short spelling and, in most types, infinity."""
    if abs(element) != math.inf:
        return abs(element) - min(abs(element), int(high)) < high * float(dtypes.float_limits(dtype).eps) / 4
    return bool(np.isinf(np.array(element, dtype)))


def _to_integer(element: Any, spec: TensorSpec) -> int:
    if type(element) is not int and not (type(element) is float and element.is_integer()):
        raise _Misfit(f"an integer ({spec.dtype})")
    low, high = _range(spec.dtype, spec.id_limit)
    if not low <= element <= high:
        raise _Misfit(f"{'an id' if spec.id_limit else spec.dtype} from {low} to {high}")
    if type(element) is float and abs(element) >= EXACT_FLOATS:
        raise _Misfit("an integer this large to be written with no point or exponent, so that it is exact")
    return int(element)


def _to_string(element: Any) -> str:
    if not isinstance(element, str | bytes):
        raise _Misfit("a string")
    try:
        return (element.encode() if isinstance(element, str) else element).decode()
    except UnicodeError:
        raise _Misfit("valid UTF-8") from None


def _to_cell(element: Any) -> str:
    """A table's column of strings. pandas gives a missing one as NaN, and a file's reader may make a number of one."""
    if element is None or (type(element) is float and math.isnan(element)):
        return ""
    return str(element) if type(element) in (int, float, bool) else _to_string(element)


def _to_base64(element: Any) -> str:
    return base64.b64encode(element).decode() if isinstance(element, bytes | bytearray) else _to_string(element)


def _to_bool(element: Any) -> bool:
    if type(element) not in (bool, int) or element not in (0, 1):
        raise _Misfit("true or false")
    return bool(element)


def _to_complex(element: Any) -> complex:
    if type(element) not in (int, float, complex) or abs(element) == math.inf:
        raise _Misfit("a complex number")
    return complex(element)

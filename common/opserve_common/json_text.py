"""Writes JSON, straight from NumPy where it can."""

from typing import Any

import numpy as np
import orjson

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, Unimplemented
from opserve_protos.wording import shown


def json_line(document: object) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def json_tensor(name: str, array: Array) -> Any:
    """`array` in a form that `json_line` writes exactly, and as strictly valid JSON."""
    dtype = dtypes.FROM_NUMPY[array.dtype]
    if dtype.startswith("complex"):
        raise Unimplemented(f"output {shown(name)} is {dtype}, which JSON cannot carry; use gRPC")
    check_is_text(name, array)
    if dtypes.is_float(dtype):
        array = array.astype(np.float32) if array.itemsize < 4 else array
        if not np.isfinite(array).all():
            return _with_non_finite_as_text(array)
    if dtype == "string" or not array.size:
        return array.tolist()
    return array if array.ndim else array[()]


def check_is_text(name: str, array: Array) -> None:
    if array.dtype.hasobject and bytes in map(type, array.flat):
        raise InvalidArgument(
            f"output {shown(name)} has bytes that are not UTF-8, which this reply cannot carry; "
            "use opserve's or Triton's gRPC client, or ask /v2 for it with binary_data"
        )


def _with_non_finite_as_text(array: Array) -> Any:
    values = array.astype(object)
    values[np.isnan(array)] = "NaN"
    values[array == np.inf] = "Infinity"
    values[array == -np.inf] = "-Infinity"
    return values.tolist()

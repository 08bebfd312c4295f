"""Element types. A type is named as NumPy names it; "string" is an object array of str.

An element that is not UTF-8 is bytes.
"""

from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the float8 types)
import numpy as np
from numpy.typing import NDArray

from opserve_protos.v1 import inference_pb2 as pb

Array: TypeAlias = NDArray[Any]

TO_WIRE = {name.lower(): number for name, number in pb.DataType.items() if number}
FROM_WIRE = {number: name for name, number in TO_WIRE.items()}
TO_NUMPY: dict[str, np.dtype[Any]] = {name: np.dtype("O" if name == "string" else name) for name in TO_WIRE}
FROM_NUMPY = {dtype: name for name, dtype in TO_NUMPY.items()}


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype

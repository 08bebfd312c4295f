"""Element types. A type is named as NumPy names it; "string" is an object array of str.

An element that is not UTF-8 is bytes.
"""

from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_protos.errors import Unimplemented
from opserve_protos.v1 import inference_pb2 as pb

try:
    # Importing it also teaches NumPy the names of bfloat16 and the float8 types. The client installs without it.
    from ml_dtypes import finfo
except ImportError:
    from numpy import finfo  # type: ignore[assignment]

Array: TypeAlias = NDArray[Any]


class _NumpyTypes(dict[str, np.dtype[Any]]):
    def __missing__(self, name: str) -> NoReturn:
        if name in TO_WIRE:
            raise Unimplemented(f"NumPy has no {name} of its own; run `pip install ml_dtypes` where the client runs")
        raise KeyError(name)


TO_WIRE = {name.lower(): number for name, number in pb.DataType.items() if number}
FROM_WIRE = {number: name for name, number in TO_WIRE.items()}
TO_NUMPY = _NumpyTypes(
    (name, np.dtype("O" if name == "string" else name)) for name in TO_WIRE if name in ("string", *np.sctypeDict)
)
FROM_NUMPY = {dtype: name for name, dtype in TO_NUMPY.items()}


def float_limits(dtype: str) -> Any:
    return finfo(TO_NUMPY[dtype])


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype

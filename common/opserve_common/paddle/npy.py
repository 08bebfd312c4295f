"""Reads a .npy file of numbers. NumPy's own reader parses the header as Python, and trusts the size in it."""

import math
import re

import numpy as np

from opserve_protos import limits
from opserve_protos.dtypes import Array
from opserve_protos.validation import check_shape_limits

# https://numpy.org/doc/stable/reference/generated/numpy.lib.format.html
_HEADER = re.compile(
    rb"\x93NUMPY(?:\x01\x00.{2}|[\x02\x03]\x00.{4})"
    rb"\{'descr': '(?P<dtype>[<>|](?:b1|[iu][1248]|f[248]|c8|c16))', 'fortran_order': (?P<fortran>True|False), "
    rb"'shape': \((?P<shape>(?:\d{1,10}+,? ?){0,%d}+)\), \} *+\n" % limits.MAX_NESTING,
    re.DOTALL,
)


def read_npy(file: bytes) -> Array:
    """Raises ValueError, whose text goes after the tensor's name."""
    header = _HEADER.match(file)
    if not header:
        raise ValueError("is not a .npy file of numbers or bools; objects are never unpickled")
    dtype, shape = np.dtype(header["dtype"].decode()), [int(size) for size in re.findall(rb"\d+", header["shape"])]
    check_shape_limits(shape)
    data, size = file[header.end() :], math.prod(shape) * dtype.itemsize
    if len(data) != size:
        raise ValueError(f"has {len(data)} bytes of values; {dtype.name} of shape {shape} takes {size}")
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if header["fortran"] == b"True" else "C")
    return array != 0 if dtype.kind == "b" else array.astype(dtype.newbyteorder("="), copy=False)

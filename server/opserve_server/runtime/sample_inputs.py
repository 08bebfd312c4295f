"""Makes up valid inputs for a model, to probe and to warm it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import TooLarge
from opserve_protos.metadata import TensorSpec
from opserve_server.runtime.input_roles import role_of

_SEQUENCE_SIZE = 8
# Convolutional networks halve an image several times.
_IMAGE_SIZE = 64
_MAX_ELEMENTS = 2**24


def made_up_inputs(specs: Mapping[str, TensorSpec], rows: int, length: int = _SEQUENCE_SIZE) -> dict[str, Array]:
    """The same on every call. Rows differ in their values and, for floats, in their scale."""
    random = np.random.default_rng(0)
    return {
        name: _made_up(spec, rows, length, random)
        for name, spec in specs.items()
        if spec.batch_axis or not spec.optional
    }


def _largest(dtype: np.dtype[Any]) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 127


def _made_up(spec: TensorSpec, rows: int, length: int, random: np.random.Generator) -> Array:
    declared = (1,) if spec.shape is None else spec.shape
    free = _IMAGE_SIZE if len(declared) == 4 else length
    shape = [free if size == -1 else size for size in declared]
    if spec.batch_axis:
        shape[0] = rows
    if math.prod(shape) > _MAX_ELEMENTS:
        raise TooLarge(f"input {spec} is too large to make up")
    dtype = dtypes.TO_NUMPY[spec.dtype]
    if role_of(spec.name) == "mask" and spec.dtype != "string":
        return np.ones(shape, dtype)
    if dtypes.is_float(spec.dtype) and not spec.id_limit:
        scales = np.resize([1.0, 8.0, 0.1], shape[:1]).reshape(shape[:1] + [1] * (len(shape) - 1))
        return np.asarray(random.standard_normal(shape) * scales).astype(dtype)
    # Small positive numbers also suit a length, a count or a divisor.
    low, high = (
        (0, min(spec.id_limit, _largest(dtype))) if spec.id_limit else (0, 2) if spec.dtype == "bool" else (1, 5)
    )
    numbers = np.asarray(random.integers(low, high, shape))
    return (numbers.astype(str) if spec.dtype == "string" else numbers).astype(dtype)

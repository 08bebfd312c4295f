"""Checks the tensors that pass between steps, so that an error names the op that caused it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, InvalidArgument
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.wording import listed, shown


def can_cast(given: str, wanted: str) -> bool:
    """Whether a step that takes `wanted` may be given `given`: nothing but a float's last digits is lost."""
    if given == wanted:
        return True
    if dtypes.is_float(wanted):
        return dtypes.is_float(given) or dtypes.is_integer(given) or given == "bool"
    return dtypes.is_integer(wanted) and (dtypes.is_integer(given) or given == "bool")


def cast_and_check(array: Array, spec: TensorSpec, step: str) -> Array:
    """`array` in the type that the step takes. Raises InvalidArgument for what can follow from the caller's data."""
    if array.dtype != dtypes.TO_NUMPY[spec.dtype]:
        array = _cast(array, spec, step)
    if spec.shape is not None and not shapes_agree(array.shape, spec.shape):
        fault = InvalidArgument if array.ndim == len(spec.shape) else Internal
        raise fault(f"step {shown(step)} takes {spec}, but got shape {list(array.shape)}")
    return array


def check_ids(array: Array, spec: TensorSpec, step: str) -> Array:
    if spec.id_limit and (outside := array[(array < 0) | (array >= spec.id_limit)]).size:
        raise InvalidArgument(
            f"step {shown(step)} takes {shown(spec.name)} as ids from 0 to {spec.id_limit - 1}, but got {outside[0]}"
        )
    return array


def check_declared(tensors: dict[str, Array], specs: Iterable[TensorSpec], step: str) -> None:
    """Checks a step's results against its signature, and casts them to its types."""
    for spec in specs:
        array = tensors.get(spec.name)
        if array is None:
            if not spec.optional:
                raise Internal(f"step {shown(step)} declares {spec}, but returned only {listed(tensors)}")
            continue
        given = dtypes.FROM_NUMPY[array.dtype]
        if not can_cast(given, spec.dtype) or not shapes_agree(array.shape, spec.shape):
            raise Internal(f"step {shown(step)} declares {spec}, but returned {given} {list(array.shape)}")
        if given != spec.dtype:
            tensors[spec.name] = _cast(array, spec, step)


def as_tensors(result: Any, step: str) -> dict[str, Array]:
    """What an op returned, as read-only arrays of types that can travel."""
    if not isinstance(result, Mapping):
        raise Internal(f"step {shown(step)} returned {shown(result)}; expected a dict of names and arrays")
    tensors = {}
    for name, value in result.items():
        array = _as_tensor(value)
        if array is None or type(name) is not str:
            raise Internal(
                f"step {shown(step)} returned {shown(name)}, which is not a tensor of numbers, bools or strings"
            )
        array.flags.writeable = False
        tensors[name] = array
    return tensors


def _as_tensor(value: Any) -> Array | None:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "OUT":
            # str.__str__ refuses what is not text, and gives a plain str for a subclass.
            texts = list(map(str.__str__, np.asarray(value, object).flat))
            "".join(texts).encode()
            return np.array(texts, object).reshape(array.shape)
    except (TypeError, ValueError):
        return None
    # A view, so that the op's own array stays writable.
    return array.view() if array.dtype in dtypes.FROM_NUMPY else None


def _cast(array: Array, spec: TensorSpec, step: str) -> Array:
    given = dtypes.FROM_NUMPY[array.dtype]
    if not can_cast(given, spec.dtype):
        raise Internal(f"step {shown(step)} takes {spec}, but got {given}")
    with np.errstate(over="ignore"):
        cast = array.astype(dtypes.TO_NUMPY[spec.dtype])
    lost = cast != array if dtypes.is_integer(spec.dtype) else np.isfinite(cast) != np.isfinite(array)
    if lost.any():
        raise InvalidArgument(f"step {shown(step)} takes {spec}, which cannot hold {array[lost].flat[0]}")
    cast.flags.writeable = False
    return cast

"""Checks the tensors that pass between steps, so that an op's mistake is neither an answer nor the caller's error."""

import contextlib
import difflib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, InvalidArgument, ServingError
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.wording import counted, listed, shown, suggestion
from opserve_server.ops.interface import Tensors
from opserve_server.worker.pipeline.wiring import Stage, can_cast

# How alike two names must be. Any lower, and SimpleServer's own max_seq_len would be taken for max_length.
_MISSPELLING = 0.7
# Comparing names is slow, and a request may bring thousands.
_MAX_COMPARED = 64


class OpChecks:
    """The checks on one stage whose op does not have an exact signature."""

    def __init__(self, stage: Stage, model_inputs: Mapping[str, TensorSpec]) -> None:
        self._stage, response = stage, (stage.later or [stage])[-1]
        self._specs = {**model_inputs, **stage.incoming, **stage.gives}
        self._used = {spec.name for other in stage.later for spec in other.takes} | {
            *(response.op.listed_tensors or ())
        }
        self._all_offered = stage is response or (response.op.listed_tensors is None and stage in response.sees)
        self._all_declared = all(other.op.exact_signature for other in stage.later)

    def check(self, returned: Tensors, received: Tensors, unread: dict[str, Internal], any_rows: bool) -> None:
        """A name that looks misspelt goes into `unread`, with the error to raise unless a later op reads it."""
        stage, used = self._stage, self._used
        for name in () if self._all_offered else returned.keys() - received.keys() - used - stage.gives.keys():
            error = Internal(
                f"step {shown(stage.name)} returned {shown(name)}{suggestion(name, used)}, which no later step or "
                f"reply uses; they use {listed(sorted(used))}"
            )
            if self._all_declared:
                raise error
            # A later op may read it for some requests only, so it must also resemble a name that is used.
            if suggestion(name, used - returned.keys()):
                unread[name] = error
        if not (any_rows or stage.op.changes_rows):
            _check_row_counts(returned, received, self._specs, stage.name)


def misspelt_parameter(given: Iterable[str], known: Collection[str]) -> InvalidArgument | None:
    """A parameter that resembles none of those `known` passes, since dialects forward their own."""
    for name in itertools.islice((name for name in given if name not in known), _MAX_COMPARED):
        if near := difflib.get_close_matches(name.lower(), known, 1, _MISSPELLING):
            return InvalidArgument(
                f"unknown parameter {shown(name)} (did you mean {shown(near[0])}?); the model reads {listed(known)}"
            )
    return None


def checked_input(array: Array, spec: TensorSpec, stage: Stage, maker: Stage | None, sent: Array | None) -> Array:
    """A tensor that does not suit `stage` is the error of its `maker`, unless the caller `sent` it so."""
    if maker is None or maker.op.exact_signature:
        return cast_and_check(array, spec, stage.name)
    try:
        return check_ids(cast_and_check(array, spec, stage.name), spec, stage.name)
    except ServingError as misfit:
        if sent is not None and sent.shape == array.shape:
            with contextlib.suppress(Internal):
                check_ids(cast_and_check(sent, spec, stage.name), spec, stage.name)
        raise Internal(f"step {shown(maker.name)} returned a wrong tensor: {misfit}") from None


def check_text(inputs: Tensors, stage: Stage) -> None:
    """A string that is not UTF-8 travels as bytes, which most ops would misread."""
    for name, array in inputs.items():
        if not array.dtype.hasobject or bytes not in (kinds := list(map(type, array.flat))):
            continue
        if not stage.op.exact_signature or any(spec.name == name for spec in stage.takes):
            raise InvalidArgument(
                f"tensor {shown(name)} has bytes that are not UTF-8 in string {kinds.index(bytes)}, "
                f"but step {shown(stage.name)} takes only text"
            )


def _check_row_counts(returned: Tensors, received: Tensors, specs: Mapping[str, TensorSpec], step: str) -> None:
    rows = {
        len(array) for name, array in received.items() if array.ndim and (name not in specs or specs[name].batch_axis)
    }
    for name, array in returned.items() if rows else ():
        # Whatever a lone row gives is that row's, so an undeclared tensor may then have any shape.
        per_row = specs[name].batch_axis if name in specs else min(rows) > 1
        if per_row and not (array.ndim and len(array) in rows):
            raise Internal(
                f"step {shown(step)} got {counted(max(rows), 'row')}, but returned "
                f"{counted(len(array), 'row') if array.ndim else 'a scalar'} as {shown(name)}; if that is meant, set "
                "changes_rows = True in its class, or declare the tensor with batch_axis=False"
            )


class Watched(dict[str, Any]):
    """An op's inputs or options. `on_read` hears of each name that the op may have read, or looked for."""

    def __init__(self, values: Mapping[str, Any], on_read: Callable[[str], object]) -> None:
        super().__init__(values)
        self._on_read = on_read

    def __getitem__(self, name: str) -> Any:
        self._on_read(name)
        return super().__getitem__(name)

    def __contains__(self, name: Any) -> bool:
        self._on_read(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._on_read(name)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        # With this overridden, dict(inputs) and {**inputs} go through __getitem__.
        return super().__iter__()

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return [self[name] for name in self]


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

"""The feed rule: how samples become a model's input tensors. HTTP and the clients both follow it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_protos import limits, ragged
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import ModelMetadata, TensorSpec, shapes_agree
from opserve_protos.ragged import joined_names
from opserve_protos.validation import check_input_names, check_rows, text_hint, what_it_takes
from opserve_protos.values import to_array
from opserve_protos.wording import counted, listed, shown


def feed_to_tensors(feed: Any, model: ModelMetadata, *, full_rank: bool = False) -> dict[str, Array]:
    """`feed` is one sample or a list of them. With `full_rank`, each value must have its batch axis."""
    if isinstance(feed, Mapping):
        return _read_alone(feed, model, "feed", full_rank)
    if not isinstance(feed, list | tuple):
        raise InvalidArgument(f"feed is {shown(feed)}; expected an object of inputs, or a list of them")
    if not feed:
        raise InvalidArgument(f"feed is empty; {what_it_takes(model)}")
    if len(feed) > limits.MAX_ROWS:
        raise InvalidArgument(f"feed has {len(feed)} samples; the limit is {limits.MAX_ROWS} rows")
    if len(feed) == 1:
        return _read_alone(feed[0], model, "feed[0]", full_rank)
    samples = [
        _read_sample(sample, model, f"feed[{index}]", full_rank, may_be_joined=True)
        for index, sample in enumerate(feed)
    ]
    return _join(samples, model)


def fetch_to_names(fetch: Any) -> tuple[str, ...]:
    """`fetch` is a list of names, one name, or None for all outputs."""
    names = [] if fetch is None else fetch if isinstance(fetch, list | tuple) else [fetch]
    for name in names:
        if not isinstance(name, str) or not (name.isascii() or name.encode(errors="ignore").decode() == name):
            raise InvalidArgument(f"fetch holds {shown(name)}; expected the name of an output, as a string")
    return tuple(dict.fromkeys(names))


def _read_alone(sample: Any, model: ModelMetadata, place: str, full_rank: bool) -> dict[str, Array]:
    tensors = _read_sample(sample, model, place, full_rank, may_be_joined=False)
    for name in tensors.keys() & model.inputs.keys():
        if name + ragged.OFFSETS not in tensors and _is_id_sequence(tensors[name], model.inputs[name]):
            tensors |= ragged.join(name, [tensors[name].reshape(-1, 1)])
    return tensors


def _is_id_sequence(array: Array, spec: TensorSpec) -> bool:
    """A column of ids, which is what Paddle's LoD inputs are, takes a flat list as one row's sequence."""
    return bool(spec.id_limit and spec.batch_axis) and spec.shape == (-1, 1) and array.ndim == 1 and len(array) > 1


def _read_sample(
    sample: Any, model: ModelMetadata, place: str, full_rank: bool, *, may_be_joined: bool
) -> dict[str, Array]:
    if not isinstance(sample, Mapping):
        raise InvalidArgument(f"{place} is {shown(sample)}, not an object of inputs; {what_it_takes(model)}")
    if not sample.keys() <= model.inputs.keys():
        sample = {_input_name(name, sample, model): value for name, value in sample.items()}
    joined = joined_names(sample, model.inputs)
    if joined and may_be_joined:
        raise InvalidArgument(f"{place} has offsets, which describe all the rows; send it as the only sample")
    check_input_names(sample, model, place, has_offsets=may_be_joined or bool(joined))
    tensors, batched = {}, {}
    for name, value in sample.items():
        spec, where = model.inputs.get(name) or TensorSpec(name, "int64", None), f"{place}.{name}"
        try:
            array = to_array(value, spec, where)
        except InvalidArgument as error:
            if isinstance(value, str):
                raise InvalidArgument(f"{error}; {what_it_takes(model)}{text_hint(model)}") from None
            raise
        # The server checks sequences against their offsets.
        is_sequence = name in joined or (not full_rank and _is_id_sequence(array, spec))
        tensors[name] = array if is_sequence else _shaped(array, spec, model.name, where, full_rank)
        if spec.batch_axis and not is_sequence:
            batched[name] = tensors[name]
    rows = check_rows(batched, f"in {place}, ")
    # Beside inputs with a row for each of its ids, a column of ids cannot be one row's sequence.
    for name in (tensors.keys() & model.inputs.keys()).difference(joined):
        if _is_id_sequence(tensors[name], model.inputs[name]) and len(tensors[name]) == rows:
            tensors[name] = tensors[name].reshape(-1, 1)
    return tensors


def _input_name(key: Any, sample: Mapping[str, Any], model: ModelMetadata) -> Any:
    """LightGBM stores a space in a column's name as an underscore, and its users send the name that they wrote."""
    spec = model.inputs.get(key) or model.inputs.get(str(key).replace(" ", "_"))
    return spec.name if spec and spec.column and spec.name not in sample else key


def _shaped(array: Array, spec: TensorSpec, model: str, place: str, full_rank: bool) -> Array:
    """`array` at the input's full rank."""
    if spec.shape is None:
        return array
    # The server checks the number of rows, once the samples are joined.
    whole = (-1, *spec.shape[1:]) if spec.batch_axis else spec.shape
    if shapes_agree(array.shape, whole):
        return array
    one = whole[1:] if spec.batch_axis else whole
    if not full_rank and (fitted := _fit(array, one)) is not None:
        return fitted[np.newaxis] if spec.batch_axis else fitted
    # Where a row is one value, a flat list can only be several rows.
    if not full_rank and spec.batch_axis and set(one) == {1} and array.ndim == 1 and array.size:
        return array.reshape(whole)

    found = f"shape {list(array.shape)}"
    if full_rank or array.ndim == len(whole):
        expected = str(list(spec.shape))
    elif array.ndim <= 1 and -1 not in one:
        found = counted(array.size, "value")
        expected = str(math.prod(one)) + (f", for shape {list(one)}" if len(one) > 1 else "")
    else:
        expected = f"{list(one)} for one row, or {list(whole)} for several" if spec.batch_axis else str(list(one))
    raise InvalidArgument(f"{place} has {found}; model {shown(model)} expects {expected}")


def _fit(array: Array, shape: tuple[int, ...]) -> Array | None:
    """`array` if it has `shape`, or if it is flat and there is just one way to give it that shape."""
    if shapes_agree(array.shape, shape):
        return array
    if array.ndim > 1 or shape.count(-1) > 1:
        return None
    try:
        return array.reshape(shape)
    except ValueError:
        return None


def _join(samples: list[dict[str, Array]], model: ModelMetadata) -> dict[str, Array]:
    batched = [[name for name in sample if model.inputs[name].batch_axis] for sample in samples]
    if not any(batched):
        raise InvalidArgument(
            f"feed has {len(samples)} samples, but no input with a batch axis; send one sample per request"
        )
    for index, names in enumerate(batched):
        if set(names) != set(batched[0]):
            raise InvalidArgument(
                f"feed[{index}] has {listed(names)} but feed[0] has {listed(batched[0])}; samples need the same inputs"
            )
    joined: dict[str, Array] = {}
    for index, sample in enumerate(samples):
        for name, array in sample.items():
            first = joined.setdefault(name, array)
            if name not in batched[0]:
                if not np.array_equal(first, array, equal_nan=not array.dtype.hasobject):
                    raise InvalidArgument(
                        f"feed[{index}].{name} differs from an earlier sample's; this input has no "
                        "batch axis, so a request has one value for it"
                    )
            elif array.shape[2:] != first.shape[2:]:
                raise InvalidArgument(
                    f"feed[{index}].{name} has rows of shape {list(array.shape[1:])} but feed[0].{name} has "
                    f"{list(first.shape[1:])}; rows can differ only in their first size"
                )
    for name in batched[0]:
        parts = [sample[name] for sample in samples]
        if any(_is_id_sequence(part, model.inputs[name]) for part in parts):
            joined |= ragged.join(name, [part.reshape(-1, 1) for part in parts])
        elif len({part.shape[1:] for part in parts}) == 1:
            joined[name] = np.concatenate(parts)
        else:
            joined |= ragged.join(name, [row for part in parts for row in part])
    return joined

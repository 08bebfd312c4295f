"""Paddle's tensors as a model's inputs. Its two services differ only in what they call the fields."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from opserve_common.json_text import check_is_text
from opserve_common.paddle.npy import read_npy
from opserve_protos import dtypes, limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.messages import Response
from opserve_protos.metadata import ModelMetadata, TensorSpec, shapes_agree
from opserve_protos.paddle import general_model_pb2, pipeline_pb2
from opserve_protos.ragged import OFFSETS, joined_names, step_shape
from opserve_protos.validation import check_input_names, check_shape_limits
from opserve_protos.values import to_array
from opserve_protos.wording import counted, listed, shown

Tensor: TypeAlias = general_model_pb2.Tensor | pipeline_pb2.Tensor

# By elem_type.
NUMERIC_TYPES = (
    *("int64", "float32", "int32", "float64", "int16", "float16"),
    *("bfloat16", "uint8", "int8", "bool", "complex64", "complex128"),
)
_NPY_TYPE = 13
# The field that holds the values of each type. A complex value takes two numbers.
LISTS = {
    "int64_data": "int64",
    "float_data": "float32",
    "int_data": "int32",
    "float64_data": "float64",
    "uint32_data": "uint32",
    "bool_data": "bool",
    "complex64_data": "complex64",
    "complex128_data": "complex128",
}
_STRING_LISTS = ("data", "str_data")
_BYTES = ("tensor_content", "byte_data")


def outputs_of(response: Response) -> dict[str, Array]:
    """Paddle's replies have room only for tensors, so the rows that were cut come as one more, at the end."""
    for name, array in response.outputs.items():
        check_is_text(name, array)
    if not response.truncated_rows:
        return response.outputs
    return {**response.outputs, "truncated_rows": np.array(response.truncated_rows, np.int64)}


def read_tensor(name: str, tensor: Tensor) -> list[tuple[str, Any]]:
    """Its values under `name`, and any offsets under NAME.lod."""
    if not name:
        raise InvalidArgument("a tensor has no name; give it that of one of the model's inputs")
    try:
        array = _shaped(_values(tensor), tensor.shape[:])
    except ValueError as fault:
        raise InvalidArgument(f"tensor {shown(name)} {fault}") from None
    return [(name, array), *([(name + OFFSETS, tensor.lod[:])] if tensor.lod else [])]


def to_inputs(named: Iterable[tuple[str, Any]], model: ModelMetadata) -> dict[str, Array]:
    """Arrays or nested lists, in the model's types and, where there is one reading, its shapes."""
    given: dict[str, Any] = {}
    for name, value in named:
        if name in given:
            raise InvalidArgument(f"input {shown(name)} is given twice")
        given[name] = value
    joined = joined_names(given, model.inputs)
    check_input_names(given, model, "the request", has_offsets=bool(joined))
    inputs = {}
    for name, value in given.items():
        if spec := model.inputs.get(name):
            inputs[name] = (_as_joined if name in joined else _as_rows)(_typed(value, spec), spec)
        else:
            inputs[name] = _typed(value, TensorSpec(name, "int64", None))
    if (strings := sum(array.size for array in inputs.values() if array.dtype.hasobject)) > limits.MAX_STRINGS:
        raise InvalidArgument(f"the request holds {strings} strings; the limit is {limits.MAX_STRINGS}")
    return inputs


def _values(tensor: Tensor) -> Array:
    filled = {
        field.name: value for field, value in tensor.ListFields() if field.name in (*LISTS, *_STRING_LISTS, *_BYTES)
    }
    if len(filled) > 1:
        raise ValueError(f"has values in each of {listed(filled)}; use one")
    if not filled:
        # The field's name may be misspelt, and so skipped.
        if 0 not in tensor.shape:
            raise ValueError("has no values; put them in a field such as float_data or int64_data")
        return np.empty(0)
    field, values = filled.popitem()
    if field in _BYTES:
        return _from_bytes(values, tensor.elem_type)
    if field in _STRING_LISTS:
        if len(values) > limits.MAX_STRINGS:
            raise ValueError(f"holds {len(values)} strings; the limit is {limits.MAX_STRINGS}")
        return np.array(values[:], object)
    dtype = np.dtype(LISTS[field])
    if dtype.kind == "c" and len(values) % 2:
        raise ValueError(f"has an odd count of numbers in {field}; each value takes two")
    array = np.fromiter(values, dtype.type().real.dtype, len(values)).view(dtype)
    if field == "uint32_data" and tensor.elem_type == NUMERIC_TYPES.index("bfloat16"):
        # Paddle holds the bits of a bfloat16 in a uint16.
        return to_array(array, TensorSpec(field, "uint16", None), field).view("bfloat16")
    return array


def _from_bytes(data: bytes, elem_type: int) -> Array:
    if elem_type == _NPY_TYPE:
        return read_npy(data)
    if elem_type not in range(len(NUMERIC_TYPES)):
        raise ValueError(f"has raw bytes with elem_type {elem_type}; expected a numeric type, from 0 to 11")
    dtype = dtypes.TO_NUMPY[NUMERIC_TYPES[elem_type]]
    if len(data) % dtype.itemsize:
        raise ValueError(f"has {counted(len(data), 'byte')}, but each {dtype.name} takes {dtype.itemsize}")
    return np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)


def _shaped(array: Array, shape: list[int]) -> Array:
    check_shape_limits(shape)
    if min(shape, default=0) < -1 or shape.count(-1) > 1:
        raise ValueError(f"has shape {shape}; at most one size can be -1, and none less")
    try:
        return array.reshape(shape) if shape else array
    except ValueError:
        # With text, clients send the shape in their configuration, whatever the count of strings.
        if array.dtype.hasobject:
            return array
        raise ValueError(f"has {counted(array.size, 'value')}, which do not fill its shape {shape}") from None


def _typed(value: Any, spec: TensorSpec) -> Array:
    if isinstance(value, np.ndarray) and not value.size:
        return np.empty(value.shape, dtypes.TO_NUMPY[spec.dtype])
    return to_array(value, spec, spec.name)


def _as_joined(array: Array, spec: TensorSpec) -> Array:
    """Sequences end to end. Without batch=True, clients put an axis of 1 before them."""
    shape = (-1, *step_shape(spec))
    if array.shape[:1] == (1,) and shapes_agree(array.shape[1:], shape):
        return array.reshape(array.shape[1:])
    return array if (fitted := _fit(array, shape)) is None else fitted


def _as_rows(array: Array, spec: TensorSpec) -> Array:
    """What does not fit is left as it is, for the server to refuse."""
    if spec.shape is None or shapes_agree(array.shape, spec.shape):
        return array
    if not spec.batch_axis:
        readings = [_fit(array, spec.shape)]
    else:
        one_row, several = _fit(array[np.newaxis], spec.shape[1:], kept=1), _fit(array, spec.shape[1:], kept=1)
        readings = [one_row, several] if array.ndim < len(spec.shape) else [several, one_row]
    return next((reading for reading in readings if reading is not None), array)


def _fit(array: Array, shape: tuple[int, ...], kept: int = 0) -> Array | None:
    """`array` with `shape` after its first `kept` axes, if the rest is flat or differs only in axes of size 1."""
    if array.ndim < kept:
        return None
    if shapes_agree(array.shape[kept:], shape):
        return array
    try:
        fitted = array.reshape(array.shape[:kept] + shape)
    except ValueError:
        return None
    before, after = ([size for size in each.shape[kept:] if size != 1] for each in (array, fitted))
    return fitted if len(before) < 2 or before == after else None

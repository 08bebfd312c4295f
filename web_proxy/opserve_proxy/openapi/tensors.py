"""The JSON Schema of a model's tensors, as the feed/fetch dialect reads and writes them."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opserve_protos import dtypes
from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_protos.ragged import OFFSETS

Schema: TypeAlias = dict[str, Any]

_MAX_EXAMPLES = 20
_FLOAT = {"$ref": "#/components/schemas/Float"}
_OFFSETS = {"$ref": "#/components/schemas/Offsets"}
SHARED: dict[str, Schema] = {
    "Float": {"anyOf": [{"type": "number"}, {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]}]},
    "Offsets": {
        "description": "Where each row starts, and where the last ends, in rows that are joined end to end.",
        "type": "array",
        "items": {"type": "integer", "minimum": 0},
    },
}


def sample_schema(model: ModelMetadata) -> Schema:
    return {
        "type": "object",
        "properties": {name: _input(spec) for name, spec in model.inputs.items()},
        "required": [name for name, spec in model.inputs.items() if not spec.optional],
    }


def result_schema(model: ModelMetadata) -> Schema:
    properties = {}
    for name, spec in model.outputs.items():
        properties[name] = _output(spec)
        if spec.shape is None or -1 in spec.shape:
            properties[name + OFFSETS] = _OFFSETS
    return {"type": "object", "properties": properties, "additionalProperties": model.undeclared_outputs}


def _input(spec: TensorSpec) -> Schema:
    if spec.shape is None:
        return _one_of(spec, [])
    element = _element(spec)
    if spec.id_limit:
        element = {"type": "integer", "minimum": 0, "maximum": spec.id_limit - 1}
    if spec.labels and spec.dtype == "string":
        element = element | {"examples": list(spec.labels[:_MAX_EXAMPLES])}
    if spec.nullable and spec.dtype == "string":
        # A number or a boolean is read as its text.
        element = element | {"type": ["string", "number", "boolean", "null"]}
    elif spec.nullable:
        element = {"anyOf": [element, {"type": "null"}]}
    one = spec.shape[1:] if spec.batch_axis else spec.shape
    shapes = [one, (-1, *one)] if spec.batch_axis else [one]
    if len(one) > 1 and -1 not in one:
        shapes.append((math.prod(one),))
    return _one_of(spec, [_nested(element, shape) for shape in shapes])


def _output(spec: TensorSpec) -> Schema:
    if not spec.shape:
        return _one_of(spec, [] if spec.shape is None else [_element(spec)])
    # Each sample can add rows, even to a model whose batch size is fixed.
    shapes = [(-1, *spec.shape[1:]) if spec.batch_axis else spec.shape]
    if spec.batch_axis and spec.shape[1:2] == (-1,):
        shapes.append(spec.shape[1:])
    return _one_of(spec, [_nested(_element(spec), shape) for shape in shapes])


def _one_of(spec: TensorSpec, forms: list[Schema]) -> Schema:
    """With no `forms`, any value fits."""
    described = {"description": f"`{spec.dtype} {'of any shape' if spec.shape is None else list(spec.shape)}`"}
    return described | ({"anyOf": forms} if len(forms) > 1 else forms[0] if forms else {})


def _nested(element: Schema, shape: Sequence[int]) -> Schema:
    for size in reversed(shape):
        element = {"type": "array", "items": element} | ({} if size == -1 else {"minItems": size, "maxItems": size})
    return element


def _element(spec: TensorSpec) -> Schema:
    if dtypes.is_integer(spec.dtype):
        bounds = np.iinfo(spec.dtype)
        return {"type": "integer", "minimum": bounds.min, "maximum": bounds.max}
    if spec.dtype == "string":
        return {"type": "string"} | ({"contentEncoding": "base64"} if spec.base64 else {})
    return {"type": "boolean"} if spec.dtype == "bool" else _FLOAT

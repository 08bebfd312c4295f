"""Translates GeneralModelService's messages, whichever of its three transports brought them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opserve_common.paddle.tensors import LISTS, NUMERIC_TYPES, outputs_of, read_tensor, to_inputs
from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import Unimplemented
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata
from opserve_protos.paddle import general_model_pb2 as pb
from opserve_protos.ragged import OFFSETS
from opserve_protos.validation import check_tensor_counts
from opserve_protos.wording import shown

SERVICE = pb.DESCRIPTOR.services_by_name["GeneralModelService"]
# The request names no model, since an old server had just one. This header or gRPC metadata key can.
MODEL_HEADER = "x-model"
# What an old server calls the infer op of its default pipeline.
ENGINE_NAME = "GeneralInfer_0"

_ELEM_TYPES = {dtype: code for code, dtype in enumerate(NUMERIC_TYPES)} | {"string": 20}
# Clients look for the other types in tensor_content.
_LISTS = {dtype: field for field, dtype in LISTS.items()} | {"int16": "int_data", "string": "data"}


def read_request(message: pb.Request, model: ModelMetadata, request_id: str) -> Request:
    check_tensor_counts(message.tensor, message.fetch_var_names)
    named = (pair for tensor in message.tensor for pair in read_tensor(_input_name(tensor, model), tensor))
    fetch = tuple(dict.fromkeys(message.fetch_var_names))
    return Request(model.name, "", to_inputs(named, model), fetch, request_id=request_id)


def write_response(response: Response) -> bytes:
    message = pb.Response()
    output = message.outputs.add(engine_name=ENGINE_NAME)
    output.tensor.extend(map(to_tensor, output_tensors(response)))
    return message.SerializeToString()


def to_tensor(fields: dict[str, Any]) -> pb.Tensor:
    plain: dict[str, Any] = {
        key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in fields.items()
    }
    return pb.Tensor(**plain)


def tensor_fields(name: str, array: Array) -> dict[str, Any]:
    """The fields of a Tensor message. Its values are a flat array, or bytes."""
    return {"name": name, "alias_name": name, "shape": array.shape} | _typed_values(name, array)


def output_tensors(response: Response) -> Iterator[dict[str, Any]]:
    outputs = outputs_of(response)
    for name, array in outputs.items():
        if name.endswith(OFFSETS) and name.removesuffix(OFFSETS) in outputs:
            continue
        yield tensor_fields(name, array) | ({"lod": outputs[name + OFFSETS]} if name + OFFSETS in outputs else {})


def _input_name(tensor: pb.Tensor, model: ModelMetadata) -> str:
    """The alias, unless the model is served under the graph's own names."""
    by_name = not tensor.alias_name or (tensor.alias_name not in model.inputs and tensor.name in model.inputs)
    return tensor.name if by_name else tensor.alias_name


def _typed_values(name: str, array: Array) -> dict[str, Any]:
    dtype, flat = dtypes.FROM_NUMPY[array.dtype], array.ravel()
    if dtype not in _ELEM_TYPES:
        raise Unimplemented(f"output {shown(name)} is {dtype}, for which Paddle has no elem_type; use feed/fetch")
    if dtype not in _LISTS:
        return {"elem_type": _ELEM_TYPES[dtype], "tensor_content": flat.tobytes()}
    parts = flat.view(flat.real.dtype) if dtype.startswith("complex") else flat
    return {"elem_type": _ELEM_TYPES[dtype], _LISTS[dtype]: parts}

"""Paddle Serving over HTTP: GeneralModelService, and the two older bodies of POST /<name>/prediction."""

import base64
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from flask import Blueprint, Response, g, request

from opserve_client.feed import fetch_to_names
from opserve_common.json_text import json_tensor
from opserve_common.paddle import general_model, pipeline
from opserve_common.paddle.messages import from_bytes, from_json
from opserve_common.paddle.tensors import outputs_of, to_inputs
from opserve_protos import messages
from opserve_protos.messages import Request
from opserve_protos.metadata import ModelMetadata
from opserve_protos.paddle import general_model_pb2, pipeline_pb2
from opserve_protos.ragged import OFFSETS
from opserve_protos.validation import check_tensor_counts
from opserve_proxy.bodies import off_loop_if_large, parse_object
from opserve_proxy.dialect import Dialect
from opserve_proxy.replies import call_model, json_reply
from opserve_proxy.upstream import Upstream

_Refuse = Callable[[dict[str, Any]], None]
# HttpClient compares the reply's Content-Type with exactly this.
_PROTO = "application/proto"
_EXAMPLE = '{"tensor": [{"float_data": [1, 2], "elem_type": 1, "shape": [1, 2], "alias_name": "x"}]}'


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    @routes.post("/inference")
    @routes.post("/debug")
    async def inference() -> Response:
        g.model, as_proto = request.headers.get(general_model.MODEL_HEADER, ""), request.mimetype == _PROTO
        message = await off_loop_if_large(len(g.body), _read_general, g.body, as_proto)
        read = functools.partial(general_model.read_request, message)
        return await call_model(upstream, g.model, read, _proto_reply if as_proto else _json_reply)


async def answer_without_feed(upstream: Upstream, name: str, document: dict[str, Any], refuse: _Refuse) -> Response:
    """Answer the pipeline's body or the flat one. `refuse` raises the error for any other."""
    if "key" in document or "tensors" in document:
        g.error_body = pipeline.reply_fields
        message = await off_loop_if_large(len(g.body), from_json, pipeline_pb2.Request, document)
        as_pipeline = functools.partial(pipeline.read_request, message)
        return await call_model(
            upstream, name, as_pipeline, lambda response: json_reply(pipeline.reply_fields(response))
        )

    # The body of release 0.2 is one sample, and its reply has no batch axis.
    unbatched = set[str]()

    def read(model: ModelMetadata, request_id: str) -> Request:
        if document.keys().isdisjoint(model.inputs):
            refuse(document)
        unbatched.update(spec.name for spec in model.outputs.values() if not spec.batch_axis)
        check_tensor_counts(document)
        inputs = to_inputs((item for item in document.items() if item[0] != "fetch"), model)
        return Request(name, "", inputs, fetch_to_names(document.get("fetch")), request_id=request_id)

    def write(response: messages.Response) -> Response:
        outputs = response.outputs
        whole = unbatched | {key.removesuffix(OFFSETS) for key in outputs if key.endswith(OFFSETS)}
        rows = {key: array[0, ...] for key, array in outputs.items() if key not in whole and array.shape[:1] == (1,)}
        return json_reply({key: json_tensor(key, array) for key, array in (outputs_of(response) | rows).items()})

    return await call_model(upstream, name, read, write)


def _read_general(body: bytes, as_proto: bool) -> general_model_pb2.Request:
    if as_proto:
        return from_bytes(general_model_pb2.Request, body)
    return from_json(general_model_pb2.Request, parse_object(body, _EXAMPLE))


def _proto_reply(response: messages.Response) -> Response:
    return Response(general_model.write_response(response), content_type=_PROTO)


def _json_reply(response: messages.Response) -> Response:
    tensors = [
        {key: _json_field(fields["name"], value) for key, value in fields.items()}
        for fields in general_model.output_tensors(response)
    ]
    return json_reply({"outputs": [{"tensor": tensors, "engine_name": general_model.ENGINE_NAME}]})


def _json_field(name: str, value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return json_tensor(name, value) if isinstance(value, np.ndarray) else value


DIALECT = Dialect(
    "paddle", add_routes, "GeneralModelService", model_in_head=lambda environ: environ.get("HTTP_X_MODEL", "")
)

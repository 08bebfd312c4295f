"""The OpenAPI 3.1 document for some models."""

import importlib.metadata
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import msgspec

from opserve_common.examples import example_body
from opserve_protos import errors
from opserve_protos.metadata import ModelMetadata, ServerStatus, TensorSpec
from opserve_proxy.openapi.tasks import ROUTES, Route
from opserve_proxy.openapi.tensors import SHARED, Schema, result_schema, sample_schema

_REF = "#/components/schemas/{name}"
_STRING = {"type": "string"}
_VERSION = "Absent for the model's default version."
_ERROR_STATUSES = sorted({kind.http_status for kind in errors.KINDS.values()})
_REQUEST_ID = {"X-Request-Id": {"description": "Finds the request in the log.", "required": True, "schema": _STRING}}
_MODEL_VERSION = {"X-Model-Version": {"description": "The version that answered.", "required": True, "schema": _STRING}}


def document(models: Sequence[ModelMetadata]) -> dict[str, Any]:
    paths = {}
    for model in models:
        paths[f"/{quote(model.name)}/prediction"] = {"post": _prediction(model)}
        paths[f"/{quote(model.name)}/metadata"] = {"get": _metadata(model)}
    for route in ROUTES:
        if able := [model for model in models if route.suits(model)]:
            paths[route.path] = {"post": _task(route, able)}
    paths["/health/live"] = {"get": _health("live", "Whether the proxy runs", _object(live={"const": True}))}
    paths["/health/ready"] = {"get": _health("ready", "Whether the models can answer", _ref("ServerStatus"))}
    return {
        "openapi": "3.1.0",
        "info": {"title": "opserve", "version": importlib.metadata.version("opserve")},
        # Relative to this document, so that it holds behind a reverse proxy under a path.
        "servers": [{"url": "."}],
        "paths": paths,
        # Only a server that has a key asks for one.
        "security": [{}, {"apiKey": []}],
        "components": {
            "schemas": _shared_schemas(),
            "responses": {f"Error{status}": _error_reply(status) for status in _ERROR_STATUSES},
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _prediction(model: ModelMetadata) -> dict[str, Any]:
    sample = sample_schema(model)
    output = _STRING if model.undeclared_outputs else _STRING | {"enum": list(model.outputs)}
    body = _object(
        ["feed"],
        feed={
            "description": "One sample, or a list of them. A sample's value is one row, or several.",
            "anyOf": [sample, {"type": "array", "items": sample, "minItems": 1}],
        },
        fetch={"description": "Absent for all outputs.", "anyOf": [{"type": "array", "items": output}, output]},
        parameters={"description": "For the pipeline's ops.", "type": "object"},
        version={"description": _VERSION, "type": ["integer", "string"]},
        timings={"description": "Whether to send `timings_ms`.", "type": "boolean"},
        priority={"description": "1 goes first, if the model has priority levels.", "type": "integer", "minimum": 0},
    )
    timings = {"type": "object", "additionalProperties": {"type": "number"}}
    cut = {"description": "The rows whose text was cut, if any.", "type": "array", "items": {"type": "integer"}}
    said = {"description": "What the model says beside its outputs, if anything.", "type": "object"}
    reply = _object(["result"], result=result_schema(model), truncated_rows=cut, timings_ms=timings, parameters=said)
    example = example_body(model)
    content = {"schema": body} | ({"example": example} if example else {})
    return {
        "operationId": f"predict_{model.name}",
        "summary": f"Run {model.name}",
        "tags": [model.name],
        "requestBody": {"required": True, "content": {"application/json": content}},
        "responses": _replies("The outputs.", reply, _MODEL_VERSION),
    }


def _task(route: Route, models: Sequence[ModelMetadata]) -> dict[str, Any]:
    """`models` are those that suit the route."""
    names = [model.name for model in models]
    properties = {"model": _STRING | {"enum": names}} | route.fields
    body = {"type": "object", "properties": properties, "required": list(route.example)}
    content = {"schema": body, "example": {"model": names[0]} | route.example}
    answer = _reply("The answer.", route.reply, _MODEL_VERSION)
    answer["content"] |= {kind: {} for kind in route.other_replies}
    return {
        "operationId": route.path[1:].replace("/", "_"),
        "summary": route.summary,
        "tags": names,
        "requestBody": {"required": True, "content": {route.body_type: content}},
        "responses": {"200": answer, "default": _reply("An error, in this protocol's shape.", route.error, {})},
    }


def _metadata(model: ModelMetadata) -> dict[str, Any]:
    return {
        "operationId": f"describe_{model.name}",
        "summary": f"Describe {model.name}",
        "tags": [model.name],
        "parameters": [{"name": "version", "in": "query", "description": _VERSION, "schema": _STRING}],
        "responses": _replies("Its inputs, outputs, pipeline and device.", _ref("ModelMetadata"), _MODEL_VERSION),
    }


def _health(name: str, summary: str, reply: Schema) -> dict[str, Any]:
    replies = _replies("Yes.", reply, {})
    return {"operationId": name, "summary": summary, "tags": ["health"], "security": [], "responses": replies}


def _replies(description: str, schema: Schema, headers: dict[str, Any]) -> dict[str, Any]:
    failures = {str(status): {"$ref": f"#/components/responses/Error{status}"} for status in _ERROR_STATUSES}
    return {"200": _reply(description, schema, headers)} | failures


def _error_reply(status: int) -> dict[str, Any]:
    codes = [code for code, kind in errors.KINDS.items() if kind.http_status == status]
    retry = {"Retry-After": {"description": "In seconds.", "required": True, "schema": {"type": "integer"}}}
    return _reply(" or ".join(codes), _ref("Error"), retry if status in (429, 503) else {})


def _reply(description: str, schema: Schema, headers: dict[str, Any]) -> dict[str, Any]:
    content = {"application/json": {"schema": schema}}
    return {"description": description, "headers": _REQUEST_ID | headers, "content": content}


def _shared_schemas() -> dict[str, Schema]:
    _, schemas = msgspec.json.schema_components([ModelMetadata, ServerStatus], ref_template=_REF)
    # Docstrings are for readers of the code.
    for schema in schemas.values():
        schema.pop("description", None)
    # Over HTTP these are lists, to keep their order.
    tensors = {"type": "array", "items": _ref(TensorSpec.__name__)}
    schemas[ModelMetadata.__name__]["properties"] |= {"inputs": tensors, "outputs": tensors}
    # A caller without the key is told no model's name.
    schemas[ServerStatus.__name__]["required"] = ["ready"]
    always: dict[str, Schema] = {
        "code": _STRING | {"enum": list(errors.KINDS)},
        "message": _STRING,
        "request_id": _STRING,
    }
    reason = _STRING | {"description": f"Tells apart errors that share a code, such as {errors.TextTooLong.reason}."}
    error = _object(list(always), **always, reason=reason)
    return SHARED | schemas | {"Error": _object(error=error)}


def _object(required: list[str] | None = None, /, **properties: Schema) -> Schema:
    """By default, every property is required."""
    required = required or list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _ref(name: str) -> Schema:
    return {"$ref": _REF.format(name=name)}

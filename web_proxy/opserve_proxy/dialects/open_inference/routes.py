"""The routes under /v2. Inference goes through the router; the rest are the server's gRPC methods, as JSON."""

import re
from typing import Any

from flask import Blueprint, Response, g, request
from werkzeug.exceptions import MethodNotAllowed

from opserve_common.base64_text import from_base64
from opserve_common.open_inference import service
from opserve_common.open_inference.calls import Call, plain_parameters
from opserve_common.open_inference.documents import as_document
from opserve_common.open_inference.placements import whole_number
from opserve_protos.errors import InvalidArgument, NotFound, ServingError, Unimplemented
from opserve_protos.messages import Request
from opserve_protos.metadata import ModelMetadata
from opserve_protos.v1 import open_inference_pb2 as pb
from opserve_protos.wording import shown
from opserve_proxy.access import open_to_all, own_pages_only
from opserve_proxy.bodies import check_keys, off_loop_if_large, parse_object
from opserve_proxy.dialect import Dialect, Environ, path_of
from opserve_proxy.dialects.open_inference import forwarding, framing
from opserve_proxy.health import ready_status
from opserve_proxy.replies import json_reply
from opserve_proxy.routes import ANY_METHOD, allow_only
from opserve_proxy.upstream import Upstream, quick_deadline

_MODEL_PATH = re.compile(
    r"(.+?)(?:/versions/([^/]+))?(?:/(infer|ready|config|stats|generate|generate_stream|trace/setting))?", re.DOTALL
)
_LACKING = {
    "cudasharedmemory": service.NO_CUDA_MEMORY,
    "trace": service.NO_TRACING,
    "logging": service.NO_LOG_SETTINGS,
}


def _error_body(error: ServingError) -> dict[str, str]:
    return {"error": service.reworded(error).message}


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    @routes.route("", methods=ANY_METHOD)
    async def server() -> Response:
        allow_only("GET")
        return json_reply(as_document(await upstream.ask_any("ServerMetadata", pb.Nothing())))

    @routes.route("/health/live", methods=ANY_METHOD)
    @open_to_all
    def live() -> Response:
        allow_only("GET")
        return json_reply({"live": True})

    @routes.route("/health/ready", methods=ANY_METHOD)
    @open_to_all
    async def ready() -> Response:
        allow_only("GET")
        await ready_status(upstream)
        return json_reply({"ready": True})

    @routes.route("/models/<path:path>", methods=ANY_METHOD)
    async def model(path: str) -> Response:
        parts = _MODEL_PATH.fullmatch(path)
        assert parts
        name, version, action = ("", "", "stats") if path == "stats" else parts.groups("")
        if action == "infer":
            g.model = name
            return await _infer(upstream, name, version)
        if action.startswith("generate"):
            raise Unimplemented("opserve lacks Triton's generate extension; use /infer")
        if action.startswith("trace"):
            raise Unimplemented(service.NO_TRACING)
        allow_only("GET")
        if action == "ready":
            await upstream.router.metadata(name, version, quick_deadline())
            return json_reply({"name": name, "ready": True})
        method = {"": "ModelMetadata", "config": "ModelConfig", "stats": "ModelStatistics"}[action]
        answer = await upstream.ask_any(method, pb.ModelName(name=name, version=version))
        return json_reply(as_document(answer.config if action == "config" else answer))

    @routes.route("/repository/index", methods=ANY_METHOD)
    async def index() -> Response:
        allow_only("POST")
        only_ready = _option(g.body, "ready", bool, '{"ready": true}')
        entries = (await upstream.ask_any("RepositoryIndex", pb.IndexRequest(ready=only_ready))).models
        return json_reply([{key: value for key, value in as_document(entry).items() if value} for entry in entries])

    @routes.route("/repository/models/<path:target>/<any(load, unload):verb>", methods=ANY_METHOD)
    @own_pages_only
    async def control(target: str, verb: str) -> Response:
        allow_only("POST")
        message = await off_loop_if_large(len(g.body), _control_request, target, g.body)
        await upstream.tell_all(f"RepositoryModel{verb.title()}", message, g.deadline)
        return json_reply({})

    @routes.route("/systemsharedmemory/<any(status, unregister):verb>", methods=ANY_METHOD)
    @routes.route("/systemsharedmemory/region/<path:name>/<any(status, register, unregister):verb>", methods=ANY_METHOD)
    @own_pages_only
    async def shared_memory(verb: str, name: str = "") -> Response:
        allow_only("GET" if verb == "status" else "POST")
        method, region = (
            f"SystemSharedMemory{verb.title()}",
            _region(name, g.body) if verb == "register" else pb.Region(name=name),
        )
        if verb == "status":
            regions = (await upstream.ask_any(method, region)).regions
            return json_reply([as_document(regions[each]) for each in sorted(regions)])
        await upstream.tell_all(method, region, g.deadline)
        return json_reply({})

    @routes.route("/<path:path>", methods=ANY_METHOD)
    def anything_else(path: str) -> Response:
        if why := _LACKING.get(path.partition("/")[0]):
            raise Unimplemented(why)
        raise NotFound(
            f"there is nothing at {shown(request.path)}; try POST /v2/models/<model>/infer, GET /v2/models/<model> "
            "or POST /v2/repository/index"
        )


async def _infer(upstream: Upstream, name: str, version: str) -> Response:
    body, request_id = g.body, g.request_id
    call: Call
    read: Call | pb.InferRequest | None = None
    wanted: framing.Framing
    try:
        allow_only("POST")
        length = framing.json_length(request.environ.get("HTTP_INFERENCE_HEADER_CONTENT_LENGTH"), body)
        if length != 0:
            # Binary numbers are not copied, so only JSON and strings take time.
            work = length if length and b'"BYTES"' not in body[:length] else len(body)
            read, wanted = await off_loop_if_large(work, _read, body, length, name, version, request_id)
    except (MethodNotAllowed, InvalidArgument):
        await upstream.router.metadata(name, version, quick_deadline())
        raise
    encoding = (
        request.accept_encodings.best_match(framing.ENCODINGS) if "HTTP_ACCEPT_ENCODING" in request.environ else None
    )
    if isinstance(read, pb.InferRequest):
        return await _forward(upstream, read, wanted, encoding)
    if read:
        call, g.deadline = read, read.deadline(g.deadline)
    answering: ModelMetadata

    async def translate(model: ModelMetadata) -> Request:
        nonlocal answering, call, wanted
        answering = model
        if length == 0:
            call, wanted = framing.read_bare_call(body, model)
        return call.request(name, version, request_id)

    response = await upstream.router.predict(name, version, translate, g.deadline)

    def reply() -> Response:
        return framing.write_reply(call.classified(response, answering), wanted, encoding)

    return await off_loop_if_large(sum(array.nbytes for array in response.outputs.values()), reply)


def _read(
    body: bytes, length: int | None, name: str, version: str, request_id: str
) -> tuple[Call | pb.InferRequest, framing.Framing]:
    parts, wanted = framing.read_parts(body, length)
    if forwarding.needs_forwarding(parts):
        return forwarding.infer_request(parts, name, version, request_id), wanted
    return Call(*parts), wanted


async def _forward(
    upstream: Upstream, message: pb.InferRequest, wanted: framing.Framing, encoding: str | None
) -> Response:
    key = plain_parameters(message.parameters).get("sequence_id") or message.id
    answer = await upstream.ask_one(f"{message.model_name} {key}", "ModelInfer", message, g.deadline)

    def reply() -> Response:
        response, placed = forwarding.read_response(answer, message.id)
        return framing.write_reply(response, wanted, encoding, placed)

    return await off_loop_if_large(answer.ByteSize(), reply)


def _control_request(name: str, body: bytes) -> pb.ControlRequest:
    """The server judges the parameters. One that is not a text reaches it with no value."""
    message = pb.ControlRequest(model_name=name)
    for key, value in _option(body, "parameters", dict, '{"parameters": {}}').items():
        try:
            parameter = message.parameters[key]
            if isinstance(value, str) and key.startswith("file:"):
                parameter.bytes_param = from_base64(value)
            elif isinstance(value, str):
                parameter.string_param = value
        except ValueError:
            raise InvalidArgument(f"parameter {shown(key)} must be UTF-8 text, and a file must be in base64") from None
    return message


def _region(name: str, body: bytes) -> pb.Region:
    example = '{"key": "/inputs", "offset": 0, "byte_size": 64}'
    check_keys(document := parse_object(body, example), ("key", "offset", "byte_size"), "the body", example)
    try:
        offset, byte_size = (whole_number(document, key, "the region") for key in ("offset", "byte_size"))
        return pb.Region(name=name, key=document["key"], offset=offset, byte_size=byte_size)
    except (KeyError, TypeError, ValueError):
        raise InvalidArgument(f"the body does not describe a region; expected one like {example}") from None


def _option(body: bytes, key: str, kind: type, example: str) -> Any:
    """The one key of a body that may be empty."""
    value = parse_object(body, example).get(key) if body.strip() else None
    if not isinstance(value, kind | None):
        raise InvalidArgument(f"{key} is {shown(value)}; expected a body like {example}")
    return kind() if value is None else value


def _model_in(environ: Environ) -> str:
    parts = _MODEL_PATH.fullmatch(path := path_of(environ).removeprefix("/v2/models/"))
    return parts[1] if parts and parts[3] == "infer" else path


DIALECT = Dialect(
    "open_inference", add_routes, "v2", _error_body, _model_in, health_paths=("/v2/health/live", "/v2/health/ready")
)

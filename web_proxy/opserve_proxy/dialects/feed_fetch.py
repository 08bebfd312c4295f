"""The feed/fetch dialect: POST /<name>/prediction and GET /<name>/metadata."""

from collections.abc import Sequence
from typing import Any

import msgspec
from flask import Blueprint, Response, g, request
from werkzeug.exceptions import MethodNotAllowed

from opserve_client.feed import feed_to_tensors, fetch_to_names
from opserve_client.groups import GroupCall, row_ranges
from opserve_client.routing import Router
from opserve_common.json_text import json_line, json_tensor
from opserve_common.paddle.relay import WEB_SERVICE
from opserve_protos import messages
from opserve_protos.errors import InvalidArgument, ServingError
from opserve_protos.messages import Request
from opserve_protos.metadata import ModelMetadata
from opserve_protos.tensors import byte_size
from opserve_protos.wording import shown
from opserve_proxy.bodies import check_keys, off_loop_if_large, read_object
from opserve_proxy.dialect import Dialect, path_of
from opserve_proxy.dialects import paddle
from opserve_proxy.groups import GroupReply, Member, Reading, takes_groups
from opserve_proxy.replies import json_reply, model_reply
from opserve_proxy.routes import ANY_METHOD, allow_only
from opserve_proxy.upstream import Upstream, quick_deadline

_KEYS = ("feed", "fetch", "parameters", "version", "timings", "priority")
_EXAMPLE = '{"feed": [{"x": [1, 2]}], "fetch": ["y"]}'


class _PlainBody(msgspec.Struct, forbid_unknown_fields=True):
    feed: Any
    fetch: list[str] | str | None = None


_PLAIN_BODY = msgspec.json.Decoder(_PlainBody)


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    @routes.route("/<path:name>/prediction", methods=ANY_METHOD)
    @takes_groups(lambda body, name: _read_plain(body) if upstream.router.is_stackable(name, "") else None)
    async def prediction(name: str) -> Response:
        if members := g.members:
            return await _answer_group(upstream.router, name, members)
        body, request_id = g.body, g.request_id
        try:
            allow_only("POST")
            document, size = await read_object(body, _EXAMPLE, ["feed"])
            if "feed" in document:
                _check_keys(document)
        except (MethodNotAllowed, InvalidArgument):
            await upstream.router.metadata(name, "", quick_deadline())
            raise
        if "feed" not in document:
            return await paddle.answer_without_feed(upstream, name, document, _check_keys)

        async def translate(model: ModelMetadata) -> Request:
            if WEB_SERVICE.serves(model):
                return WEB_SERVICE.request(model, body, request_id)
            inputs = await off_loop_if_large(size, feed_to_tensors, document["feed"], model)
            fetch = fetch_to_names(document.get("fetch"))
            parameters, timings = document.get("parameters") or {}, bool(document.get("timings"))
            priority = 0 if document.get("priority") is None else document["priority"]
            return Request(name, "", inputs, fetch, parameters, request_id, timings=timings, priority=priority)

        response = await upstream.router.predict(name, _version(document.get("version")), translate, g.deadline)
        return await model_reply(response, lambda answer: json_reply(WEB_SERVICE.json_in(answer) or _result(answer)))

    @routes.route("/<path:name>/metadata", methods=ANY_METHOD)
    async def metadata(name: str) -> Response:
        model = await upstream.router.metadata(name, request.args.get("version", ""), quick_deadline())
        allow_only("GET")
        reply = json_reply(vars(model) | {"inputs": [*model.inputs.values()], "outputs": [*model.outputs.values()]})
        reply.headers["X-Model-Version"] = model.version
        return reply


def _read_plain(body: bytes) -> Reading | None:
    """The `fetch` and the feed of a body that has nothing else."""
    try:
        plain = _PLAIN_BODY.decode(body)
        return fetch_to_names(plain.fetch), plain.feed
    except (msgspec.DecodeError, ValueError, RecursionError, InvalidArgument):
        return None


async def _answer_group(router: Router, name: str, members: Sequence[Member]) -> Response:
    feeds, ids = [member.content for member in members], [member.request_id for member in members]
    group = GroupCall(name, "", feeds, ids, members[0].shared, g.deadline)
    reply = GroupReply(content_type="application/json")
    reply.bodies = [None] * len(members)
    try:
        if response := await group.send(router):
            reply.headers.add("X-Model-Version", response.version)
            size = sum(map(byte_size, response.outputs.values()))
            reply.bodies = await off_loop_if_large(size, _result_bodies, response, len(members))
    except ServingError as error:
        reply.bodies = group.errors(error)
    return reply


def _result_bodies(response: messages.Response, members: int) -> list[bytes]:
    if members == 1:
        return [json_line(_result(response))]
    ranges, columns = row_ranges(response, members), []
    for name, array in response.outputs.items():
        # A tensor that JSON takes as it is needs checking only once.
        as_is = json_tensor(name, array) is array
        columns.append([array[rows] if as_is else json_tensor(name, array[rows]) for rows in ranges])
    return [json_line({"result": dict(zip(response.outputs, own, strict=True))}) for own in zip(*columns, strict=True)]


def _check_keys(document: dict[str, Any]) -> None:
    check_keys(document, _KEYS, "the body", _EXAMPLE)
    if not isinstance(document.get("parameters"), dict | None):
        raise InvalidArgument(f"parameters is {shown(document['parameters'])}; expected an object")
    if not isinstance(document.get("timings"), bool | None):
        raise InvalidArgument(f"timings is {shown(document['timings'])}; expected true or false")


def _version(version: Any) -> str:
    if version is not None and (type(version) not in (int, str) or len(str(version)) > 32):
        raise InvalidArgument(f"version is {shown(version)}; expected a whole number")
    return "" if version is None else str(version)


def _result(response: messages.Response) -> dict[str, Any]:
    result = {name: json_tensor(name, array) for name, array in response.outputs.items()}
    extras = {
        "truncated_rows": response.truncated_rows,
        "timings_ms": response.timings_ms,
        "parameters": response.parameters,
    }
    return {"result": result} | {key: value for key, value in extras.items() if value}


DIALECT = Dialect(
    "feed_fetch", add_routes, root="", model_in_head=lambda environ: path_of(environ)[1:].removesuffix("/prediction")
)

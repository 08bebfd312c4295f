"""The routes under /v1."""

import contextlib
import functools
import re
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, TypeVar

from flask import Blueprint, Response, g, request

from opserve_common.json_text import json_line
from opserve_protos import messages
from opserve_protos.errors import ServingError
from opserve_protos.metadata import ModelMetadata
from opserve_protos.wording import shown
from opserve_proxy.bodies import off_loop_if_large, parse_object
from opserve_proxy.dialect import Dialect
from opserve_proxy.dialects.openai.chat import Chat
from opserve_proxy.dialects.openai.completions import Completion
from opserve_proxy.dialects.openai.embeddings import Embedding
from opserve_proxy.dialects.openai.errors import UnknownUrl, error_body
from opserve_proxy.dialects.openai.fields import Fields
from opserve_proxy.dialects.openai.generation import Generation
from opserve_proxy.replies import json_reply, model_reply, streamed_reply
from opserve_proxy.routes import ANY_METHOD, allow_only
from opserve_proxy.upstream import Upstream, quick_deadline

_MODEL_FIELD = re.compile(rb'"model"\s*:\s*"([^"]{0,1024})"')
# Clients put the model's name before their long fields, or after them.
_END_BYTES = 16 * 1024
_Call = TypeVar("_Call")
_Build = Callable[[ModelMetadata, str], messages.Request]
_LONGEST_NAME = 1024


def blueprint(upstream: Upstream) -> Blueprint:
    routes = Blueprint("openai", __name__, url_prefix="/v1")

    @routes.route("/chat/completions", methods=ANY_METHOD)
    async def chat() -> Response:
        return await _generate(*await _read(upstream, Chat, Chat.EXAMPLE))

    @routes.route("/completions", methods=ANY_METHOD)
    async def completions() -> Response:
        return await _generate(*await _read(upstream, Completion, Completion.EXAMPLE))

    @routes.route("/embeddings", methods=ANY_METHOD)
    async def embeddings() -> Response:
        model, call = await _read(upstream, Embedding, Embedding.EXAMPLE)
        return await model_reply(await model.predict(call.request), lambda answer: json_reply(call.reply(answer)))

    @routes.route("/models", methods=ANY_METHOD)
    async def models() -> Response:
        allow_only("GET")
        status = await upstream.router.status(quick_deadline())
        names = dict.fromkeys(model.name for model in status.models if model.state == "ready")
        return json_reply({"object": "list", "data": list(map(_listing, names))})

    @routes.route("/models/<path:target>", methods=ANY_METHOD)
    async def model(target: str) -> Response:
        allow_only("GET")
        return json_reply(_listing((await upstream.router.metadata(target, "", quick_deadline())).name))

    @routes.route("", methods=ANY_METHOD)
    @routes.route("/<path:path>", methods=ANY_METHOD)
    def anything_else(path: str = "") -> Response:
        raise UnknownUrl(
            f"there is nothing at {shown(request.path)}; of OpenAI's API, opserve has /v1/chat/completions, "
            "/v1/completions, /v1/embeddings and /v1/models"
        )

    return routes


class _Model:
    """The model that a request names. A stream outlives Flask's request context, so this copies what it needs."""

    def __init__(self, upstream: Upstream, name: str) -> None:
        self._router, self._name = upstream.router, name
        self._request_id, self._deadline, self._size = g.request_id, g.deadline, len(g.body)

    async def predict(self, build: _Build) -> messages.Response:
        return await self._router.predict(self._name, "", functools.partial(self._translate, build), self._deadline)

    def stream(self, build: _Build) -> AsyncGenerator[messages.Response, None]:
        return self._router.stream(self._name, "", functools.partial(self._translate, build), self._deadline)

    async def _translate(self, build: _Build, model: ModelMetadata) -> messages.Request:
        return await off_loop_if_large(self._size, build, model, self._request_id)


async def _read(upstream: Upstream, kind: Callable[[Fields], _Call], example: str) -> tuple[_Model, _Call]:
    allow_only("POST")
    body = Fields(await off_loop_if_large(len(g.body), parse_object, g.body, example))
    # With no name, the server takes its only model.
    name = body.get("model", "")
    if not isinstance(name, str) or len(name) > _LONGEST_NAME:
        body.refuse("model", "the name of a model, as GET /v1/models lists them")
    # The error handler counts a refusal under this name.
    request.view_args = {"name": name}
    return _Model(upstream, name), await off_loop_if_large(len(g.body), kind, body)


async def _generate(model: _Model, call: Generation) -> Response:
    if call.streams:
        events = _events(model, call)
        version = await anext(events)
        reply = streamed_reply(events, "text/event-stream; charset=utf-8")
        reply.headers["X-Model-Version"] = version.decode()
        return reply
    return await model_reply(await model.predict(call.request), lambda answer: json_reply(call.reply(answer)))


async def _events(model: _Model, call: Generation) -> AsyncGenerator[bytes, None]:
    """Gives the model's version once the first part has come, and then the events.

    Until then a failure is raised, and so becomes a plain HTTP error.
    """
    part = None
    try:
        async with contextlib.aclosing(model.stream(call.request)) as parts:
            async for newest in parts:
                if part is None:
                    yield newest.version.encode()
                part = newest
                if events := _as_events(call.chunks(part)):
                    yield events
    except ServingError as error:
        if part is None:
            raise
        yield _as_events([error_body(error)])
    else:
        assert part
        yield _as_events(call.last_chunks(part)) + b"data: [DONE]\n\n"


def _as_events(documents: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(b"data: " + json_line(document) + b"\n" for document in documents)


def _listing(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "opserve"}


def _model_in(body: bytes) -> str:
    """With no name, a request is for the server's only model."""
    found = _MODEL_FIELD.search(body, 0, _END_BYTES) or _MODEL_FIELD.search(body, max(len(body) - _END_BYTES, 0))
    return found[1].decode(errors="replace") if found else ""


DIALECT = Dialect(blueprint, "v1", error_body, model_in_body=_model_in)

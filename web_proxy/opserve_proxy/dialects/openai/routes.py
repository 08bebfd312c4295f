"""The routes under /v1."""

import contextlib
import re
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, TypeVar

from flask import Blueprint, Response, g, request

from opserve_common.json_text import json_line
from opserve_protos import messages
from opserve_protos.errors import ServingError
from opserve_protos.wording import shown
from opserve_proxy.bodies import off_loop_if_large, parse_object
from opserve_proxy.dialect import Dialect
from opserve_proxy.dialects.openai.chat import Chat
from opserve_proxy.dialects.openai.completions import Completion
from opserve_proxy.dialects.openai.embeddings import Embedding
from opserve_proxy.dialects.openai.errors import UnknownUrl, error_body
from opserve_proxy.dialects.openai.fields import Fields
from opserve_proxy.dialects.openai.generation import Generation
from opserve_proxy.dialects.openai.transcriptions import Transcription, parse_form
from opserve_proxy.replies import StreamedReply, call_model, json_reply, translator
from opserve_proxy.routes import ANY_METHOD, allow_only
from opserve_proxy.upstream import Upstream, quick_deadline

# In JSON, or in a form.
_MODEL_FIELD = re.compile(rb'"model"(?:\s*:\s*"|\r\n\r\n)([^"\r]{0,1024})["\r]')
# Clients put the model's name before their long fields, or after them.
_END_BYTES = 16 * 1024
_Call = TypeVar("_Call")
_EVENTS = "text/event-stream; charset=utf-8"


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    @routes.route("/chat/completions", methods=ANY_METHOD)
    async def chat() -> Response:
        return await _generate(upstream, *await _read(Chat, Chat.EXAMPLE))

    @routes.route("/completions", methods=ANY_METHOD)
    async def completions() -> Response:
        return await _generate(upstream, *await _read(Completion, Completion.EXAMPLE))

    @routes.route("/embeddings", methods=ANY_METHOD)
    async def embeddings() -> Response:
        return await _answer(upstream, *await _read(Embedding, Embedding.EXAMPLE))

    @routes.route("/audio/transcriptions", methods=ANY_METHOD)
    async def transcriptions() -> Response:
        return await _transcribe(upstream, "transcribe")

    @routes.route("/audio/translations", methods=ANY_METHOD)
    async def translations() -> Response:
        return await _transcribe(upstream, "translate")

    @routes.route("/models", methods=ANY_METHOD)
    async def models() -> Response:
        allow_only("GET")
        status = await upstream.router.status(quick_deadline())
        names = dict.fromkeys(model.name for model in status.models if model.state in ("ready", "unloaded"))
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
            "/v1/completions, /v1/embeddings, /v1/audio/transcriptions, /v1/audio/translations and /v1/models"
        )


async def _read(kind: Callable[[Fields], _Call], example: str) -> tuple[str, _Call]:
    allow_only("POST")
    return await _call_in(Fields(await off_loop_if_large(len(g.body), parse_object, g.body, example)), kind)


async def _call_in(body: Fields, kind: Callable[[Fields], _Call]) -> tuple[str, _Call]:
    g.model = body.model()
    return g.model, await off_loop_if_large(len(g.body), kind, body)


async def _answer(upstream: Upstream, name: str, call: Embedding | Generation) -> Response:
    return await call_model(upstream, name, call.request, lambda answer: json_reply(call.reply(answer)))


async def _transcribe(upstream: Upstream, task: str) -> Response:
    allow_only("POST")
    form = Fields(await off_loop_if_large(len(g.body), parse_form, g.body, request.content_type or ""))
    name, call = await _call_in(form, lambda fields: Transcription(task, fields))
    return await call_model(upstream, name, call.request, call.reply)


async def _generate(upstream: Upstream, name: str, call: Generation) -> Response:
    if not call.streams:
        return await _answer(upstream, name, call)
    # The second header keeps nginx from holding chunks back.
    reply = StreamedReply(content_type=_EVENTS, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
    reply.chunks = _events(upstream.router.stream(name, "", translator(call.request), g.deadline), call)
    reply.headers["X-Model-Version"] = (await anext(reply.chunks)).decode()
    return reply


async def _events(parts: AsyncGenerator[messages.Response, None], call: Generation) -> AsyncGenerator[bytes, None]:
    """Gives the model's version once the first part has come, and then the events.

    Until then a failure is raised, and so becomes a plain HTTP error.
    """
    part = None
    try:
        async with contextlib.aclosing(parts):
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


DIALECT = Dialect("openai", add_routes, "v1", error_body, model_in_body=_model_in)

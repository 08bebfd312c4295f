"""What the dialects' views share: a request's translation, and replies in JSON or in chunks."""

from collections.abc import AsyncGenerator, Callable

from flask import Response, g

from opserve_client.routing import Translate
from opserve_common.json_text import json_line
from opserve_protos import messages
from opserve_protos.metadata import ModelMetadata
from opserve_protos.tensors import byte_size
from opserve_proxy.bodies import off_loop_if_large
from opserve_proxy.upstream import Upstream

# It gets the model and the request's id.
Build = Callable[[ModelMetadata, str], messages.Request]
Write = Callable[[messages.Response], Response]


class StreamedReply(Response):
    """The gate sends each chunk as it comes, outside Flask's request context. It closes them if the caller leaves."""

    chunks: AsyncGenerator[bytes, None]


def json_reply(document: object, status: int = 200) -> Response:
    return Response(json_line(document), status, content_type="application/json")


async def model_reply(response: messages.Response, write: Write) -> Response:
    """What `write` makes of a model's answer, with the version that gave it."""
    reply = await off_loop_if_large(sum(map(byte_size, response.outputs.values())), write, response)
    reply.headers["X-Model-Version"] = response.version
    return reply


def translator(build: Build) -> Translate:
    """A stream may call the result outside Flask's request context."""
    size, request_id = len(g.body), g.request_id
    return lambda model: off_loop_if_large(size, build, model, request_id)


async def call_model(upstream: Upstream, name: str, build: Build, write: Write) -> Response:
    return await model_reply(await upstream.router.predict(name, "", translator(build), g.deadline), write)


def encoded_headers(response: Response) -> list[tuple[bytes, bytes]]:
    """As ASGI takes them."""
    return [(name.encode(), value.encode()) for name, value in response.headers]

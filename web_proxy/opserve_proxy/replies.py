"""Replies: JSON, or a stream of chunks."""

from collections.abc import AsyncGenerator, Callable

from flask import Response

from opserve_common.json_text import json_line
from opserve_protos import messages
from opserve_protos.tensors import byte_size
from opserve_proxy.bodies import off_loop_if_large


class StreamedReply(Response):
    """The gate sends each chunk as it comes, outside Flask's request context. It closes them if the caller leaves."""

    chunks: AsyncGenerator[bytes, None]


def streamed_reply(chunks: AsyncGenerator[bytes, None], content_type: str) -> Response:
    # The second header keeps nginx from holding chunks back.
    reply = StreamedReply(content_type=content_type, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
    reply.chunks = chunks
    return reply


def json_reply(document: object, status: int = 200) -> Response:
    return Response(json_line(document), status, content_type="application/json")


async def model_reply(response: messages.Response, write: Callable[[messages.Response], Response]) -> Response:
    """What `write` makes of a model's answer, with the version that gave it."""
    reply = await off_loop_if_large(sum(map(byte_size, response.outputs.values())), write, response)
    reply.headers["X-Model-Version"] = response.version
    return reply

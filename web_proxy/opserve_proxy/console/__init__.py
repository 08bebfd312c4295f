"""The console: its page at /, the page's files, and the two things it needs that no public route gives."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from flask import Blueprint, Response, request
from werkzeug.exceptions import NotFound

from opserve_client.connections import Connection
from opserve_common.examples import example_body
from opserve_protos.errors import DeadlineExceeded, ServingError, Unavailable
from opserve_protos.metadata import ModelStatus
from opserve_proxy.access import open_to_all
from opserve_proxy.replies import json_reply
from opserve_proxy.upstream import Upstream, quick_deadline

# No model's name can start with "v1".
_PREFIX = "/v1/console"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; media-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With these the browser refuses to parse any string as HTML, so a name or an output can only be text.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
# Shorter than the page's own patience, so that the page learns which server is silent.
_PATIENCE_S = 3


@dataclass(frozen=True)
class _Reading:
    """What one server says of itself, or the `error` that came instead."""

    endpoint: str
    ready: bool = False
    models: tuple[ModelStatus, ...] = ()
    metrics: str = ""
    error: str = ""


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    folder = Path(__file__).with_name("static")
    files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in folder.iterdir() if path.suffix in _TYPES}

    @routes.get("/")
    @routes.get(f"{_PREFIX}/static/<file>")
    @open_to_all
    def static_file(file: str = "index.html") -> Response:
        if file not in files:
            raise NotFound
        content, mimetype = files[file]
        return Response(content, headers=_HEADERS, mimetype=mimetype)

    @routes.get(f"{_PREFIX}/status")
    async def status() -> Response:
        readings = await asyncio.gather(*map(_read, upstream.connections))
        if all(reading.error for reading in readings):
            raise Unavailable("; ".join(reading.error for reading in readings))
        return json_reply({"servers": readings, "time": time.time()})

    @routes.get(f"{_PREFIX}/example")
    async def example() -> Response:
        name, version = request.args.get("model", ""), request.args.get("version", "")
        model = await upstream.router.metadata(name, version, quick_deadline())
        return await asyncio.to_thread(lambda: json_reply(example_body(model)))


async def _read(server: Connection) -> _Reading:
    deadline = time.monotonic() + _PATIENCE_S
    try:
        status = await server.status(deadline)
        return _Reading(server.endpoint, status.ready, status.models, await server.metrics(deadline))
    except DeadlineExceeded:
        return _Reading(server.endpoint, error=f"the server at {server.endpoint} gave no answer in {_PATIENCE_S} s")
    except ServingError as failure:
        return _Reading(server.endpoint, error=failure.message)

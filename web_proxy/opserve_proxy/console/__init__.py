"""The console: its page at /, the page's files, and the two things it needs that no public route gives."""

import asyncio
from pathlib import Path

from flask import Blueprint, Response, request
from werkzeug.exceptions import NotFound

from opserve_protos.examples import example_body
from opserve_proxy.access import open_to_all
from opserve_proxy.replies import json_reply
from opserve_proxy.upstream import Upstream, quick_deadline

# No model's name can start with "v1".
_PREFIX = "/v1/console"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With these the browser refuses to parse any string as HTML, so a name or an output can only be text.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def blueprint(upstream: Upstream) -> Blueprint:
    routes = Blueprint("console", __name__)
    folder = Path(__file__).with_name("static")
    files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in folder.iterdir() if path.suffix in _TYPES}

    @routes.get("/", provide_automatic_options=False)
    @routes.get(f"{_PREFIX}/static/<file>", provide_automatic_options=False)
    @open_to_all
    def static_file(file: str = "index.html") -> Response:
        if file not in files:
            raise NotFound
        content, mimetype = files[file]
        return Response(content, headers=_HEADERS, mimetype=mimetype)

    @routes.get(f"{_PREFIX}/status", provide_automatic_options=False)
    async def status() -> Response:
        return json_reply(await upstream.router.status(quick_deadline()))

    @routes.get(f"{_PREFIX}/example", provide_automatic_options=False)
    async def example() -> Response:
        name, version = request.args.get("model", ""), request.args.get("version", "")
        model = await upstream.router.metadata(name, version, quick_deadline())
        return await asyncio.to_thread(lambda: json_reply(example_body(model)))

    return routes

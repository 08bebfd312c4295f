"""Which model a request is for, as far as that shows without parsing it.

The answer decides only whose cap and metrics count the request, never where the request goes.
"""

import functools
import re
from typing import Any

_IN_PATH = re.compile(r"/v2/models/(.+?)(?:/versions/[^/]+)?/infer|/(.+)/prediction|/(.*)", re.DOTALL)
_IN_BODY = re.compile(rb'"model"\s*:\s*"([^"]{0,1024})"')
# Clients put the name before their long fields, or after them.
_END_BYTES = 16 * 1024
_STATUS_PATHS = ("/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/v1/console/status")


def is_health_check(environ: dict[str, Any]) -> bool:
    return environ["REQUEST_METHOD"] != "POST" and environ["PATH_INFO"] in _STATUS_PATHS


def target_in_head(environ: dict[str, Any]) -> str:
    """The name of a model, or else the path, which no name looks like."""
    path: str = environ["PATH_INFO"]
    if environ["REQUEST_METHOD"] != "POST" or path.startswith("/v1/"):
        return path
    if path.startswith("/GeneralModelService/"):
        return str(environ.get("HTTP_X_MODEL", ""))
    return _named_in(path)


@functools.lru_cache(1024)
def _named_in(path: str) -> str:
    found = _IN_PATH.fullmatch(path.encode("latin-1").decode(errors="replace"))
    return found[found.lastindex or 0] if found else path


def target_in_body(environ: dict[str, Any], body: bytes) -> str | None:
    """For OpenAI's routes, which all models share. With no name, they are for the server's only model."""
    if not (body and environ["PATH_INFO"].startswith("/v1/")):
        return None
    found = _IN_BODY.search(body, 0, _END_BYTES) or _IN_BODY.search(body, max(len(body) - _END_BYTES, 0))
    return found[1].decode(errors="replace") if found else ""

"""What a web page may ask of the server, by the origin that it came from.

A browser sends a plain POST from any page without asking first, and we read any body as JSON. So
withholding CORS headers, which only hides the reply, is not enough.
"""

import re
from collections.abc import Collection
from typing import Any

from opserve_protos.errors import PermissionDenied
from opserve_protos.wording import shown
from opserve_proxy.hosts import FIXED_HOST

_EXPOSED = "X-Request-Id, X-Model-Version, Retry-After, Inference-Header-Content-Length"
_ASKED_METHOD = "HTTP_ACCESS_CONTROL_REQUEST_METHOD"
_PREFLIGHT_LASTS_S = "600"


def is_preflight(environ: dict[str, Any]) -> bool:
    return environ["REQUEST_METHOD"] == "OPTIONS" and "HTTP_ORIGIN" in environ and _ASKED_METHOD in environ


class Origins:
    def __init__(self, listed: Collection[str], *, keyed: bool) -> None:
        self.listed = frozenset(listed)
        self._keyed = keyed

    def refusal(self, environ: dict[str, Any], own_pages_only: bool) -> PermissionDenied | None:
        if (origin := environ.get("HTTP_ORIGIN")) is None:
            return None
        if own_pages_only:
            if _is_own(environ) and (self._keyed or FIXED_HOST.fullmatch(environ.get("HTTP_HOST", ""))):
                return None
            return PermissionDenied(f"a page from {shown(origin)} cannot load or unload models; call from a program")
        if environ["REQUEST_METHOD"] in ("GET", "HEAD") or self._allows(origin) or _is_own(environ):
            return None
        return PermissionDenied(f"pages from {shown(origin)} may not call this server; list it with --cors-origin")

    def headers(self, environ: dict[str, Any]) -> dict[str, str]:
        """The CORS headers of a reply. For a server with origins `listed`."""
        headers = {"Vary": "Origin"}
        origin = environ.get("HTTP_ORIGIN")
        if origin is None or not self._allows(origin):
            return headers
        headers["Access-Control-Allow-Origin"] = "*" if "*" in self.listed else origin
        if not is_preflight(environ):
            return headers | {"Access-Control-Expose-Headers": _EXPOSED}
        # Libraries add headers of their own, and none can do harm here.
        asked = re.findall(r"[\w-]+", environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", ""), re.ASCII)
        return headers | {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": ", ".join(asked),
            "Access-Control-Max-Age": _PREFLIGHT_LASTS_S,
        }

    def _allows(self, origin: str) -> bool:
        return origin in self.listed or "*" in self.listed


def _is_own(environ: dict[str, Any]) -> bool:
    """The browser's own word holds behind a reverse proxy too, but it gives that only over HTTPS and on loopback."""
    if site := environ.get("HTTP_SEC_FETCH_SITE"):
        return bool(site == "same-origin")
    return bool(environ["HTTP_ORIGIN"].partition("://")[2] == environ.get("HTTP_HOST"))

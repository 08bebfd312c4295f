"""What a web page may ask of the server, by the origin that it came from and the Host that it calls.

A browser sends a plain POST from any page without asking first, and we read any body as JSON. So
withholding CORS headers, which only hides the reply, is not enough.
"""

import re
from collections.abc import Collection
from typing import Any

from opserve_protos.errors import PermissionDenied
from opserve_protos.wording import shown

_FIXED_HOST = re.compile(r"(localhost\.?|[\d.]+|\[.*\])(:\d*)?", re.IGNORECASE)
_EXPOSED = "X-Request-Id, X-Model-Version, Retry-After, Inference-Header-Content-Length"
_ASKED_METHOD = "HTTP_ACCESS_CONTROL_REQUEST_METHOD"
_PREFLIGHT_LASTS_S = "600"


def is_preflight(environ: dict[str, Any]) -> bool:
    return environ["REQUEST_METHOD"] == "OPTIONS" and "HTTP_ORIGIN" in environ and _ASKED_METHOD in environ


class Hosts:
    """A web page can point its own name at our address (DNS rebinding), and the browser then takes us for its server.

    The browser still sends the page's name as Host, and no page can choose an address or `localhost` as its name.
    """

    def __init__(self, allowed: Collection[str]) -> None:
        """Each of `allowed` is a name, `*.SUFFIX` or `*`, in lower case."""
        self._names = frozenset(allowed)
        self._suffixes = tuple(name[1:] for name in allowed if name.startswith("*"))

    def refusal(self, host: str | None) -> PermissionDenied | None:
        # A browser always sends the header. Some load balancers' health checks do not.
        if not host or _FIXED_HOST.fullmatch(host):
            return None
        name = host.lower().partition(":")[0].removesuffix(".")
        if name in self._names or name.endswith(self._suffixes):
            return None
        return PermissionDenied(
            f"the request's Host is {shown(name)}, which is not a name that this server was given; call it by its "
            "IP address, or list the name with --allowed-host"
        )


class Origins:
    def __init__(self, listed: Collection[str], *, keyed: bool) -> None:
        self.listed = frozenset(listed)
        self._keyed = keyed

    def refusal(self, environ: dict[str, Any], own_pages_only: bool) -> PermissionDenied | None:
        if (origin := environ.get("HTTP_ORIGIN")) is None:
            return None
        if own_pages_only:
            if _is_own(environ) and (self._keyed or _FIXED_HOST.fullmatch(environ.get("HTTP_HOST", ""))):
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

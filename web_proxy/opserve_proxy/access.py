"""Who may call what. With an API key set, every route needs it unless its view says otherwise."""

from collections.abc import Callable
from typing import Any, TypeVar

from flask import request

from opserve_common.api_keys import KeyCheck
from opserve_protos.errors import ServingError
from opserve_proxy.origins import Hosts, Origins, is_preflight
from opserve_proxy.settings import Settings

_View = TypeVar("_View", bound=Callable[..., Any])
_LACKS_KEY = "opserve.lacks_key"


def open_to_all(view: _View) -> _View:
    """Lets callers without the key reach a view. Their bodies are not read. See `has_key`."""
    vars(view)["open_to_all"] = True
    return view


def own_pages_only(view: _View) -> _View:
    """Closes a view to pages from other origins, even those that `cors_origin` lists."""
    vars(view)["own_pages_only"] = True
    return view


def has_key() -> bool:
    """Whether this request has the key, or needs none."""
    return _LACKS_KEY not in request.environ


class Access:
    def __init__(self, settings: Settings) -> None:
        self._key = KeyCheck(settings.api_key) if settings.api_key else None
        self._hosts = Hosts(settings.allowed_host)
        self.origins = Origins(settings.cors_origin, keyed=self._key is not None)

    def is_plain(self, environ: dict[str, Any]) -> bool:
        """Whether a request may reach any view, as most may. It costs next to nothing."""
        return not (
            "HTTP_ORIGIN" in environ or self._hosts.refusal(environ.get("HTTP_HOST")) or self._key_refusal(environ)
        )

    def admit(self, view: Callable[..., Any] | None) -> ServingError | None:
        """Why the current request may not reach `view`, if it may not. A preflight never has the key."""
        if denial := self._hosts.refusal(request.environ.get("HTTP_HOST")):
            return denial
        if denial := self.origins.refusal(request.environ, hasattr(view, "own_pages_only")):
            return denial
        if refusal := self._key_refusal(request.environ):
            request.environ[_LACKS_KEY] = True
        return None if hasattr(view, "open_to_all") or is_preflight(request.environ) else refusal

    def _key_refusal(self, environ: dict[str, Any]) -> ServingError | None:
        return self._key.refusal(environ.get("HTTP_AUTHORIZATION", "")) if self._key else None

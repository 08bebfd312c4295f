"""Who may call what. With keys set, every route needs one unless its view says otherwise."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from flask import request

from opserve_common.api_keys import Keyring
from opserve_protos.callers import ANONYMOUS, Caller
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
    """It finds a caller's team. The servers decide what that team may do, so all proxies share one rate limit."""

    def __init__(self, settings: Settings) -> None:
        self.keyring = Keyring(settings.api_key, has_teams=bool(settings.keys_copy))
        self._keys_copy, self._keys_read = settings.keys_copy, b""
        self.reload_keys()
        self._hosts = Hosts(settings.allowed_host)
        self.origins = Origins(settings.cors_origin, keyed=self.keyring.locked)

    def reload_keys(self) -> bool:
        """Whether they have changed. The launcher replaces its copy whole, and writes it again if it is lost."""
        with contextlib.suppress(OSError):
            if self._keys_copy and (contents := Path(self._keys_copy).read_bytes()) != self._keys_read:
                self._keys_read, self.keyring.teams = contents, json.loads(contents)
                return True
        return False

    def caller(self, environ: dict[str, Any]) -> Caller:
        """A request that `admit` refuses for its key has no team."""
        caller = self.keyring.identify(environ.get("HTTP_AUTHORIZATION", ""))
        return caller if isinstance(caller, Caller) else ANONYMOUS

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
        caller = self.keyring.identify(environ.get("HTTP_AUTHORIZATION", ""))
        return caller if isinstance(caller, ServingError) else None

"""Remembers which view each path leads to. Binding and matching a URL is a third of Flask's time on a request."""

import functools
from typing import Any

from werkzeug.routing import Map


class RememberedRoutes:
    """Only paths that match are kept, and only so many."""

    def __init__(self, url_map: Map) -> None:
        adapter = url_map.bind("opserve")
        self._match = functools.lru_cache(1024)(functools.partial(adapter.match, return_rule=True))

    def adapter(self, path: str, method: str) -> Any:
        """As much of a MapAdapter as Flask needs to dispatch one request."""
        return _Adapter(self._match, path, method)


class _Adapter:
    def __init__(self, match: Any, path: str, method: str) -> None:
        self._match, self._path, self._method = match, path, method

    def match(self, return_rule: bool) -> tuple[Any, dict[str, Any]]:
        rule, arguments = self._match(self._path, self._method)
        return rule, dict(arguments)

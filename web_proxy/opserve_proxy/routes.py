"""How a request finds its view."""

import functools
from typing import Any

from flask import request
from werkzeug.exceptions import MethodNotAllowed, NotFound
from werkzeug.routing import Map, Rule

# A view that checks the method itself can answer 404 for an unknown model, and 405 in its own dialect.
ANY_METHOD = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class RememberedRoutes:
    """Remembers where paths led, since matching one is a third of Flask's time on a request.

    A path that matches nothing leads to the view `fallback`.
    """

    def __init__(self, url_map: Map, fallback: str) -> None:
        [self._fallback] = url_map.iter_rules(fallback)
        adapter = url_map.bind("opserve")
        self._match = functools.lru_cache(1024)(functools.partial(adapter.match, return_rule=True))

    def find(self, path: str, method: str) -> tuple[Rule, dict[str, Any]]:
        """The rule, and its view's arguments. Raises MethodNotAllowed."""
        try:
            rule, arguments = self._match(path, method)
        except NotFound:
            return self._fallback, {}
        return rule, dict(arguments)


def allow_only(method: str) -> None:
    """For a view that is registered for ANY_METHOD."""
    allowed = [method, "HEAD"] if method == "GET" else [method]
    if request.method not in allowed:
        raise MethodNotAllowed(allowed)

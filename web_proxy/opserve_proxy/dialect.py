"""What the proxy needs to know about a wire protocol. A dialect only translates; `factory` has the list of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from flask import Blueprint

from opserve_protos.errors import ServingError
from opserve_proxy.upstream import Upstream

Environ: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Dialect:
    name: str
    # Gets a blueprint of that name, whose rules lie under `root`.
    add_routes: Callable[[Blueprint, Upstream], None]
    # The first segment of its paths. One dialect has "", and answers for the paths that start with a model's name.
    root: str | None = None
    # The body of an error under that root, if it is not opserve's own.
    error_body: Callable[[ServingError], object] | None = None
    # Which model a POST is for, as far as that shows without parsing it. The answer decides only whose cap and
    # metrics count the request. The second is for a dialect whose models share their paths.
    model_in_head: Callable[[Environ], str] | None = None
    model_in_body: Callable[[bytes], str] | None = None
    # These paths are answered even when the proxy is full.
    health_paths: tuple[str, ...] = ()
    # The view for paths that match no rule.
    fallback: str | None = None


def path_of(environ: Environ) -> str:
    path: str = environ["PATH_INFO"]
    return path if path.isascii() else path.encode("latin-1").decode(errors="replace")

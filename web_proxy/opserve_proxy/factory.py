"""Builds the Flask application from the list of dialects."""

from typing import NoReturn

from flask import Blueprint, request

from opserve_protos.errors import NotFound
from opserve_protos.wording import shown
from opserve_proxy import console, health, metrics, openapi
from opserve_proxy.app import App
from opserve_proxy.dialect import Dialect
from opserve_proxy.dialects import feed_fetch, paddle, rerank, simple_server
from opserve_proxy.dialects.open_inference import routes as open_inference
from opserve_proxy.dialects.openai import routes as openai
from opserve_proxy.settings import Settings
from opserve_proxy.upstream import Upstream

_METRICS = Dialect("metrics", metrics.add_routes)
DIALECTS = (
    Dialect("health", health.add_routes, health_paths=("/health/live", "/health/ready")),
    Dialect("console", console.add_routes, health_paths=("/v1/console/status",)),
    Dialect("openapi", openapi.add_routes),
    _METRICS,
    feed_fetch.DIALECT,
    paddle.DIALECT,
    open_inference.DIALECT,
    openai.DIALECT,
    rerank.DIALECT,
    simple_server.DIALECT,
)


def create_app(settings: Settings, upstream: Upstream) -> App:
    elsewhere = Dialect("elsewhere", _nothing_else, root="", fallback="elsewhere.refuse")
    return App(settings, upstream, (_METRICS, elsewhere) if settings.only_metrics else DIALECTS)


def _nothing_else(routes: Blueprint, upstream: Upstream) -> None:
    @routes.route("/<path:path>", build_only=True)
    def refuse() -> NoReturn:
        raise NotFound(f"there is nothing at {shown(request.path)}; this port has only GET /metrics")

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

DIALECTS = (
    Dialect(health.blueprint, health_paths=("/health/live", "/health/ready")),
    Dialect(console.blueprint, health_paths=("/v1/console/status",)),
    Dialect(openapi.blueprint),
    Dialect(metrics.blueprint),
    feed_fetch.DIALECT,
    paddle.DIALECT,
    open_inference.DIALECT,
    openai.DIALECT,
    rerank.DIALECT,
    simple_server.DIALECT,
)


def create_app(settings: Settings, upstream: Upstream) -> App:
    only_metrics = (Dialect(metrics.blueprint), Dialect(_nothing_else, root="", fallback="elsewhere.refuse"))
    return App(settings, upstream, only_metrics if settings.only_metrics else DIALECTS)


def _nothing_else(upstream: Upstream) -> Blueprint:
    routes = Blueprint("elsewhere", __name__)

    @routes.route("/<path:path>", build_only=True, provide_automatic_options=False)
    def refuse() -> NoReturn:
        raise NotFound(f"there is nothing at {shown(request.path)}; this port has only GET /metrics")

    return routes

"""GET /metrics. The servers do the counting, so it does not matter which proxy process is asked."""

import asyncio
from types import SimpleNamespace

from flask import Blueprint, Response
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from opserve_protos.errors import Unavailable
from opserve_proxy.upstream import Upstream, quick_deadline

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    @routes.get("/metrics")
    async def metrics() -> Response:
        servers = upstream.connections
        answers = await asyncio.gather(*(one.metrics(quick_deadline()) for one in servers), return_exceptions=True)
        texts = {one.endpoint: text for one, text in zip(servers, answers, strict=True) if isinstance(text, str)}
        if not texts:
            raise Unavailable(str(answers[0]))
        body = _merged(texts) if len(servers) > 1 else texts[servers[0].endpoint]
        return Response(body, content_type=_CONTENT_TYPE)


def _merged(texts: dict[str, str]) -> bytes:
    """Several servers' metrics, told apart by an `upstream` label."""
    merged: dict[str, Metric] = {}
    for endpoint, text in texts.items():
        for family in text_string_to_metric_families(text):
            into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                into.add_sample(sample.name, sample.labels | {"upstream": endpoint}, sample.value)
    return generate_latest(SimpleNamespace(collect=merged.values))

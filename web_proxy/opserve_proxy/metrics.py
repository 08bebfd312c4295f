"""GET /metrics. The servers do the counting, so it does not matter which proxy process is asked."""

import asyncio

from flask import Blueprint, Response
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from opserve_protos.errors import Unavailable
from opserve_proxy.upstream import Upstream, quick_deadline

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def blueprint(upstream: Upstream) -> Blueprint:
    routes = Blueprint("metrics", __name__)

    @routes.get("/metrics", provide_automatic_options=False)
    async def metrics() -> Response:
        servers = upstream.connections
        answers = await asyncio.gather(*(one.metrics(quick_deadline()) for one in servers), return_exceptions=True)
        texts = {one.endpoint: text for one, text in zip(servers, answers, strict=True) if isinstance(text, str)}
        if not texts:
            raise Unavailable(str(answers[0]))
        body = generate_latest(_Merged(texts)) if len(servers) > 1 else texts[servers[0].endpoint]
        return Response(body, content_type=_CONTENT_TYPE)

    return routes


class _Merged(Collector):
    """Several servers' metrics, told apart by an `upstream` label."""

    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for endpoint, text in self._texts.items():
            for family in text_string_to_metric_families(text):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | {"upstream": endpoint}, sample.value)
        return list(merged.values())

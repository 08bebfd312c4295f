"""GET /openapi.json, built from the models that are loaded when it is asked for."""

import asyncio

from flask import Blueprint, Response

from opserve_proxy.listing import ready_models
from opserve_proxy.openapi.document import document
from opserve_proxy.replies import json_reply
from opserve_proxy.upstream import Upstream


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    @routes.get("/openapi.json")
    async def openapi() -> Response:
        models = await ready_models(upstream)
        # An example can hold a million numbers.
        return await asyncio.to_thread(lambda: json_reply(document(models)))

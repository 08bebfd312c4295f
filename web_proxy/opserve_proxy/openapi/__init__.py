"""GET /openapi.json, built from the models that are loaded when it is asked for."""

import asyncio
import contextlib

from flask import Blueprint, Response

from opserve_protos.errors import NotFound, Unavailable
from opserve_protos.metadata import ModelMetadata
from opserve_proxy.openapi.document import document
from opserve_proxy.replies import json_reply
from opserve_proxy.upstream import Upstream, quick_deadline


def blueprint(upstream: Upstream) -> Blueprint:
    routes = Blueprint("openapi", __name__)

    @routes.get("/openapi.json", provide_automatic_options=False)
    async def openapi() -> Response:
        models = await _ready_models(upstream)
        # An example can hold a million numbers.
        return await asyncio.to_thread(lambda: json_reply(document(models)))

    return routes


async def _ready_models(upstream: Upstream) -> list[ModelMetadata]:
    status, models = await upstream.router.status(quick_deadline()), []
    for name in dict.fromkeys(model.name for model in status.models if model.state == "ready"):
        # It may have gone since.
        with contextlib.suppress(NotFound, Unavailable):
            models.append(await upstream.router.metadata(name, "", quick_deadline()))
    return models

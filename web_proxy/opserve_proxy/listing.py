"""Describes the models that can answer now."""

import contextlib

from opserve_protos.errors import NotFound, Unavailable
from opserve_protos.metadata import ModelMetadata
from opserve_proxy.upstream import Upstream, quick_deadline


async def ready_models(upstream: Upstream) -> list[ModelMetadata]:
    status, models = await upstream.router.status(quick_deadline()), []
    for name in dict.fromkeys(model.name for model in status.models if model.state == "ready"):
        # It may have gone since.
        with contextlib.suppress(NotFound, Unavailable):
            models.append(await upstream.router.metadata(name, "", quick_deadline()))
    return models

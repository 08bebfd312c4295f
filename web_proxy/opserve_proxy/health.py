"""Liveness and readiness."""

from flask import Blueprint, Response

from opserve_protos.callers import CALLER
from opserve_protos.errors import DeadlineExceeded, Unavailable
from opserve_protos.metadata import ServerStatus
from opserve_protos.wording import shown
from opserve_proxy.access import has_key, open_to_all
from opserve_proxy.replies import json_reply
from opserve_proxy.upstream import Upstream, quick_deadline


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    @routes.get("/health/live")
    @open_to_all
    def live() -> Response:
        return json_reply({"live": True})

    @routes.get("/health/ready")
    @open_to_all
    async def ready() -> Response:
        status = await ready_status(upstream)
        return json_reply(status if has_key() else {"ready": True})


async def ready_status(upstream: Upstream) -> ServerStatus:
    """Raises Unavailable. The cause names models and addresses, so only a caller with the key gets it."""
    try:
        status = await upstream.router.status(quick_deadline())
    except (DeadlineExceeded, Unavailable) as failure:
        cause = failure.message
    else:
        if status.ready:
            return status
        causes = [
            f"model {shown(model.name)} {f'failed: {model.error}' if model.error else 'is loading'}"
            for model in status.models
            if model.state != "ready" and not model.optional
        ]
        unseen = ", or waits for another team's model" if CALLER.get().team else ""
        cause = f"not ready: {'; '.join(causes) or f'the server is starting or stopping{unseen}'}"
    raise Unavailable(cause if has_key() else "not ready; ask with the API key for the cause")

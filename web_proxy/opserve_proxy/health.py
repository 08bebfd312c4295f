"""Liveness and readiness."""

from flask import Blueprint, Response

from opserve_protos.errors import DeadlineExceeded, Unavailable
from opserve_protos.wording import shown
from opserve_proxy.replies import json_reply
from opserve_proxy.upstream import Upstream, quick_deadline


def blueprint(upstream: Upstream) -> Blueprint:
    routes = Blueprint("health", __name__)

    @routes.get("/health/live", provide_automatic_options=False)
    def live() -> Response:
        return json_reply({"live": True})

    @routes.get("/health/ready", provide_automatic_options=False)
    async def ready() -> Response:
        try:
            status = await upstream.router.status(quick_deadline())
        except DeadlineExceeded as silence:
            raise Unavailable(silence.message) from None
        if not status.ready:
            causes = [
                f"model {shown(model.name)} {f'failed: {model.error}' if model.error else 'is loading'}"
                for model in status.models
                if model.state != "ready" and not model.optional
            ]
            raise Unavailable(f"not ready: {'; '.join(causes) or 'the server is starting or stopping'}")
        return json_reply(status)

    return routes

"""Standard gRPC health checks. The service's name is empty or ours for the server, or else a model's."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from opserve_protos.errors import NotFound
from opserve_protos.messages import SERVICE
from opserve_protos.wording import shown
from opserve_server.serving.rpc.servicer import Context, Servicer, unary

_HEALTH = "grpc.health.v1.Health"
_SERVER_NAMES = ("", SERVICE)
# For liveness probes: it is serving whatever the state of the models. No model can have this name.
_LIVE = "health/live"
_WATCH_INTERVAL_S = 0.2


class HealthServicer(Servicer):
    reflected_services = (_HEALTH,)
    open_methods = (f"/{_HEALTH}/Check", f"/{_HEALTH}/Watch")

    def services(self) -> dict[str, dict[str, Any]]:
        codec = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        watch = grpc.unary_stream_rpc_method_handler(self.Watch, *codec)
        return {_HEALTH: {"Check": unary(self.Check, HealthCheckRequest), "Watch": watch}}

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        response = self._health(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise NotFound(f"unknown service or model {shown(request.service)}")
        return response

    async def Watch(self, request: HealthCheckRequest, context: Context) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            if (response := self._health(request.service)) != last:
                yield (last := response)
            if self._stopping.is_set():
                return
            await asyncio.sleep(_WATCH_INTERVAL_S)

    def _health(self, service: str) -> HealthCheckResponse:
        if service == _LIVE:
            return HealthCheckResponse(status="SERVING")
        status = self._manager.status()
        states = [model.state for model in status.models if model.name == service]
        if service not in _SERVER_NAMES and not states:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        serving = bool({"ready", "unloaded"} & {*states}) and not self._manager.draining if states else status.ready
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")

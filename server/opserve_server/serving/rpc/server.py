"""Puts the servicers on a gRPC server, behind the keys and TLS."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc
from grpc_reflection.v1alpha import reflection

from opserve_common.logs import log_access
from opserve_protos.callers import (
    ANONYMOUS,
    CALLER,
    FOR_A_TEAM,
    ROUTING_KEY,
    TRACEPARENT,
    TRACESTATE,
    Caller,
    read_routing_key,
)
from opserve_protos.errors import ServingError, Unavailable
from opserve_protos.limits import FLOW_CONTROL, STREAM_PACK_BYTES
from opserve_server.base.addresses import address
from opserve_server.base.config.access import own_tls
from opserve_server.base.config.schema import ServerSettings
from opserve_server.base.errors import StartupError
from opserve_server.serving.callers.teams import STRANGER, Teams
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.rpc.health import HealthServicer
from opserve_server.serving.rpc.inference import InferenceServicer
from opserve_server.serving.rpc.servicer import Servicer, refuse

_MAX_LOGGED_CHARS = 200


class _CallerInterceptor(grpc.aio.ServerInterceptor):
    """Sets CALLER for each call. It refuses one without a key, but for `open_methods`."""

    def __init__(self, teams: Teams, servicers: Sequence[Servicer], *, access_log: bool) -> None:
        self._teams, self._access_log = teams, access_log
        self._open_methods = {method for servicer in servicers for method in servicer.open_methods}
        self._admin_methods = {method for servicer in servicers for method in servicer.admin_methods}

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        try:
            self._admit(details.method, dict(details.invocation_metadata))
        except ServingError as refusal:
            self._log(details.method, refusal.code)
            # gRPC reads no message for a streaming handler until it asks, whatever the method's real kind.
            return grpc.stream_unary_rpc_method_handler(functools.partial(refuse, refusal))
        return await continuation(details)

    def _admit(self, method: str, metadata: Mapping[str, Any]) -> None:
        CALLER.set(ANONYMOUS)
        if FOR_A_TEAM in metadata and not self._teams.in_use:
            raise Unavailable("the server knows no teams, so it cannot enforce their limits; give it --keys-file too")
        if isinstance(caller := self._teams.keyring.identify(metadata.get("authorization", "")), ServingError):
            if method not in self._open_methods:
                raise caller
            caller = STRANGER if self._teams.in_use else ANONYMOUS
        routing_key = read_routing_key(metadata.get(ROUTING_KEY, ""), ROUTING_KEY)
        trace = metadata.get(TRACEPARENT, ""), metadata.get(TRACESTATE, "")
        CALLER.set(Caller(caller.team, caller.key_hash, "", routing_key, *trace))
        if method in self._admin_methods:
            if refusal := self._teams.admin_refusal(method.rpartition("/")[2]):
                raise refusal
            self._log(method, "ALLOWED")

    def _log(self, method: str, outcome: str) -> None:
        if self._access_log:
            log_access(method[:_MAX_LOGGED_CHARS], outcome, CALLER.get().team)


def make_server(
    manager: ModelManager, settings: ServerSettings, stopping: asyncio.Event, dialects: Sequence[type[Servicer]]
) -> grpc.aio.Server:
    """Once `stopping` is set, open streams end, so that they do not hold up the server's stop."""
    options = {
        **FLOW_CONTROL,
        # Otherwise a second server binds a port in use, and silently shares its traffic.
        "grpc.so_reuseport": 0,
        # A stream's message is a little larger than the calls in it.
        "grpc.max_receive_message_length": settings.max_body_size + STREAM_PACK_BYTES,
        # Allows our clients' keepalive pings.
        "grpc.http2.min_ping_interval_without_data_ms": 5000,
    }
    kinds: list[type[Servicer]] = [InferenceServicer, HealthServicer, *dialects]
    servicers = [kind(manager, stopping) for kind in kinds]
    interceptors = [_CallerInterceptor(manager.teams, servicers, access_log=settings.access_log)]
    server = grpc.aio.server(options=list(options.items()), interceptors=interceptors)
    for servicer in servicers:
        for service, handlers in servicer.services().items():
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    services = [service for servicer in servicers for service in servicer.reflected_services]
    reflection.enable_server_reflection([*services, reflection.SERVICE_NAME], server)
    return server


def listen(server: grpc.aio.Server, settings: ServerSettings) -> None:
    public = address(settings.host, settings.grpc_port)
    ca, identity = own_tls(settings)
    try:
        if identity:
            server.add_secure_port(public, grpc.ssl_server_credentials([identity], ca, require_client_auth=bool(ca)))
        else:
            server.add_insecure_port(public)
    except RuntimeError:
        raise StartupError(f"cannot listen for gRPC on {public}") from None


def listen_privately(server: grpc.aio.Server, folder: Path) -> str:
    """Listen on a socket in a `folder` that only this user can enter, and give its endpoint."""
    endpoint = f"unix:{quote(str(folder))}/grpc"
    try:
        server.add_insecure_port(endpoint)
    except RuntimeError:
        raise StartupError(f"cannot make a socket in {folder}; set TMPDIR to a folder with a shorter path") from None
    return endpoint

"""Puts the servicers on a gRPC server."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from opserve_protos.limits import FLOW_CONTROL, STREAM_PACK_BYTES
from opserve_protos.v1 import inference_pb2
from opserve_server.base.addresses import address
from opserve_server.base.config.access import own_tls
from opserve_server.base.config.schema import ServerSettings
from opserve_server.base.errors import StartupError
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.rpc.access import KeyInterceptor
from opserve_server.serving.rpc.dialect import Dialect
from opserve_server.serving.rpc.health import HealthServicer
from opserve_server.serving.rpc.inference import InferenceServicer


def make_server(
    manager: ModelManager, settings: ServerSettings, stopping: asyncio.Event, dialects: Sequence[Dialect]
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
    open_methods = [method for dialect in dialects for method in dialect.open_methods]
    interceptors = [KeyInterceptor(settings.api_key, open_methods)] if settings.api_key else None
    server = grpc.aio.server(options=list(options.items()), interceptors=interceptors)
    # The generated base class is typed for the synchronous server.
    health: Any = HealthServicer(manager, stopping)
    health_pb2_grpc.add_HealthServicer_to_server(health, server)
    server.add_generic_rpc_handlers([InferenceServicer(manager, stopping).handler()])
    files: list[Any] = [inference_pb2.DESCRIPTOR, health_pb2.DESCRIPTOR]
    services = [service.full_name for file in files for service in file.services_by_name.values()]
    for dialect in dialects:
        server.add_generic_rpc_handlers(dialect.handlers(manager, stopping))
        services += dialect.reflected_services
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

"""Checks the API key of each gRPC call."""

import functools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2

from opserve_common.api_keys import KeyCheck
from opserve_server.serving.rpc.common import refuse

_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name


class KeyInterceptor(grpc.aio.ServerInterceptor):
    """Refuses every call without the key, but for health."""

    def __init__(self, key: str, open_methods: Iterable[str]) -> None:
        self._open_methods = {f"/{_HEALTH}/Check", f"/{_HEALTH}/Watch", *open_methods}
        self._key = KeyCheck(key)

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        authorization = next((value for name, value in details.invocation_metadata if name == "authorization"), "")
        if details.method not in self._open_methods and (refusal := self._key.refusal(str(authorization))):
            # gRPC reads no message for a streaming handler until it asks, whatever the method's real kind.
            return grpc.stream_unary_rpc_method_handler(functools.partial(refuse, refusal))
        return await continuation(details)

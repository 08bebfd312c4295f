"""A proxy process never reports a server as down from an earlier attempt."""

import asyncio

import grpc
import pytest

from opserve_protos.errors import Unavailable
from opserve_protos.messages import SERVICE
from opserve_protos.v1 import inference_pb2 as pb
from opserve_proxy.upstream import Upstream
from tests.support.access import proxy_settings
from tests.support.servers import free_port


def test_the_first_call_after_a_server_starts_reaches_it():
    async def ready(*_):
        return pb.ServerStatus(ready=True).SerializeToString()

    async def run():
        address, server = f"127.0.0.1:{free_port()}", grpc.aio.server()
        methods = {"GetStatus": grpc.unary_unary_rpc_method_handler(ready)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        upstream = Upstream(proxy_settings(upstream=address))
        try:
            for _ in range(2):
                with pytest.raises(Unavailable, match=address):
                    await upstream.router.status(None)
            server.add_insecure_port(address)
            await server.start()
            return await upstream.router.status(None)
        finally:
            await upstream.abandon()
            await server.stop(None)

    assert asyncio.run(run()).ready

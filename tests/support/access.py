"""For tests of the proxy's locks."""

import asyncio
from dataclasses import asdict
from unittest import mock

import msgspec

from opserve_proxy.factory import create_app
from opserve_proxy.settings import Settings
from opserve_proxy.upstream import Upstream
from opserve_server.base.config.schema import ProxySettings, ServerSettings
from opserve_server.compat.dialects import DIALECTS
from opserve_server.serving.rpc.server import make_server
from tests.support.servers import request


def proxy_settings(**settings):
    return msgspec.convert(asdict(ProxySettings(**settings)) | {"only_metrics": False}, Settings)


def preflight(server, path, origin):
    headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    return request(server.http, "OPTIONS", path, None, {"Origin": origin, **headers})


def cors_headers(reply):
    return {name.lower(): value for name, value in reply.headers.items() if name.lower().startswith("access-control")}


def every_rule():
    settings = proxy_settings()
    return list(create_app(settings, Upstream(settings)).url_map.iter_rules())


def every_rpc():
    """Each method that `make_server` registers, by either of gRPC's two ways."""
    generic = mock.Mock()
    with mock.patch("grpc.aio.server") as server, mock.patch("grpc.method_handlers_generic_handler", generic):
        make_server(mock.MagicMock(), ServerSettings(), asyncio.Event(), DIALECTS)
    for call in server.return_value.add_generic_rpc_handlers.call_args_list:
        assert set(call.args[0]) == {generic.return_value}, "a handler of another kind hides its methods"
    calls = [*generic.call_args_list, *server.return_value.add_registered_method_handlers.call_args_list]
    return {f"/{call.args[0]}/{method}" for call in calls for method in call.args[1]}

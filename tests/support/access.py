"""For tests of the proxy's locks."""

from dataclasses import asdict

import msgspec

from opserve_proxy.settings import Settings
from opserve_server.base.config.schema import ProxySettings
from tests.support.servers import request


def proxy_settings(**settings):
    return msgspec.convert(asdict(ProxySettings(**settings)) | {"only_metrics": False}, Settings)


def preflight(server, path, origin):
    headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    return request(server.http, "OPTIONS", path, None, {"Origin": origin, **headers})


def cors_headers(reply):
    return {name.lower(): value for name, value in reply.headers.items() if name.lower().startswith("access-control")}

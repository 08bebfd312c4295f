"""Checks the settings that lock the server, so that none is ever half in force."""

import re
from collections.abc import Iterable

from opserve_protos.certificates import read_certificates, read_identity
from opserve_protos.wording import shown
from opserve_server.config.schema import HttpSettings, ProxySettings, ServerSettings
from opserve_server.faults import StartupError

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def check_access(settings: HttpSettings) -> None:
    """Raises StartupError."""
    if isinstance(settings, ServerSettings) and settings.brpc_port is not None:
        for flag, value in (("--api-key", settings.api_key), ("--tls-cert", settings.tls_cert)):
            if value:
                raise StartupError(
                    f"--brpc-port cannot go with {flag}: baidu_std has no key and no TLS here, so that port would "
                    "be open to all. Call over gRPC or HTTP instead"
                )
    if settings.tls_client_ca and not settings.tls_cert:
        raise StartupError("--tls-client-ca needs --tls-cert and --tls-key too")
    try:
        read_identity(settings.tls_cert, settings.tls_key, "--tls-cert", "--tls-key")
        if settings.tls_client_ca:
            read_certificates(settings.tls_client_ca, "--tls-client-ca")
        if isinstance(settings, ProxySettings):
            read_identity(settings.upstream_cert, settings.upstream_key, "--upstream-cert", "--upstream-key")
            if settings.upstream_ca:
                read_certificates(settings.upstream_ca, "--upstream-ca")
    except ValueError as fault:
        raise StartupError(str(fault)) from None


def read_origins(values: Iterable[str], where: str) -> tuple[str, ...]:
    """Origins as browsers spell them. A value may list several."""
    return tuple(_origin(text, where) for value in values for text in value.replace(",", " ").split())


def _origin(text: str, where: str) -> str:
    if text == "*":
        return text
    if not (parts := re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?/?", text.lower())):
        raise StartupError(f"{where} is {shown(text)}; expected an origin, such as https://example.com:8443, or *")
    scheme, host, port = parts.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"

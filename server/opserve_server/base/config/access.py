"""Checks the settings that lock the server, so that none is ever half in force."""

import base64
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from opserve_protos.certificates import Identity, read_tls
from opserve_protos.wording import shown
from opserve_server.base.addresses import is_loopback, numeric_host
from opserve_server.base.config.keys_file import read_teams
from opserve_server.base.config.schema import HttpSettings, ProxySettings, dialect_ports, flag_name
from opserve_server.base.errors import StartupError, explaining

_Settings = TypeVar("_Settings", bound=HttpSettings)

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# In DER: the field that opens a certificate, and the identifiers of RSA, P-256 and P-384.
_VERSION_3 = bytes.fromhex("a003020102")
_KEY_KINDS = [bytes.fromhex(oid) for oid in ("06092a864886f70d010101", "06082a8648ce3d030107", "06052b81040022")]


def check_access(settings: HttpSettings) -> None:
    """Raises StartupError."""
    for key, _, wire in dialect_ports(settings):
        for lock in ("api_key", "keys_file", "tls_cert"):
            if getattr(settings, lock):
                raise StartupError(
                    f"{flag_name(key)} cannot go with {flag_name(lock)}: {wire} has no key and no TLS here, so "
                    "that port would be open to all. Call over gRPC or HTTP instead"
                )
    if settings.keys_file:
        read_teams(Path(settings.keys_file))
        if getattr(settings, "remote_admin", False):
            raise StartupError("--remote-admin cannot go with --keys-file; give `admin: true` to a team instead")
    if settings.tls_client_ca and not settings.tls_cert:
        raise StartupError("--tls-client-ca needs --tls-cert and --tls-key too")
    with explaining("", catch=ValueError):
        if identity := own_tls(settings)[1]:
            _check_servable(identity[1], f"--tls-cert: {settings.tls_cert}")
        if isinstance(settings, ProxySettings):
            files = settings.upstream_ca, settings.upstream_cert, settings.upstream_key
            read_tls(*files, "--upstream-ca", "--upstream-cert", "--upstream-key")


def own_tls(settings: HttpSettings) -> tuple[bytes | None, Identity | None]:
    files = settings.tls_client_ca, settings.tls_cert, settings.tls_key
    return read_tls(*files, "--tls-client-ca", "--tls-cert", "--tls-key")


def ready_to_listen(settings: _Settings) -> _Settings:
    """`settings` with `host` as an address, and the name that it had among the allowed ones. Raises StartupError."""
    host = numeric_host(settings.host)
    if not (is_loopback(host) or settings.api_key or settings.keys_file or settings.tls_client_ca or settings.no_auth):
        raise StartupError(
            f"--host {settings.host} is not loopback and there is no key, so whoever can reach this machine could call "
            "the server. Set OPSERVE_API_KEY or --keys-file, or give --no-auth if something else keeps strangers out"
        )
    return replace(settings, host=host, allowed_host=(*settings.allowed_host, settings.host.lower().removesuffix(".")))


def _check_servable(chain: bytes, name: str) -> None:
    """OpenSSL takes certificates on which granian would panic, or gRPC fail every handshake."""
    own = base64.b64decode(chain.partition(b"-----BEGIN CERTIFICATE-----")[2].partition(b"-----")[0])
    if _VERSION_3 not in own[:16]:
        raise ValueError(f"{name} is a version 1 certificate; make one with a subjectAltName")
    if not any(kind in own for kind in _KEY_KINDS):
        raise ValueError(f"{name} has a kind of key that cannot be served; use RSA, or ECDSA on P-256 or P-384")


def read_host_names(values: Iterable[str], where: str) -> tuple[str, ...]:
    """Names as they are compared with a Host header. A value may list several."""
    names = [text for value in values for text in value.replace(",", " ").split()]
    for name in names:
        if not re.fullmatch(r"\*|(\*\.)?[\w-]+(\.[\w-]+)*\.?", name, re.ASCII):
            raise StartupError(
                f"{where} is {shown(name)}; expected a name with no scheme or port, such as models.example.com, "
                "*.example.com or *"
            )
    return tuple(name.lower().removesuffix(".") for name in names)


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

"""Opens channels, with TLS and the API key, and turns gRPC's failures into typed errors."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import grpc

from opserve_protos import errors
from opserve_protos.callers import read_api_key
from opserve_protos.certificates import File, read_tls
from opserve_protos.limits import FLOW_CONTROL

_CHANNEL_OPTIONS: dict[str, Any] = {
    **FLOW_CONTROL,
    # Otherwise an http_proxy variable captures even 127.0.0.1.
    "grpc.enable_http_proxy": 0,
    # The server bounds messages in both directions.
    "grpc.max_receive_message_length": -1,
    # gRPC's own back-off grows to two minutes, long after a server is back.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Otherwise a new client inherits the back-off of another to the same address.
    "grpc.use_local_subchannel_pool": 1,
    # Notices a server that vanished without closing the connection.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
}

# A server that refuses a caller in the handshake says no more than this.
_HUNG_UP = r"failed to connect.*(Socket closed|Connection reset|Broken pipe|End of TCP)"
# What gRPC's words mean, without TLS and with it.
_CAUSES = {
    False: {
        "http1.x server": "that is the HTTP port",
        _HUNG_UP: "it hung up, as it does if it takes only TLS, or if that is the HTTP port",
    },
    True: {
        "certificate has expired|not yet valid": "its certificate is out of date",
        "CERTIFICATE_VERIFY_FAILED": "its certificate is not signed by a CA that this caller trusts",
        "Hostname Verification|not in peer certificate": "its certificate is for another name",
        "WRONG_VERSION_NUMBER": "it does not speak TLS",
        "NO_APPLICATION_PROTOCOL": "that is the HTTP port",
        f"{_HUNG_UP}|_ALERT_": "it hung up, as it does if it wants a client certificate from a CA that it trusts",
    },
}


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. `ca` signed the server's certificate; by default, a public CA did.

    `cert` and `key` are the caller's own, for a server that asks for them.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None


class Dialer:
    def __init__(self, options: Mapping[str, Any], api_key: str | None, tls: Tls | None) -> None:
        """Reads the files now. Raises ValueError."""
        if not isinstance(tls, Tls | None):
            raise ValueError(f"tls is a {type(tls).__name__}; expected Tls(ca, cert, key), or None")
        self._options = _CHANNEL_OPTIONS | dict(options)
        self.tls, self._credentials = tls, None
        if tls is not None:
            ca, identity = read_tls(tls.ca, tls.cert, tls.key, "Tls.ca", "Tls.cert", "Tls.key")
            self._credentials = grpc.ssl_channel_credentials(ca, *identity or ())
        try:
            key = () if api_key is None else (("authorization", f"Bearer {read_api_key(api_key)}"),)
        except ValueError as fault:
            raise ValueError(f"api_key {fault}") from None
        self.metadata: tuple[tuple[str, str], ...] = key

    def with_metadata(self, *metadata: tuple[str, str]) -> Self:
        """One that sends this in place of the key."""
        other = copy.copy(self)
        other.metadata = metadata
        return other

    def open(self, api: Any, target: str, authority: str | None = None) -> Any:
        """A channel of `api`, which is `grpc` or `grpc.aio`. TLS verifies `authority` in place of `target`."""
        options = [*self._options.items(), *([("grpc.default_authority", authority)] if authority else [])]
        if self._credentials is None:
            return api.insecure_channel(target, options)
        return api.secure_channel(target, self._credentials, options)


def error_from_rpc(failure: Any, endpoint: str, *, secure: bool) -> errors.ServingError:
    trailers = dict(tuple(failure.trailing_metadata() or ()))
    status, details = failure.code(), failure.details() or ""
    if code := trailers.get(errors.CODE_TRAILER):
        request_id, reason = (trailers.get(key, "") for key in (errors.REQUEST_ID_TRAILER, errors.REASON_TRAILER))
        return errors.error_from_code(code, details, request_id, reason)
    # With no trailer, the failure is gRPC's own.
    if status is grpc.StatusCode.DEADLINE_EXCEEDED:
        return deadline_passed(endpoint)
    if status is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return errors.TooLarge(details)
    if status is grpc.StatusCode.UNIMPLEMENTED:
        return errors.Unimplemented(f"{endpoint} is not an opserve gRPC port: {details}")
    hint = next((f"{cause}: " for sign, cause in _CAUSES[secure].items() if re.search(sign, details)), "")
    return errors.Unavailable(f"cannot reach the opserve gRPC server at {endpoint}: {hint}{details}")


def deadline_passed(endpoint: str) -> errors.DeadlineExceeded:
    return errors.DeadlineExceeded(f"the request's timeout passed before {endpoint} answered")

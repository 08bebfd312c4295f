"""How channels are opened: their options, TLS, and the API key."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import grpc

from opserve_client.transport import CHANNEL_OPTIONS
from opserve_common.api_keys import read_api_key
from opserve_common.certificates import File, read_certificates, read_identity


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
        self._options = CHANNEL_OPTIONS | dict(options)
        self._credentials = None if tls is None else _credentials(tls)
        self.tls = tls
        try:
            self.metadata = None if api_key is None else (("authorization", f"Bearer {read_api_key(api_key)}"),)
        except ValueError as fault:
            raise ValueError(f"api_key {fault}") from None

    def open(self, api: Any, target: str, authority: str | None = None) -> Any:
        """A channel of `api`, which is `grpc` or `grpc.aio`. TLS verifies `authority` in place of `target`."""
        options = [*self._options.items(), *([("grpc.default_authority", authority)] if authority else [])]
        if self._credentials is None:
            return api.insecure_channel(target, options)
        return api.secure_channel(target, self._credentials, options)


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    ca = None if tls.ca is None else read_certificates(tls.ca, "Tls.ca")
    key, chain = read_identity(tls.cert, tls.key, "Tls.cert", "Tls.key") or (None, None)
    return grpc.ssl_channel_credentials(ca, key, chain)

"""The proxy's settings. The launcher checks them, and passes them in a variable."""

import os
from dataclasses import dataclass, field
from typing import Self

import msgspec


@dataclass(frozen=True)
class Settings:
    upstream: str
    max_body_size: int
    upload_timeout_s: float
    max_in_flight: int
    log_format: str
    log_level: str
    api_key: str | None = field(repr=False)
    tls_cert: str | None
    tls_key: str | None
    tls_client_ca: str | None
    allowed_host: tuple[str, ...]
    cors_origin: tuple[str, ...]
    upstream_tls: bool
    upstream_ca: str | None
    upstream_cert: str | None
    upstream_key: str | None
    only_metrics: bool
    access_log: bool
    # A JSON file with each hash's team, which the launcher keeps up to date with the keys file.
    keys_copy: str | None = None

    @classmethod
    def from_environment(cls) -> Self:
        return msgspec.json.decode(os.environ["_OPSERVE_PROXY_SETTINGS"], type=cls)

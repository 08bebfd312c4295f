"""The proxy's settings. The launcher checks them, and passes them in a variable."""

import os
from dataclasses import dataclass
from typing import Self

import msgspec


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    upstream: str
    max_body_size: int
    upload_timeout_s: float
    proxy_processes: int
    log_format: str
    log_level: str

    @classmethod
    def from_environment(cls) -> Self:
        return msgspec.json.decode(os.environ["_OPSERVE_PROXY_SETTINGS"], type=cls)

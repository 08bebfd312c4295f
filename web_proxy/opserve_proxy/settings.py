"""The proxy's settings. The launcher checks them, and passes them in a variable."""

import json
import os
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    upstream: str
    max_body_size: int
    upload_timeout_s: float

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ["_OPSERVE_PROXY_SETTINGS"]))

"""Hugging Face repositories, as a model format."""

import re
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

from opserve_server.base.config.formats import ModelFormat
from opserve_server.base.locations import HubLocation
from opserve_server.convert import hub

_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin")
_NO_NETWORK = "To try opserve with no network, run: opserve serve --model builtin:example"


class HuggingFaceFormat(ModelFormat):
    def download(self, remote: HubLocation, choose: Callable[[Collection[str]], list[str]]) -> Path:
        return hub.download(remote, choose, _NO_NETWORK)

    def advice(self, names: Collection[str], location: str) -> str:
        if any(map(_WEIGHTS.fullmatch, names)):
            return f"export its Hugging Face weights with `opserve convert {shlex.quote(location)} OUT`, and serve OUT"
        return ""

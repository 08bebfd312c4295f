"""How a model's or tokenizer's location is spelt: a path, a bucket's URL, hf:OWNER/REPO or builtin:NAME."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError

BUILTIN_DIR = Path(__file__).parents[1] / "builtin"


@dataclass(frozen=True)
class HubLocation:
    repository: str
    revision: str | None
    file: str | None

    def __str__(self) -> str:
        return f"hf:{self.repository}" + (f"@{self.revision}" if self.revision else "")


def hub_location(location: str) -> HubLocation | None:
    if not location.startswith("hf:"):
        return None
    match = re.fullmatch(r"hf:([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.+)|/?)", location)
    if not match:
        raise StartupError(f"{shown(location)} is not of the form hf:OWNER/REPO[@REVISION][/FILE]")
    return HubLocation(*match.groups())


def storage_url(location: str) -> str | None:
    """`location` with no slash at its end, if it is in object storage."""
    scheme, _, path = location.partition("://")
    if not path or (scheme := scheme.lower()) not in ("s3", "gs", "az"):
        return None
    bucket, *parts = path.rstrip("/").split("/")
    if not re.fullmatch(r"[\w$][\w.-]*", bucket) or "?" in path or {"", ".", ".."} & set(parts):
        # It is not shown, since it may hold a password or a signature.
        raise StartupError(
            f"a location in object storage has the form {scheme}://BUCKET/PATH, with no user, query or empty, . or .. "
            "part; credentials and endpoints go in environment variables"
        )
    return f"{scheme}://{path.rstrip('/')}"


def anchored(location: str, base_dir: Path) -> str:
    """`location` as it reads from anywhere: an hf: name, a URL, or an absolute path."""
    if url := storage_url(location):
        return url
    if hub_location(location):
        return location
    if location.startswith("builtin:"):
        models = {f"builtin:{path.parent.name}": path.parent for path in BUILTIN_DIR.glob("*/model.onnx")}
        if location not in models:
            raise StartupError(f"there is no {shown(location)}; the built-in models are {listed(models)}")
        return str(models[location])
    # Not resolved: a symlink's name is the one that the user gave, and its target may change.
    return os.path.normpath(base_dir / Path(location).expanduser())


def default_name(location: str) -> str:
    if hub := hub_location(location):
        return hub.repository.split("/")[1]
    name = Path(anchored(location, Path.cwd())).name
    return name[: -len(".onnx")] if name.lower().endswith(".onnx") else name

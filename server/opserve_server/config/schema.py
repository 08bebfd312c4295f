"""The one configuration schema. Every format, flag and variable ends up in these classes."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from msgspec import Meta

from opserve_protos.limits import MAX_MESSAGE_BYTES

FORMAT = 1
RESERVED_NAMES = ("v1", "v2", "health", "metrics", "stats", "GeneralModelService")

Count: TypeAlias = Annotated[int, Meta(ge=1)]
Port: TypeAlias = Annotated[int, Meta(ge=0, le=65535)]
Seconds: TypeAlias = Annotated[float, Meta(gt=0, le=1e6)]
Shape: TypeAlias = tuple[Annotated[int, Meta(ge=-1)], ...]

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _byte_size(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("expected a number of bytes, such as 1048576, 64MiB or 2GB")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def _device(value: object) -> str:
    device = str(value).strip().lower()
    if not re.fullmatch(r"cpu|auto|gpu(:\d+)?", device):
        raise ValueError("expected cpu, gpu, gpu:N or auto")
    return device


def _flag(default: Any, metavar: str, help: str, **metadata: Any) -> Any:
    """A setting that is also a flag and a variable. `read` reads a value; `path` makes it a location."""
    return field(default=default, metadata={"metavar": metavar, "help": help, **metadata})


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str = _flag("127.0.0.1", "ADDRESS", "Address to listen on.")
    port: Port = _flag(9292, "PORT", "HTTP port; 0 picks a free one.")
    max_body_size: Annotated[int, Meta(ge=1, le=MAX_MESSAGE_BYTES)] = _flag(
        64 * 2**20, "BYTES", "Largest request, such as 1048576 or 64MiB.", read=_byte_size
    )
    upload_timeout_s: Seconds = _flag(10.0, "SECONDS", "How long an HTTP upload may stall.")


@dataclass(frozen=True, kw_only=True)
class ProxySettings(HttpSettings):
    upstream: str = _flag("127.0.0.1:9293", "HOST:PORT[,HOST:PORT]", "The gRPC servers to call.")


@dataclass(frozen=True, kw_only=True)
class ServerSettings(HttpSettings):
    grpc_port: Port = _flag(9293, "PORT", "gRPC port; 0 picks a free one.")
    no_proxy: bool = _flag(False, "", "Run the gRPC half alone.")
    thread: Count | None = _flag(None, "N", "CPU threads for inference, over all models.  [default: the cores granted]")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What can be set for one model, or for all of them under `server:`."""

    device: str = _flag("cpu", "cpu|gpu|gpu:N|auto", "Where models run.", read=_device)
    tokenizer: str | None = _flag(
        None,
        "PATH|hf:OWNER/REPO",
        "A tokenizer.json, a WordPiece vocab.txt, or a folder with one.  [default: the one beside the model]",
        path=True,
    )
    max_length: Count | None = _flag(None, "TOKENS", "Where text is cut.  [default: the model's limit]")


@dataclass(frozen=True, kw_only=True)
class TensorConfig:
    """What a configuration says about one of an ONNX file's inputs or outputs."""

    alias: str | None = None
    dtype: str | None = None
    shape: Shape | None = None
    batch_axis: bool | None = None
    check_ids: bool = True


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    op: str
    name: str | None = None
    # None is the step before.
    after: tuple[str, ...] | None = None
    rename: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict, metadata={"rest": True})


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelSettings):
    name: str
    # Relative paths, and the modules of users' ops, are looked for here.
    base_dir: Path
    source: str | None = None
    optional: bool = False
    inputs: dict[str, TensorConfig] = field(default_factory=dict)
    outputs: dict[str, TensorConfig] = field(default_factory=dict)
    pipeline: tuple[StepConfig, ...] | None = None


@dataclass(frozen=True)
class Config:
    server: ServerSettings
    models: tuple[ModelConfig, ...]

"""What the server and a worker say to each other."""

from dataclasses import dataclass
from typing import TypeAlias

from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError
from opserve_protos.messages import Request
from opserve_protos.metadata import Step, TensorSpec
from opserve_server.config.schema import ModelConfig

Outcome: TypeAlias = dict[str, Array] | ServingError


@dataclass(frozen=True)
class Load:
    """The server's first message. The worker answers Loaded or LoadFailed."""

    model: ModelConfig
    version: str
    threads: int


@dataclass(frozen=True)
class Loaded:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    undeclared_outputs: bool
    pipeline: tuple[Step, ...]
    device: str
    idempotent: bool


@dataclass(frozen=True)
class LoadFailed:
    cause: str


@dataclass(slots=True)
class Run:
    """A bundle of requests. At most `Load.threads` bundles are unanswered at a time."""

    bundle_id: int
    requests: list[Request]


@dataclass(slots=True)
class Done:
    bundle_id: int
    outcomes: list[Outcome]

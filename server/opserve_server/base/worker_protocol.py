"""What the server and a worker say to each other.

A worker has one lane for each of its threads, and a lane holds one batch of requests at a time. If an op
has slots, there is a lane for each slot instead, which holds one request.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError, TooLarge
from opserve_protos.messages import Request
from opserve_protos.metadata import Step, TensorSpec
from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.storage import Stamp


class Outputs(dict[str, Array]):
    """A request's tensors by name, and the rows whose text was cut to make them."""

    truncated_rows: tuple[int, ...] = ()


Outcome: TypeAlias = Outputs | ServingError

# The exit status of a worker that had no memory left to read a batch or to answer it.
EXIT_OUT_OF_MEMORY = 12
# That of a worker whose op raised DeviceLost.
EXIT_DEVICE_LOST = 13


class OutOfMemory(TooLarge):
    """The worker's memory ran out, perhaps through another request's doing. The message says where."""


@dataclass(frozen=True)
class Load:
    """The server's first message. The worker answers Loaded or LoadFailed."""

    model: ModelConfig
    threads: int
    log_format: str
    log_level: str
    private_dir: Path
    # Whether an earlier worker has filled `private_dir`.
    copied: bool = False


@dataclass(frozen=True)
class Read:
    """While loading, the worker is about to read this path from storage."""

    path: Path
    stamp: Stamp


@dataclass(frozen=True)
class Loaded:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    undeclared_outputs: bool
    pipeline: tuple[Step, ...]
    device: str
    idempotent: bool
    memory_bytes: int
    precision: str
    merges_callers: bool
    batching: str
    streams: bool
    slots: int
    cache: str


@dataclass(frozen=True)
class LoadFailed:
    cause: str


@dataclass(slots=True)
class Run:
    lane: int
    requests: list[Request]
    # Whether cores are to spare, so that each run may use them all.
    wide: bool
    # On the server's clock, as the requests' deadlines are.
    sent_at: float


@dataclass(slots=True)
class Progress:
    """The lane's request has taken a step. If it streams, `part` may hold what the step gave."""

    lane: int
    part: Outputs | None = None


@dataclass(slots=True)
class Pause:
    """Hold back the lane's next part, or stop doing so."""

    lane: int
    on: bool


@dataclass(slots=True)
class Done:
    lane: int
    outcomes: list[Outcome]
    step_seconds: list[float]
    # The rows in each run of a model.
    batch_rows: list[int]


@dataclass(slots=True)
class Stop:
    """End the lane's batch as soon as possible. The worker sends this back, to show that it can still hear."""

    lane: int

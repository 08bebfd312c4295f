"""What the server and a worker say to each other.

A worker has numbered slots, and each runs one batch of requests at a time. Requests and replies travel as the
serialized PredictRequest and PredictResponse messages of the public service, so the server never decodes a tensor.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from opserve_protos.callers import ANONYMOUS, Caller
from opserve_protos.errors import ServingError, TooLarge
from opserve_protos.messages import SequenceId
from opserve_protos.metadata import ModelMetadata
from opserve_protos.tensors import WireBuffers
from opserve_server.base.config.formats import Formats
from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.op_metrics import Declared, Reading
from opserve_server.base.storage import Stamp

# The exit status of a worker that had no memory left to read a batch or to answer it.
EXIT_OUT_OF_MEMORY = 12
# The exit status of a worker whose op raised DeviceLost.
EXIT_DEVICE_LOST = 13
# All that the server and the shared worker's process itself say to each other.
TENANT_NUMBER = struct.Struct("<Q")


class OutOfMemory(TooLarge):
    """The worker's memory ran out, perhaps because of another request. The message says where."""


@dataclass(frozen=True)
class Capacity:
    """How much work a worker takes at once."""

    # How many batches it runs side by side.
    slots: int
    # The most cores that they keep busy. Each takes one until this is reached, and the rest share those.
    cores: int
    # Whether a batch may hold more than one request. If so, one more batch may wait in the worker for a free slot.
    batches: bool
    # The least of the limits on rows that its ops have of their own, or 0.
    max_rows: int = 0

    def cores_for(self, running: int) -> int:
        return min(running, self.cores)

    def free_slots(self, running: int, idle_cores: int) -> int:
        """A worker that runs nothing may always start one batch, so that no model can starve another."""
        if self.cores_for(running) + idle_cores >= self.cores:
            return self.slots - running
        return idle_cores if running else max(idle_cores, 1)


@dataclass(frozen=True)
class Load:
    """The server's first message. The worker answers Loaded, NeedsOwnProcess or a StartupError."""

    model: ModelConfig
    version: str
    threads: int
    max_request_bytes: int
    log_format: str
    log_level: str
    private_dir: Path
    formats: Formats
    # Whether an earlier worker has filled `private_dir`.
    copied: bool = False
    # Under a memory budget: how much of it one worker can have, and whether this one may never be evicted.
    budget_bytes: int | None = None
    pinned: bool = False
    # Whether to try it in the shared worker.
    shared: bool = False


@dataclass(frozen=True)
class Read:
    """While loading, the worker is about to read this path from storage."""

    path: Path
    stamp: Stamp


@dataclass(frozen=True)
class Loaded:
    metadata: ModelMetadata
    capacity: Capacity
    # The metrics that its ops report. If there are any, this message and each Progress and Done has their values.
    metrics: tuple[Declared, ...] = ()
    reading: Reading | None = None


@dataclass(frozen=True)
class NeedsOwnProcess:
    """The shared worker declines the model, whose files take at least this much."""

    files_bytes: int


class Call(NamedTuple):
    """A request, and what only the server knows about it."""

    # A serialized PredictRequest without its tensors' data, and then the data of each.
    request: WireBuffers
    request_id: str
    # Not a deadline, since a worker on another machine has another clock.
    timeout_s: float | None
    queued_s: float
    # Whether the caller takes its answer in parts.
    stream: bool
    # With nothing of its key. None if it has no team and no trace.
    caller: Caller | None = None


@dataclass(slots=True)
class Run:
    slot: int
    calls: list[Call]
    # Whether cores are to spare, so that each run of a model may use them all.
    wide: bool


@dataclass(slots=True)
class Progress:
    """The slot's batch has taken a step. If its caller streams, `part` may hold what the step gave."""

    slot: int
    part: WireBuffers | None = None
    reading: Reading | None = None


@dataclass(slots=True)
class Pause:
    """Hold back the slot's next part, or stop doing so."""

    slot: int
    on: bool


@dataclass(slots=True)
class Done:
    slot: int
    # For each call, a serialized PredictResponse or an error. A stream that has nothing more to say has no buffers.
    replies: list[WireBuffers | ServingError]
    step_seconds: list[float]
    # The rows in each run of a model.
    batch_rows: list[int]
    reading: Reading | None = None


@dataclass(slots=True)
class Forget:
    """Drop the state of a sequence. None of its steps is running."""

    sequence_id: SequenceId


@dataclass(slots=True)
class Stop:
    """End the slot's batch as soon as possible. The worker sends this back, to show that it can still hear."""

    slot: int


@dataclass(slots=True)
class Ask:
    """An op calls another model, for its answer whole or in parts, or only to learn whether it is ready."""

    number: int
    kind: Literal["whole", "parts", "ready"]
    # As in Call.
    request: WireBuffers
    timeout_s: float | None
    # Whom the op is working for.
    caller: Caller = ANONYMOUS
    # Whether it is a step of a sequence, which must not be sent twice.
    is_step: bool = False


@dataclass(slots=True)
class Answer:
    number: int
    # A serialized PredictResponse, an error, or None if there is no more to say.
    part: WireBuffers | ServingError | None
    # Whether the server waits for a Pull, and then goes on.
    more: bool = False


@dataclass(slots=True)
class Pull:
    """The op wants the next part of an answer, or no more of it."""

    number: int
    more: bool

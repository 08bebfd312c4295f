"""One request to a model.py, and the sender through which the model answers it."""

import queue
import time
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from opserve_protos.errors import Internal
from opserve_protos.tensors import byte_size
from opserve_server.compat.triton.ops.python_backend.messages import TritonModelException, as_outcome
from opserve_server.compat.triton.ops.python_backend.utils_module import COMPLETE_FINAL
from opserve_server.ops.interface import Context, Reply, Tensors


@dataclass(eq=False)
class Job:
    """One request. The model's threads put its responses here, and the pipeline's thread takes them."""

    inputs: Tensors
    ctx: Context
    wanted: Collection[str]
    # The number of the instance that runs it. A step of a sequence has one from the start, and a slot in its batches.
    instance: int | None = None
    slot: int = 0
    # Each is tensors, a failure or nothing, and whether it is the last.
    responses: queue.SimpleQueue[tuple[Reply | BaseException | None, bool]] = field(default_factory=queue.SimpleQueue)
    sent_bytes: int = 0
    taken_bytes: int = 0
    started: bool = False
    # Whether the model has said its last, and whether the pipeline has stopped listening.
    ended: bool = False
    abandoned: bool = False

    @property
    def cancelled(self) -> bool:
        late = self.ctx.deadline is not None and self.ctx.deadline < time.monotonic()
        return self.abandoned or self.ctx.cancelled or late

    @property
    def sequence_team(self) -> str:
        """The team whose sequence it is a step of, or "". Two teams may use one id."""
        return self.ctx.team if self.ctx.sequence else ""

    def end(self, outcome: Reply | BaseException | None = None) -> None:
        if not self.ended:
            self.ended = True
            self.responses.put((outcome, True))


class InferenceResponseSender:
    def __init__(self, job: Job, max_unread_bytes: int, on_send: Callable[[], None]) -> None:
        self._job, self._max_unread_bytes, self._on_send, self._closed = job, max_unread_bytes, on_send, False
        # As in Triton, a model that lets go of the sender has ended its answer.
        self.release = weakref.finalize(self, job.end)

    def send(self, response: object = None, flags: int = 0) -> None:
        if self._closed or (response is None and not flags & COMPLETE_FINAL):
            raise TritonModelException(
                "the final response has been sent" if self._closed else "send needs a response, or the final flag"
            )
        job, self._closed = self._job, bool(flags & COMPLETE_FINAL)
        self._on_send()
        if job.ended or job.abandoned:
            return
        outcome = None if response is None else as_outcome(response)
        if self._closed or outcome is None or isinstance(outcome, Exception):
            job.end(outcome)
        elif job.sent_bytes - job.taken_bytes > self._max_unread_bytes:
            job.end(Internal("the model's responses were not read as fast as they came, and passed max_queue_bytes"))
        else:
            job.sent_bytes += size_of(outcome)
            job.responses.put((outcome, False))

    def is_cancelled(self) -> bool:
        return self._job.cancelled


def size_of(tensors: Tensors) -> int:
    return sum(map(byte_size, tensors.values()))

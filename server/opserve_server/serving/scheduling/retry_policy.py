"""Decides, after a fault, whether a request runs again or fails. These are pure functions."""

import enum
from dataclasses import dataclass

from opserve_server.serving.workers.worker_handle import ExitReason


class Isolation(enum.IntEnum):
    """What a request must have to itself. One that runs again is isolated, so that a second fault is its own."""

    NONE = enum.auto()
    BATCH = enum.auto()
    WORKER = enum.auto()


class Failure(enum.Enum):
    """Why a request does not run again."""

    TIMED_OUT = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    STREAM_BROKEN = enum.auto()
    NOT_IDEMPOTENT = enum.auto()
    CRASHES_WORKER = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """How a request was running when the fault came."""

    idempotent: bool = True
    # Whether its caller had been given a part of a stream.
    begun: bool = False
    # What it had to itself all along.
    isolation: Isolation = Isolation.NONE
    # Whether it had run past `timeout_s`.
    overdue: bool = False
    # How many workers have exited while running it, this one included.
    exits: int = 0

    @property
    def repeatable(self) -> bool:
        return self.idempotent and not self.begun

    @property
    def alone(self) -> bool:
        return self.isolation is Isolation.WORKER


def after_exit(reason: ExitReason, attempt: Attempt) -> Isolation | Failure:
    if reason is ExitReason.NODE_LOST and attempt.exits == 1 and attempt.repeatable:
        # Nothing points to the request yet, so other requests need not make way for it.
        return Isolation.BATCH
    if attempt.overdue and (attempt.alone or not attempt.repeatable):
        return Failure.TIMED_OUT
    if attempt.begun:
        return Failure.STREAM_BROKEN
    if not attempt.idempotent:
        return Failure.NOT_IDEMPOTENT
    # A kill or a lost node may come from outside, so it takes one more of those to fail the request.
    if attempt.alone and attempt.exits >= (3 if reason in (ExitReason.KILLED, ExitReason.NODE_LOST) else 2):
        return Failure.OUT_OF_MEMORY if reason is ExitReason.OUT_OF_MEMORY else Failure.CRASHES_WORKER
    return Isolation.WORKER


def after_timeout(attempt: Attempt, *, acknowledged_promptly: bool) -> Isolation | Failure:
    """A worker that is slow to acknowledge the Stop was frozen, perhaps by a request in another slot."""
    if not acknowledged_promptly and not attempt.alone and attempt.repeatable:
        return Isolation.WORKER
    return Isolation.BATCH if attempt.isolation is Isolation.NONE and attempt.repeatable else Failure.TIMED_OUT


def after_out_of_memory(attempt: Attempt) -> Isolation | Failure:
    return Failure.OUT_OF_MEMORY if attempt.alone or not attempt.repeatable else Isolation.WORKER

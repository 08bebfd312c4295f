"""What a worker asks of its ranks. Each rank answers each message, with an exception if it fails."""

from dataclasses import dataclass
from pathlib import Path

from opserve_protos.dtypes import Array
from opserve_server.runtime.session import Placement


@dataclass(frozen=True)
class Load:
    graph: Path
    head_size: int
    # One for each rank.
    placements: tuple[Placement, ...]


@dataclass(frozen=True)
class Reserve:
    slots: int
    length: int


@dataclass(frozen=True)
class Forward:
    """Run the layers on `count` slots from `first`. The first rank answers with what the model's head takes."""

    first: int
    count: int
    values: dict[str, Array]


@dataclass(frozen=True)
class Copy:
    """Copy the cache's positions from `start` to `stop`, or with `swap` exchange them."""

    source: int
    target: int
    start: int
    stop: int
    swap: bool = False

"""What the server says to its driver and to a replica, and what they say back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from opserve_server.base.config.formats import Formats
from opserve_server.base.processes import Exit
from opserve_server.base.storage import Stamp
from opserve_server.ray.transport import Endpoint

# How a replica tells a worker of the file server. Others could read an argument.
FILE_SERVER_VARIABLE = "_OPSERVE_FILE_SERVER"
# What a worker can ask the file server for.
Kind: TypeAlias = Literal["model", "tokenizer", "file", "module"]


@dataclass(frozen=True)
class Plan:
    """The server's first message to the driver, which answers Joined and then takes the server's Endpoint.

    A driver that cannot go on sends a StartupError.
    """

    address: str
    fewest: int
    most: int
    # What each replica takes. With `gpu_if_any`, it takes a GPU if the cluster has one.
    cpus: int
    gpus: int
    gpu_if_any: bool
    log_format: str
    log_level: str
    formats: Formats


@dataclass(frozen=True)
class Joined:
    # This machine's address in the cluster.
    host: str
    # How many replicas the cluster has resources to spare for, and what each takes, in words.
    room: int
    needs: str


@dataclass(frozen=True)
class Contact:
    """All that a replica is told when Ray starts it."""

    server: Endpoint
    file_server: Endpoint
    release: str


@dataclass(frozen=True)
class Copied:
    """The answer to a (Kind, location). The worker may then ask for any of `originals`, and gets it in chunks."""

    # The location as a path, or else why it cannot be had.
    path: str
    fault: str
    # All that the version's copy holds by now, and how each path looked in storage.
    originals: list[Path]
    stamps: dict[Path, Stamp]


@dataclass(frozen=True)
class Hello:
    """Opens a replica's own connection. A worker's opens with its number."""

    host: str


@dataclass(frozen=True)
class Start:
    worker: int
    # The server's copy of the version's files.
    private_dir: Path
    environment: dict[str, str]


@dataclass(frozen=True)
class Kill:
    worker: int


@dataclass(frozen=True)
class Release:
    private_dir: Path


@dataclass(frozen=True)
class Demand:
    """How many replicas' worth of work the server has had of late. Only replicas can tell Ray Serve."""

    replicas: float


@dataclass(frozen=True)
class Exited:
    worker: int
    how: Exit


@dataclass(frozen=True)
class Memory:
    bytes_by_worker: dict[int, int]


@dataclass(frozen=True)
class Logged:
    """Whole lines that a worker wrote."""

    text: bytes


@dataclass(frozen=True)
class Leaving:
    """Ray Serve is removing the replica. The server hangs up once its workers have finished."""

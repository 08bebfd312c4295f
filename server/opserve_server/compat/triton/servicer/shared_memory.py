"""The regions of the system's shared memory that callers have registered.

They are read and written as files, and never mapped. Their owner can shrink one at any time, and touching a mapping
past the new end would kill the server with SIGBUS.
"""

import io
import os
import stat
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from opserve_common.open_inference.placements import Placement
from opserve_protos.errors import InvalidArgument, NotFound, Overloaded, PermissionDenied, TooLarge, Unimplemented
from opserve_protos.v1 import open_inference_pb2 as pb
from opserve_protos.wording import shown
from opserve_server.base.config.schema import ServerSettings
from opserve_server.serving.callers.teams import Teams

# Where Linux keeps what shm_open makes.
_FOLDER = "/dev/shm"
# Each holds a file descriptor.
_MAX_REGIONS = 512
_MAX_NAME_CHARS = 255
# Semaphores, and the segments through which the ranks of a sharded model talk, lie in the same folder.
_NOT_TENSORS = ("sem.", "mpich_", "sm_segment.", "vader_segment.")


@dataclass(frozen=True)
class _Region:
    described: pb.Region
    file: io.FileIO


class SharedMemory:
    """Each team has regions of its own. Every method raises a ServingError."""

    def __init__(self, settings: ServerSettings, teams: Teams) -> None:
        self.allowed, self._max_bytes = settings.allow_client_shm, settings.max_body_size
        self._teams = teams
        self._by_team: defaultdict[str, dict[str, _Region]] = defaultdict(dict)

    @property
    def _regions(self) -> dict[str, _Region]:
        return self._by_team[self._teams.current_name()]

    def register(self, region: pb.Region) -> None:
        self._check_allowed()
        label = f"shared memory region {shown(region.name)}"
        if not 0 < len(region.name) <= _MAX_NAME_CHARS:
            raise InvalidArgument(f"{label} needs a name of 1 to {_MAX_NAME_CHARS} characters")
        if region.name in self._regions:
            raise InvalidArgument(f"{label} is already registered; unregister it first")
        if sum(map(len, self._by_team.values())) >= _MAX_REGIONS:
            raise Overloaded(f"{_MAX_REGIONS} shared memory regions are registered, which is the limit")
        file, own = _open(region.key), self._regions
        others = (each for regions in self._by_team.values() if regions is not own for each in regions.values())
        if any(os.path.sameopenfile(file.fileno(), other.file.fileno()) for other in others):
            file.close()
            raise PermissionDenied(f"another team has registered the shared memory object {shown(region.key)}")
        if (end := region.offset + region.byte_size) > (size := os.fstat(file.fileno()).st_size):
            file.close()
            raise InvalidArgument(f"{label} ends at byte {end}, but {shown(region.key)} has only {size}")
        self._regions[region.name] = _Region(region, file)

    def unregister(self, name: str) -> None:
        """With no name, all. As in Triton, a name that is not registered is no error."""
        self._check_allowed()
        for each in self._regions.keys() & ([name] if name else self._regions):
            self._regions.pop(each).file.close()

    def status(self, name: str) -> pb.Regions:
        self._check_allowed()
        if name and name not in self._regions:
            raise NotFound(f"shared memory region {shown(name)} is not registered")
        return pb.Regions(regions={each: self._regions[each].described for each in ([name] if name else self._regions)})

    def read(self, placements: Collection[Placement]) -> list[bytes]:
        """Copies, so the caller cannot change what has been checked."""
        located = [(placement, *self._locate(placement)) for placement in placements]
        if (size := sum(placement.byte_size for placement in placements)) > self._max_bytes:
            raise TooLarge(f"the inputs have {size} bytes; the limit is {self._max_bytes} (max_body_size)")
        contents = []
        for placement, region, start in located:
            contents.append(os.pread(region.file.fileno(), placement.byte_size, start))
            if len(contents[-1]) < placement.byte_size:
                raise _shrunk(placement)
        return contents

    def reserve(self, placement: Placement) -> "Destination":
        """Checks an output's place before the model runs."""
        return Destination(placement, *self._locate(placement))

    def _locate(self, placement: Placement) -> tuple[_Region, int]:
        self._check_allowed()
        label = f"shared memory region {shown(placement.region)}"
        if not (region := self._regions.get(placement.region)):
            raise InvalidArgument(f"{placement.owner} is in {label}, which is not registered")
        if (end := placement.offset + placement.byte_size) > region.described.byte_size:
            raise InvalidArgument(
                f"{placement.owner} ends at byte {end} of {label}, which has only {region.described.byte_size}"
            )
        return region, region.described.offset + placement.offset

    def _check_allowed(self) -> None:
        if not self.allowed:
            raise Unimplemented(
                "shared memory for callers is off; send tensors in the request, or serve with --allow-client-shm"
            )
        if refusal := self._teams.admin_refusal("shared memory"):
            raise refusal


@dataclass(frozen=True)
class Destination:
    """Where an output goes. It keeps to its region, even if another has taken that one's name."""

    placement: Placement
    region: _Region
    start: int

    def write(self, data: bytes | memoryview) -> None:
        placement, file = self.placement, self.region.file
        if len(data) > placement.byte_size:
            raise InvalidArgument(
                f"{placement.owner} takes {len(data)} bytes, but its shared_memory_byte_size is {placement.byte_size}"
            )
        if file.closed:
            raise InvalidArgument(f"the region of {placement.owner} was unregistered while the request ran")
        # A write past the end would make the object grow again.
        if self.start + len(data) > os.fstat(file.fileno()).st_size:
            raise _shrunk(placement)
        try:
            written = os.pwrite(file.fileno(), data, self.start)
        except OSError as fault:
            raise TooLarge(f"cannot write {placement.owner} to shared memory: {fault.strerror}") from None
        if written < len(data):
            raise TooLarge(f"cannot write all of {placement.owner}, since {_FOLDER} is full")


def _open(key: str) -> io.FileIO:
    name = key.removeprefix("/")
    if "/" in name or not name.isprintable() or name.startswith(_NOT_TENSORS):
        raise InvalidArgument(f"the key is {shown(key)}; expected the name of the caller's own object, as in /inputs")
    try:
        file = io.FileIO(os.open(f"{_FOLDER}/{name}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+")
    except OSError as fault:
        raise InvalidArgument(
            f"cannot open the shared memory object {shown(key)}: {fault.strerror}. "
            f"The caller must create it, in the same {_FOLDER} as the server's"
        ) from None
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise InvalidArgument(f"{shown(key)} is not a shared memory object")
    return file


def _shrunk(placement: Placement) -> InvalidArgument:
    return InvalidArgument(
        f"shared memory region {shown(placement.region)} has shrunk since it was registered, "
        f"and no longer holds {placement.owner}"
    )

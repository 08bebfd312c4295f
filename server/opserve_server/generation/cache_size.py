"""Works out the cache's size from the settings and the memory that there is."""

from dataclasses import dataclass, replace

from opserve_protos.wording import counted, sized
from opserve_server.base.errors import StartupError

# A run's own tensors need the rest.
_USABLE = 0.9
# A default leaves most of the memory to other models, and to the next version of this one.
_DEFAULT_SHARE = 0.25
# The cache is taken whole at start-up, and a CPU gains little from a larger one.
DEFAULT_HOST_BYTES = 2 * 2**30
# Free memory drifts, and a value that we suggest has to fit on the next try.
_SUGGESTED_SHARE = 0.95
_DEFAULT_SLOTS = 32
# A default gives up length to keep this many sequences, but only down to _SHORT.
_FEW, _SHORT = 8, 512


@dataclass(frozen=True)
class CacheSize:
    sequences: int
    beams: int
    length: int
    token_bytes: int

    @property
    def slots(self) -> int:
        return self.sequences * self.beams

    @property
    def bytes(self) -> int:
        return self.slots * self.length * self.token_bytes

    def __str__(self) -> str:
        beams = f" x {self.beams} beams (beam_size)" if self.beams > 1 else ""
        return (
            f"{sized(self.bytes)} = {counted(self.sequences, 'sequence')} (--max-num-seqs){beams} x "
            f"{counted(self.length, 'token')} (--max-model-len) x {self.token_bytes} bytes"
        )


def size_cache(
    sequences: int | None,
    length: int | None,
    *,
    beams: int,
    longest: int,
    token_bytes: int,
    free: tuple[int, str],
    default_bytes: int | None,
) -> CacheSize:
    """`sequences` and `length` are the flags, and `longest` the default's limit. `free` is bytes, and whose.

    Defaults aim to stay within `default_bytes`. Raises StartupError if the flags ask for more than there is.
    """
    room = max(int(free[0] * _USABLE), 0)
    tokens = room // (token_bytes * beams)
    modest = int(min(room * _DEFAULT_SHARE, default_bytes or room)) // (token_bytes * beams)
    if length is None:
        wanted = max(modest // (sequences or _FEW), _SHORT)
        length = max(min(longest, wanted, tokens // (sequences or 1)), 2)
    sequences = sequences or max(min(_DEFAULT_SLOTS // beams, modest // length), 1)
    size = CacheSize(sequences, beams, length, token_bytes)
    if size.bytes > room:
        raise StartupError(
            f"the cache needs {size}, but {free[1]} has {sized(room)} for it. {_advice(size, room * _SUGGESTED_SHARE)}"
        )
    return size


def _advice(size: CacheSize, room: float) -> str:
    def most(field: str, of: CacheSize) -> int:
        return int(room // replace(of, **{field: 1}).bytes)

    flags = (("--max-num-seqs", "sequences", 1), ("--max-model-len", "length", 2), ("beam_size", "beams", 1))
    cures = [f"{flag} {most(field, size)}" for flag, field, least in flags if most(field, size) >= least]
    if not cures and (length := most("length", replace(size, sequences=1))) >= 2:
        cures = [f"--max-num-seqs 1 --max-model-len {length}"]
    return f"It would fit with {', or with '.join(cures)}" if cures else "No setting would fit; it needs more memory"

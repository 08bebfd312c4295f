"""A worker's memory: measuring it, capping it and giving it back."""

import contextlib
import glob
import resource
import threading
import time
from pathlib import Path

from opserve_common.heap import LARGEST_HEAP_BLOCK, give_back
from opserve_server.base.machine import read_figure, read_words

_GIVE_BACK_AFTER_S = 1.0
_worked = threading.Event()


def malloc_settings(memory_limit: int | None) -> dict[str, str]:
    """One heap, which any thread can reuse. It keeps what an ordinary run needs; larger blocks go straight back.

    Holes in the heap count against a limit, so under one it takes only blocks that are small beside it.
    """
    largest = min((memory_limit or 2**60) // 64, LARGEST_HEAP_BLOCK)
    return {
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_THRESHOLD_": str(largest),
        "MALLOC_TRIM_THRESHOLD_": str(4 * largest),
    }


def resident_bytes(pid: int | str = "self") -> int:
    """With the processes that it started. A page that is mapped twice, or by others too, counts only for its share."""
    listings = glob.glob(f"/proc/{pid}/task/*/children")  # noqa: PTH207  (Path's can raise)
    children = (child for listing in listings for child in read_words(Path(listing)))
    return own_resident_bytes(pid) + sum(map(resident_bytes, children))


def own_resident_bytes(pid: int | str) -> int:
    """0 for a process that has ended."""
    return 1024 * read_figure(Path(f"/proc/{pid}/smaps_rollup"), "Pss:")


def resident_set_bytes(pid: int) -> int:
    """Far quicker than `resident_bytes`, and a little higher: shared pages count in full."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


def allow_only(more_bytes: int) -> None:
    """From now on, an allocation that would take this process more than `more_bytes` further fails."""
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    soft = 1024 * read_figure(Path("/proc/self/status"), "VmData:") + more_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard))


def allow_any() -> None:
    """Lift a limit that a parent's `allow_only` has passed on."""
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))


def keep_giving_back() -> None:
    """From now on, `give_back` follows shortly after each `note_work`."""

    def tidy() -> None:
        while _worked.wait():
            time.sleep(_GIVE_BACK_AFTER_S)
            _worked.clear()
            give_back()

    threading.Thread(target=tidy, daemon=True).start()


def note_work() -> None:
    if not _worked.is_set():
        _worked.set()


def volunteer_for_oom_killer() -> None:
    """If the machine runs out, the kernel should end a worker, which comes back, and not the server."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")

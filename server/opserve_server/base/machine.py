"""What the machine, and the cgroup that we run in, grant us."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

# Limits that the server has set on this process's memory, by their names in messages.
GRANTS: dict[str, int] = {}


def granted_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders(root, "cpu"):
        quota = read_words(folder / "cpu.max") or read_words(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def free_memory(root: Path = Path("/")) -> tuple[int, str]:
    """How many more bytes we can take without swapping or being killed, and whose limit that is."""
    limits = [(1024 * read_figure(root / "proc/meminfo", "MemAvailable:"), "the machine")]
    limits += [(size - 1024 * read_figure(root / "proc/self/status", "VmRSS:"), name) for name, size in GRANTS.items()]
    for folder in _cgroup_folders(root, "memory"):
        new = read_words(folder / "memory.max", folder / "memory.current")
        figures = new or read_words(folder / "memory.limit_in_bytes", folder / "memory.usage_in_bytes")
        if len(figures) == 2 and figures[0].isdigit():
            # Files that were read count as used, but the kernel drops them on demand.
            keys = [f"{'' if new else 'total_'}{state}_file" for state in ("active", "inactive")]
            cached = sum(read_figure(folder / "memory.stat", key) for key in keys)
            limits.append((int(figures[0]) - int(figures[1]) + cached, "the cgroup"))
    return min(limits)


def read_figure(file: Path, key: str) -> int:
    words = read_words(file)
    return int(words[words.index(key) + 1]) if key in words else 0


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folder and each one above it, in either version of the hierarchy."""
    for line in read_words(root / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controller in controllers.split(",") or not controllers:
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents))


def read_words(*files: Path) -> list[str]:
    """Empty if a file is missing, as those of a process are once it has ended."""
    try:
        return [word for file in files for word in file.read_text().split()]
    except OSError:
        return []

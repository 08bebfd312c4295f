"""Moves a loaded model to huge pages. Each step reads every weight once, and small pages slow that by a sixth."""

import ctypes
import mmap
import re
from pathlib import Path

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_COLLAPSE = 25
_ANONYMOUS = re.compile(r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$", re.MULTILINE)


def use_huge_pages() -> None:
    """Only where every small page is in use already, so it takes no more memory. Linux before 6.1 ignores it."""
    try:
        if "[never]" in (_SETTINGS / "enabled").read_text():
            return
        size = int((_SETTINGS / "hpage_pmd_size").read_text())
    except OSError:
        return
    libc, resident = ctypes.CDLL(None), ctypes.create_string_buffer(size // mmap.PAGESIZE)
    for first, last in _ANONYMOUS.findall(Path("/proc/self/maps").read_text()):
        for page in range(-(-int(first, 16) // size), int(last, 16) // size):
            span = ctypes.c_void_p(page * size), ctypes.c_size_t(size)
            if not libc.mincore(*span, resident) and all(resident.raw):
                libc.madvise(*span, _MADV_COLLAPSE)

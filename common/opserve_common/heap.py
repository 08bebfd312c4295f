"""Tunes a process's allocator and garbage collector, and gives the memory that requests have freed back."""

import asyncio
import ctypes
import gc
import time

LARGEST_HEAP_BLOCK = 32 * 2**20
_INTERVAL_S = 2.0
_IDLE_CPU_S = 0.1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# Only glibc has these.
_mallopt, _malloc_trim = (getattr(ctypes.CDLL(None), name, lambda *_: 0) for name in ("mallopt", "malloc_trim"))


def use_one_heap() -> None:
    """Call it before any thread starts. glibc cannot trim the end of the heaps that it makes for other threads."""
    _mallopt(_M_ARENA_MAX, 1)


def keep_heap() -> None:
    """For a process that was started with glibc's defaults. Fresh pages cost more than copying a tensor."""
    _mallopt(_M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK)
    _mallopt(_M_TRIM_THRESHOLD, 2 * LARGEST_HEAP_BLOCK)


def settle_collector() -> None:
    """Call it when a process has loaded all that it needs."""
    # Full collections would otherwise walk all of that, in the middle of a request.
    gc.collect()
    gc.freeze()
    # A burst of requests holds more than the default 700 objects, and frees them without help.
    gc.set_threshold(10_000)


def give_back() -> None:
    """Return the heap's free pages to the system."""
    _malloc_trim(0)


async def keep_returning_memory() -> None:
    """Runs until it is cancelled."""
    while True:
        before = time.process_time()
        await asyncio.sleep(_INTERVAL_S)
        # An error's traceback holds its request in a cycle, and only new requests would set off a collection.
        if time.process_time() - before < _IDLE_CPU_S:
            gc.collect()
        give_back()

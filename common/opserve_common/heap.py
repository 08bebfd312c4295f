"""Gives the memory that requests have freed back to the system. The proxy and the server both run it."""

import asyncio
import ctypes
import gc
import time

_INTERVAL_S = 2.0
_IDLE_CPU_S = 0.1
_M_ARENA_MAX = -8
_LIBC = ctypes.CDLL(None)


def use_one_heap() -> None:
    """Call it before any thread starts. glibc cannot trim the end of the heaps that it makes for other threads."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


async def keep_returning_memory() -> None:
    """Runs until it is cancelled."""
    while True:
        before = time.process_time()
        await asyncio.sleep(_INTERVAL_S)
        # An error's traceback holds its request in a cycle, and only new requests would set off a collection.
        if time.process_time() - before < _IDLE_CPU_S:
            gc.collect()
        if trim := getattr(_LIBC, "malloc_trim", None):
            trim(0)

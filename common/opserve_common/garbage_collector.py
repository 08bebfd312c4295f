"""Keeps Python's garbage collector out of requests' way."""

import gc


def settle_collector() -> None:
    """Call it when a process has loaded all that it needs."""
    # Full collections would otherwise walk all of that, in the middle of a request.
    gc.collect()
    gc.freeze()
    # A burst of requests holds more than the default 700 objects, and frees them without help.
    gc.set_threshold(10_000)

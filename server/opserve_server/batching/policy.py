"""Decides which requests run together. Nothing here reads a clock or waits."""

import math

# Requests in a bundle are answered together, so it should not last much longer than this.
_BUNDLE_S = 0.1
_MAX_BUNDLE = 64


def bundle_size(waiting: int, idle_lanes: int, seconds_per_request: float | None) -> int:
    """How many of the waiting requests the next idle lane takes."""
    if seconds_per_request is None:
        return 1
    return max(1, min(math.ceil(waiting / idle_lanes), int(_BUNDLE_S / max(seconds_per_request, 1e-9)), _MAX_BUNDLE))

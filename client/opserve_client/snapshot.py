"""Copies a call's arguments, for a call that reads them after its caller has moved on."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

_IMMUTABLE = {int, float, bool, complex, str, bytes, type(None)}


def snapshot(value: Any) -> Any:
    """A copy that the feed rule reads as it would read `value` now."""
    try:
        return _copied(value)
    except RecursionError:
        # The call refuses what nests this deep, and says why.
        return value


def _copied(value: Any) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, np.ndarray):
        copy = value.copy()
        if copy.dtype == object:
            for place, item in np.ndenumerate(value):
                if type(item) not in _IMMUTABLE:
                    copy[place] = _copied(item)
        return copy
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # Most lists hold only numbers, and need no Python code run for each.
        return list(value) if set(map(type, value)) <= _IMMUTABLE else list(map(_copied, value))
    if isinstance(value, bytearray):
        return bytearray(value)
    if hasattr(value, "__array__"):
        # A torch tensor that is on a GPU, or has a gradient, offers only `tolist`.
        with contextlib.suppress(TypeError, RuntimeError):
            return _copied(np.asarray(value))
    return value.tolist() if hasattr(value, "tolist") else value

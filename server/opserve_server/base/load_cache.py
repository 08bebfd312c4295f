"""Lets the steps of one model share what they read while it loads."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def cached_per_load(read: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like `functools.cache`, for each thread. A model loads on one thread, and what it read must leave with it."""
    own = threading.local()

    @functools.wraps(read, updated=())
    def cached(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        result: _Result = vars(own).setdefault("read", functools.cache(read))(*arguments, **options)
        return result

    return cached

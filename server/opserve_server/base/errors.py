"""Failures that are not a request's: what cannot start, and how to word an unexpected exception."""

import contextlib
import re
from collections.abc import Iterator

_FOLDERS = re.compile(r"(?<![\w./:])(?:/[^\s/'\"]+)+/(?=[^\s/'\"])")


class StartupError(Exception):
    """A setting, a file or the machine keeps something from starting. The text is the whole report."""


class DeviceLost(Exception):
    """The process can no longer use its GPU. An op raises this to have its worker replaced."""


@contextlib.contextmanager
def explaining(prefix: str, *, catch: type[Exception] | tuple[type[Exception], ...] = StartupError) -> Iterator[None]:
    """Turns a failure in the block into a StartupError whose text is `prefix`, and then the failure's own."""
    try:
        yield
    except catch as fault:
        # An OSError's text would name its file again.
        bare = isinstance(fault, OSError) and str(fault.filename or "") in prefix and fault.strerror
        raise StartupError(f"{prefix}{bare or fault}") from None


def describe(exception: BaseException) -> str:
    text = " ".join(str(exception).split())
    return f"{type(exception).__name__}: {text}" if text else type(exception).__name__


def cause_of(exception: BaseException) -> str:
    return str(exception) if isinstance(exception, StartupError) else describe(exception)


def without_folders(text: str) -> str:
    """`text` for a caller's eyes: each absolute path is cut down to its file's name."""
    return _FOLDERS.sub("", text)

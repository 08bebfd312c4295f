"""The folder that holds a server's private copies of models."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "opserve-copies-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Also removes the folders of servers that were killed: a live server holds its folder's lock."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            # An empty one may be about to be locked.
            if folder.lstat().st_uid == os.getuid() and any(folder.iterdir()):
                with _locked(folder, fcntl.LOCK_NB):
                    shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name, _locked(Path(name)):
        yield Path(name)


@contextlib.contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)

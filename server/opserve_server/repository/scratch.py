"""The folder that holds a server's private copies of models."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "opserve-copies-"
_LOCK = "lock"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Also removes the folders of servers that were killed: a live server holds its folder's lock."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError):
            if lock.parent.lstat().st_uid == os.getuid():
                with lock.open() as held:
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(lock.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
        # Locked before it has the name that other servers look for.
        unnamed = Path(name, "new")
        with unnamed.open("w") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            unnamed.rename(Path(name, _LOCK))
            yield Path(name)

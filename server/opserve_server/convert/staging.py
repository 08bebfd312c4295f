"""Fills a folder so that nobody sees it half-written."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opserve_server.base.errors import StartupError
from opserve_server.base.storage import graphs_among

_PREFIX = ".converting-"


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Gives a path to make a folder at, in a scratch folder. It becomes `out` if the block succeeds."""
    # An empty `out` may be a mount point, which cannot be replaced, or hold what a killed conversion left.
    existed = out.exists()
    if existed and (not out.is_dir() or any(not path.name.startswith(_PREFIX) for path in out.iterdir())):
        raise StartupError(f"{out} is not empty; name a new folder")
    nearest = next(folder for folder in (out, *out.parents) if folder.exists())
    with tempfile.TemporaryDirectory(dir=nearest, prefix=_PREFIX) as scratch:
        yield (folder := Path(scratch, "model"))
        # The quantiser saves weights for their owner alone, whatever the umask, and a server may be another user.
        usual = folder.stat().st_mode & 0o666
        for file in folder.rglob("*"):
            if file.is_file() and file.stat().st_mode & usual != usual:
                file.chmod(usual)
        if not existed:
            out.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(out)
            return
        # Graphs come last, since a server that watches `out` waits for them.
        for path in sorted(folder.iterdir(), key=lambda path: graphs_among([path.name])):
            path.rename(out / path.name)

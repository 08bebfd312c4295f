"""A version's own copy of its files.

The runtime maps external weights, so overwriting them would change a loaded model's answers, and
truncating them would kill it. A worker that is restarted also loads this copy, whatever has become
of the storage.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from opserve_server.base.config.formats import Formats
from opserve_server.base.errors import StartupError
from opserve_server.base.storage import Stamp, stamp_of

# No file has this stamp, so a copy that failed is tried again at the next look.
_UNREAD: Stamp = ("unread",)


class PrivateCopy:
    """Mirrors absolute paths under `root`. `on_read` hears how each path looked just before it was read.

    What lies in the server's `scratch` folder, such as a download, never changes. It is linked, and not watched.
    """

    def __init__(
        self,
        root: Path,
        *,
        filling: bool,
        on_read: Callable[[Path, Stamp], None],
        formats: Formats,
        scratch: Path | None = None,
    ) -> None:
        self.formats = formats
        self.filling = filling
        self._root, self._scratch = root, scratch
        self._on_read: Callable[[Path, Stamp], None] = lambda path, stamp: (
            None if self._is_fixed(path) else on_read(path, stamp)
        )
        self._taken: set[Path] = set()

    def copy_of(self, path: Path) -> Path:
        return self._root / os.path.normpath(path).lstrip("/")

    def original_of(self, copy: Path) -> Path:
        return "/" / copy.relative_to(self._root)

    def as_original(self, message: str) -> str:
        return message.replace(str(self._root), "")

    def watch(self, path: Path) -> None:
        """Report how `path` looks, just before it is read some other way. Raises OSError."""
        try:
            self._on_read(path, stamp_of(path, self.formats))
        except OSError:
            self._on_read(path, _UNREAD)
            raise

    @contextlib.contextmanager
    def watching_only_on_failure(self) -> Iterator[None]:
        """The files that are read in this block may change afterwards without causing a reload."""
        report, stamps = self._on_read, dict[Path, Stamp]()
        self._on_read = stamps.__setitem__
        try:
            yield
        except BaseException:
            for path, stamp in stamps.items():
                report(path, stamp)
            raise
        finally:
            self._on_read = report

    def take(self, path: Path) -> None:
        """Copy `path` if it is a file. Anything else is only watched."""
        if path in self._taken:
            return
        self._taken.add(path)
        try:
            self._on_read(path, stamp_of(path, self.formats))
            if path.is_file():
                self.copy_of(path).parent.mkdir(parents=True, exist_ok=True)
                self._copy(path, self.copy_of(path))
        except OSError as fault:
            self._on_read(path, _UNREAD)
            raise StartupError(f"cannot copy {path} into {self._root.parent}: {fault.strerror}") from None

    def _copy(self, path: Path, copy: Path) -> None:
        if self._is_fixed(path):
            # Some file systems have no links.
            with contextlib.suppress(OSError):
                copy.unlink(missing_ok=True)
                copy.hardlink_to(path.resolve())
                return
        shutil.copyfile(path, copy)

    def _is_fixed(self, path: Path) -> bool:
        if not (self._scratch and path.is_relative_to(self._scratch)):
            return False
        # A symbolic link may lead out of it.
        return path.resolve().is_relative_to(self._scratch.resolve())

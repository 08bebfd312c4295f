"""Keeps converted models between starts. It only saves time, so nothing fails when it does."""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

_log = logging.getLogger(__name__)
# Changes with the layout of an entry, and with anything that we do to a converted model.
_FORMAT = 1
# Past this, the entries that were used longest ago go.
_MAX_BYTES = 8 * 2**30


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111  (Path's can raise)
    return Path(cache, "opserve")


class CacheEntry:
    """The entry for what `converter` makes of the contents of `sources`."""

    def __init__(self, converter: str, sources: Iterable[Path], max_bytes: int = _MAX_BYTES) -> None:
        self._root = cache_folder() / f"converted-{_FORMAT}"
        self._key = f"{converter}-{digest_of(sources)}"
        self._max_bytes = max_bytes

    def restore(self, into: Path) -> bool:
        """Copies the entry's files into a new folder, if they are there and sound."""
        for entry in self._root.glob(f"{self._key}.*"):
            with contextlib.suppress(OSError):
                shutil.copytree(entry, into)
                if entry.suffix == f".{digest_of(sorted(into.iterdir()))}":
                    with contextlib.suppress(OSError):
                        os.utime(entry)
                    return True
                shutil.rmtree(entry)
            shutil.rmtree(into, ignore_errors=True)
        return False

    def store(self, folder: Path) -> None:
        entry = self._root / f"{self._key}.{digest_of(sorted(folder.iterdir()))}"
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._root) as staging:
                shutil.copytree(folder, Path(staging, "entry")).rename(entry)
            os.utime(entry)
        except OSError as fault:
            # Another worker may have stored it first.
            if not os.path.isdir(entry):  # noqa: PTH112  (Path's can raise)
                _log.warning("cannot cache the converted model in %s: %s", self._root, fault.strerror or fault)
        with contextlib.suppress(OSError):
            self._trim()

    def _trim(self) -> None:
        total = 0
        for index, entry in enumerate(sorted(self._root.iterdir(), key=lambda path: -path.stat().st_mtime)):
            total += sum(file.stat().st_size for file in entry.rglob("*") if file.is_file())
            if index and total > self._max_bytes:
                shutil.rmtree(entry)


def digest_of(files: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            whole.update(file.name.encode() + hashlib.file_digest(stream, "sha256").digest())
    return whole.hexdigest()[:32]

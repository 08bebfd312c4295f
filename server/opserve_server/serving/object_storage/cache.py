"""Keeps downloaded objects, and what storage listed, between starts. It blocks.

Servers may share it: an entry appears by a rename, and every read checks it.
"""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

import msgspec

from opserve_server.serving.object_storage.store import StoredObject

_log = logging.getLogger(__name__)
_Record = TypeVar("_Record")
FORMAT = 1
# An entry starts with the SHA-256 of the rest, in hexadecimal.
_DIGEST_BYTES = 64
_CHUNK_BYTES = 2**20
# A file that is being written, and has been still for this long, is a dead server's.
_ABANDONED_S = 3600


class Cache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder / f"objects-{FORMAT}", max_bytes
        self._warned = False

    def restore(self, stored: StoredObject, into: BinaryIO) -> str | None:
        """Writes the object and returns its SHA-256, if the cache has it undamaged. Raises OSError if `into` fails."""
        path, actual = self._path(repr(stored)), hashlib.sha256()
        try:
            entry = path.open("rb")
        except OSError:
            return None
        with entry:
            expected = _read(entry, _DIGEST_BYTES)
            while chunk := _read(entry, _CHUNK_BYTES):
                actual.update(chunk)
                into.write(chunk)
        if actual.hexdigest().encode() != expected or into.tell() != stored.size:
            _log.warning("the cached copy of %s is damaged, so it is downloaded again", stored.url)
            into.seek(0)
            into.truncate()
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return actual.hexdigest()

    def keep(self, stored: StoredObject, digest: str, contents: BinaryIO) -> None:
        if stored.size + _DIGEST_BYTES <= self._max_bytes:
            contents.seek(0)
            self._write(self._path(repr(stored)), digest, lambda entry: shutil.copyfileobj(contents, entry))

    def read_record(self, key: str, kind: type[_Record]) -> _Record | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            entry = self._path(key, ".record").read_bytes()
            if hashlib.sha256(text := entry[_DIGEST_BYTES:]).hexdigest().encode() == entry[:_DIGEST_BYTES]:
                return msgspec.json.decode(text, type=kind)
        return None

    def write_record(self, key: str, record: object) -> None:
        text = msgspec.json.encode(record)
        self._write(self._path(key, ".record"), hashlib.sha256(text).hexdigest(), lambda entry: entry.write(text))

    def forget_record(self, key: str) -> None:
        with contextlib.suppress(OSError):
            self._path(key, ".record").unlink()

    def trim(self) -> None:
        """Past the bound, the objects that were used longest ago go."""
        entries, total = [], 0
        for path in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                entries.append((path.stat(), path))
        for found, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += 0 if path.suffix else found.st_size
            abandoned = path.suffix == ".part" and time.time() - found.st_mtime > _ABANDONED_S
            if abandoned or (not path.suffix and total > self._max_bytes):
                with contextlib.suppress(OSError):
                    path.unlink()

    def _path(self, key: str, suffix: str = "") -> Path:
        """No name from storage is part of a path."""
        return self._folder / (hashlib.sha256(key.encode()).hexdigest() + suffix)

    def _write(self, path: Path, digest: str, fill: Callable[[BinaryIO], object]) -> None:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".part", delete=False) as entry:
                try:
                    entry.write(digest.encode())
                    fill(cast(BinaryIO, entry))
                    entry.flush()
                    Path(entry.name).replace(path)
                finally:
                    Path(entry.name).unlink(missing_ok=True)
        except OSError as fault:
            if not self._warned:
                _log.warning("cannot write to %s: %s; a restart will need storage", self._folder, fault.strerror)
            self._warned = True


def _read(entry: BinaryIO, size: int) -> bytes:
    """An entry that the disk cannot read ends there, and so counts as damaged."""
    try:
        return entry.read(size)
    except OSError:
        return b""

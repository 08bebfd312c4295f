"""Gives remote workers their files. A version's are copied from storage once, when a worker first asks for them."""

import contextlib
import importlib.machinery
import threading
from pathlib import Path
from typing import cast

from opserve_server.base.config.formats import Formats
from opserve_server.base.errors import cause_of
from opserve_server.base.locations import anchored, hub_location
from opserve_server.base.storage import Stamp
from opserve_server.ray.protocol import Copied, Kind
from opserve_server.ray.transport import Link
from opserve_server.runtime.files import Files
from opserve_server.runtime.private_copy import PrivateCopy

_CHUNK_BYTES = 2**20


class FileServer:
    def __init__(self, formats: Formats) -> None:
        self._formats = formats
        self._versions: dict[Path, _VersionFiles] = {}
        self._lock = threading.Lock()

    def serve(self, link: Link) -> None:
        """Answers one worker, which first names its version's private folder and its `base_dir`."""
        private_dir, base_dir = cast(tuple[Path, Path], link.recv())
        with self._lock:
            self._versions = {folder: version for folder, version in self._versions.items() if folder.exists()}
            version = self._versions.setdefault(private_dir, _VersionFiles(private_dir, base_dir, self._formats))
        while True:
            if isinstance(wanted := link.recv(), Path):
                with version.private.copy_of(wanted).open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        link.send_bytes(chunk)
                link.send_bytes(b"")
            else:
                link.send(version.fetch(*cast(tuple[Kind, str], wanted)))


class _VersionFiles:
    """One version's copy. Every worker gets the answers that the first did, whatever becomes of the storage."""

    def __init__(self, private_dir: Path, base_dir: Path, formats: Formats) -> None:
        self._root, self._base_dir = private_dir, base_dir
        self._stamps: dict[Path, Stamp] = {}
        self.private = PrivateCopy(
            private_dir, filling=True, on_read=self._stamps.__setitem__, formats=formats, scratch=private_dir.parent
        )
        self._files = Files(base_dir, self.private)
        self._answers: dict[tuple[Kind, str], tuple[str, str]] = {}
        self._lock = threading.Lock()

    def fetch(self, kind: Kind, location: str) -> Copied:
        with self._lock:
            if (kind, location) not in self._answers:
                try:
                    self._answers[kind, location] = self._take(kind, location), ""
                except Exception as fault:
                    self._answers[kind, location] = "", self.private.as_original(cause_of(fault))
            originals = [self.private.original_of(copy) for copy in self._root.rglob("*") if copy.is_file()]
            return Copied(*self._answers[kind, location], originals, dict(self._stamps))

    def _take(self, kind: Kind, location: str) -> str:
        if kind == "module":
            # As on one machine, a change to an op's code starts no reload.
            with self.private.watching_only_on_failure():
                for file in _module_files(self._base_dir / location):
                    self.private.take(file)
            return location
        take = {"model": lambda at: self._files.model(at).onnx_file, "tokenizer": self._files.tokenizer}.get(
            kind, self._files.file
        )
        found = take(location)
        if not hub_location(location):
            return anchored(location, self._base_dir)
        # Nodes need no access to the hub, and cannot get different revisions.
        with self.private.watching_only_on_failure():
            take(str(found))
        return str(found)


def _module_files(stem: Path) -> list[Path]:
    """A package comes whole. A folder that is not marked as one may hold anything, so only its code does."""
    files = [stem.with_name(stem.name + suffix) for suffix in importlib.machinery.all_suffixes()]
    with contextlib.suppress(OSError):
        files += stem.rglob("*" if (stem / "__init__.py").exists() else "*.py")
    return [file for file in files if file.is_file() and file.parent.name != "__pycache__"]

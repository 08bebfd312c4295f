"""A worker process in a replica. It is a local worker, except for where its files come from."""

import contextlib
import os
import pickle
import pkgutil
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from importlib.abc import PathEntryFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import cast

from opserve_server.base.channel import BlockingChannel
from opserve_server.base.errors import StartupError, describe
from opserve_server.base.storage import Stamp
from opserve_server.base.worker_protocol import Load, Read
from opserve_server.ray.protocol import FILE_SERVER_VARIABLE, Copied, Kind
from opserve_server.ray.transport import Link
from opserve_server.runtime.files import Files, LocalModel
from opserve_server.runtime.private_copy import PrivateCopy
from opserve_server.worker.main import work


def main(descriptor: int, log: int, private_dir: Path) -> None:
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    channel = BlockingChannel(descriptor)
    load: Load = channel.receive()
    file_server = pickle.loads(bytes.fromhex(os.environ.pop(FILE_SERVER_VARIABLE))).connect()
    file_server.send((load.private_dir, load.model.base_dir))
    private = PrivateCopy(private_dir, filling=False, on_read=lambda path, stamp: None, formats=load.formats)
    files = FetchedFiles(load.model.base_dir, private, file_server, lambda path, stamp: channel.send(Read(path, stamp)))
    # What lies at the server's path on this node may be anything, so ops see only the copy.
    base_dir = private.copy_of(load.model.base_dir)
    base_dir.mkdir(parents=True, exist_ok=True)
    sys.path_importer_cache[str(base_dir)] = _FetchingFinder(base_dir, files)
    if not load.model.source:
        # Built-in ops then look in `base_dir` for a tokenizer and for the settings that come with one.
        with contextlib.suppress(StartupError):
            files.tokenizer(".")
    work(channel, replace(load, model=replace(load.model, base_dir=base_dir), private_dir=private_dir), private, files)


class FetchedFiles(Files):
    """Fills this node's copy from the file server, just before each location is looked up."""

    def __init__(
        self, base_dir: Path, private: PrivateCopy, file_server: Link, on_read: Callable[[Path, Stamp], None]
    ) -> None:
        super().__init__(base_dir, private)
        self._file_server, self._on_read = file_server, on_read
        self._reported: set[Path] = set()
        self._turn = threading.RLock()

    def model(self, location: str) -> LocalModel:
        model = super().model(self.fetch("model", location))
        return replace(model, origin=model.folder)

    def tokenizer(self, location: str) -> Path:
        return super().tokenizer(self.fetch("tokenizer", location))

    def file(self, location: str) -> Path:
        return super().file(self.fetch("file", location))

    def fetch(self, kind: Kind, location: str) -> str:
        """The location as a path on the server. Raises StartupError."""
        with self._turn:
            try:
                self._file_server.send((kind, self._private.as_original(location)))
                copied = cast(Copied, self._file_server.recv())
                for path in copied.stamps.keys() - self._reported:
                    self._on_read(path, copied.stamps[path])
                self._reported.update(copied.stamps)
                for original in copied.originals:
                    if not (copy := self._private.copy_of(original)).exists():
                        self._copy_over(original, copy)
            except (OSError, EOFError) as fault:
                # It may be in the middle of a file.
                self._file_server.close()
                raise StartupError(f"cannot copy {location} from the server: {describe(fault)}") from None
        if copied.fault:
            raise StartupError(copied.fault)
        return copied.path

    def _copy_over(self, original: Path, copy: Path) -> None:
        copy.parent.mkdir(parents=True, exist_ok=True)
        self._file_server.send(original)
        with tempfile.NamedTemporaryFile(dir=copy.parent, prefix=".", delete=False) as part:
            while chunk := self._file_server.recv_bytes():
                part.write(chunk)
        # Only now, since the next worker will use whatever has this name.
        Path(part.name).replace(copy)


class _FetchingFinder(PathEntryFinder):
    """Stands for `base_dir` on the import path, so that an op brings along just what it imports."""

    def __init__(self, base_dir: Path, files: FetchedFiles) -> None:
        self._files = files
        self._finder = cast(PathEntryFinder, pkgutil.get_importer(str(base_dir)))

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        self._files.fetch("module", fullname)
        self._finder.invalidate_caches()
        return self._finder.find_spec(fullname, target)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
    # A thread that an op left running must not keep the process alive.
    os._exit(0)

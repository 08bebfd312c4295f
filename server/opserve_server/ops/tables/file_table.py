"""A table in one memory-mapped file: the header, the sorted keys, then their rows."""

from pathlib import Path

import numpy as np

from opserve_protos.dtypes import Array
from opserve_server.base.errors import StartupError
from opserve_server.ops.tables.rows import HEADER_BYTES, KEY, MAGIC, Header
from opserve_server.ops.tables.source import Source


class LocalTable:
    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream:
            self._header = header = Header.unpack(stream.read(HEADER_BYTES), str(file))
        size, needed = file.stat().st_size, HEADER_BYTES + header.count * (KEY.itemsize + header.row.itemsize)
        if size != needed:
            raise StartupError(f"{file} has {size} bytes, but its {header.count} rows take {needed}")
        self.width = header.width
        self._keys = np.asarray(np.memmap(file, KEY, "r", HEADER_BYTES, header.count))
        self._rows = np.asarray(np.memmap(file, header.row, "r", HEADER_BYTES + self._keys.nbytes, header.count))

    def lookup(self, keys: Array) -> tuple[Array, Array]:
        """A float32 row for each of `keys`, zeros if it is missing, and whether each was found. Thread-safe."""
        places = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        found = self._keys[places] == keys
        values = np.zeros((len(keys), self.width), np.float32)
        values[found] = self._header.decode(self._rows[places[found]])
        return values, found


def write_file(source: Source, file: Path) -> None:
    """Whoever reads `file` meanwhile sees the old table or the new one, whole."""
    partial = file.parent / f".{file.name}.{source.header.edition:x}"
    try:
        _check_replaceable(file)
        with partial.open("xb") as stream:
            stream.write(source.header.pack())
            stream.write(source.keys.data)
            for _, rows in source.chunks():
                stream.write(rows.tobytes())
        partial.replace(file)
    except OSError as fault:
        raise StartupError(f"cannot write {file}: {fault.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def _check_replaceable(file: Path) -> None:
    """`load-table rows.npy keys.npy` is an easy slip, and must not cost the keys."""
    if file.is_file():
        with file.open("rb") as stream:
            if stream.read(len(MAGIC)) not in (MAGIC, b""):
                raise StartupError(f"{file} is not an opserve table, so it is not replaced; name a new file")

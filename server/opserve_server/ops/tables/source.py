"""The NumPy files that a table is loaded from. They are mapped, so they may be larger than memory."""

import secrets
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from opserve_protos.dtypes import Array
from opserve_server.base.errors import StartupError
from opserve_server.ops.tables.rows import KEY, Header

_CHUNK_VALUES = 2**20


class Source:
    """With no `keys_file`, a row's key is its number."""

    def __init__(self, rows_file: Path, keys_file: Path | None, bits: int) -> None:
        self._file, self._rows = rows_file, _read(rows_file)
        if self._rows.ndim != 2 or not self._rows.size or self._rows.dtype.kind not in "fiu":
            raise StartupError(f"{rows_file} holds {_described(self._rows)}; expected numbers of shape [rows, width]")
        count, width = self._rows.shape
        keys = np.arange(count) if keys_file is None else _read(keys_file)
        if keys.shape != (count,) or keys.dtype.kind not in "iu":
            raise StartupError(f"{keys_file} holds {_described(keys)}; expected {count} integers, one for each row")
        self._order = np.argsort(keys.astype(KEY), kind="stable")
        self.keys: Array = keys.astype(KEY)[self._order]
        if (repeats := np.flatnonzero(self.keys[1:] == self.keys[:-1])).size:
            first, second = self._order[repeats[0] : repeats[0] + 2]
            raise StartupError(f"{keys_file} has the key {keys[first]} at both [{first}] and [{second}]")
        self.header = Header(bits, width, count, secrets.randbits(64))

    def chunks(self) -> Iterator[tuple[Array, Array]]:
        """Keys and their encoded rows, in the order of the keys."""
        size = max(_CHUNK_VALUES // max(self.header.width, 64), 1)
        for start in range(0, self.header.count, size):
            places = self._order[start : start + size]
            with np.errstate(over="ignore"):
                values = self._rows[places].astype(np.float32)
            if not (finite := np.isfinite(values).all(1)).all():
                raise StartupError(f"row {places[~finite][0]} of {self._file} has a value that is not a finite float32")
            yield self.keys[start : start + size], self.header.encode(values)


def _read(file: Path) -> Array:
    try:
        return np.lib.format.open_memmap(file, mode="r")  # type: ignore[no-any-return, no-untyped-call, unused-ignore]
    except OSError as fault:
        raise StartupError(f"cannot read {file}: {fault.strerror}") from None
    except ValueError as fault:
        raise StartupError(f"{file} is not a whole .npy file of numbers, as numpy.save writes: {fault}") from None


def _described(array: Array) -> str:
    return f"{array.dtype} of shape {list(array.shape)}"

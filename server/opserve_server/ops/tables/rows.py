"""What every store of embedding rows shares: the header, and how a row is laid out. All is little-endian."""

import struct
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from opserve_protos.dtypes import Array
from opserve_server.base.errors import StartupError

FORMAT = 1
KEY = np.dtype("<u8")
MAGIC = b"OPSERVKV"
# The magic, the format, bits for each value, values in a row, rows, and a number that differs for each load.
_HEADER = struct.Struct("<8sHHIQQ")
HEADER_BYTES = _HEADER.size
_STEPS = 255


@dataclass(frozen=True)
class Header:
    bits: int
    width: int
    count: int
    edition: int

    @property
    def row(self) -> np.dtype[Any]:
        if self.bits == 8:
            return np.dtype([("min", "<f4"), ("max", "<f4"), ("values", "u1", (self.width,))])
        return np.dtype([("values", "<f4", (self.width,))])

    def pack(self) -> bytes:
        return _HEADER.pack(MAGIC, FORMAT, self.bits, self.width, self.count, self.edition)

    @classmethod
    def unpack(cls, data: bytes, place: str) -> Self:
        if len(data) != HEADER_BYTES or not data.startswith(MAGIC):
            raise StartupError(f"{place} is not an opserve table; make one with `opserve load-table`")
        _, version, bits, width, count, edition = _HEADER.unpack(data)
        if version != FORMAT:
            raise StartupError(f"{place} has table format {version}, and this opserve reads {FORMAT}; load it again")
        if bits not in (8, 32) or not width or not count:
            raise StartupError(f"{place} has a damaged header")
        return cls(bits, width, count, edition)

    def encode(self, values: Array) -> Array:
        rows = np.zeros(len(values), self.row)
        if self.bits == 8:
            rows["min"], rows["max"] = values.min(1), values.max(1)
            low, step = _grid(rows)
            values = np.rint((values - low) / np.where(step > 0, step, 1))
        rows["values"] = values
        return rows

    def decode(self, rows: Array) -> Array:
        if self.bits != 8:
            return rows["values"]
        low, step = _grid(rows)
        return np.asarray(low + rows["values"] * step, np.float32)


def _grid(rows: Array) -> tuple[Array, Array]:
    low = rows["min"].astype(np.float64)[:, np.newaxis]
    return low, (rows["max"][:, np.newaxis] - low) / _STEPS

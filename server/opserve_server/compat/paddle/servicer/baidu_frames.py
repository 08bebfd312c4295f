"""The framing of baidu_std: "PRPC", the size of the rest, the size of the meta, the meta, the payload."""

import asyncio
import struct
import time
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from opserve_protos.paddle.baidu_std_pb2 import Meta

_MAGIC = b"PRPC"
_SIZES = struct.Struct(">II")
_MAX_META_BYTES = 64 * 1024
# Slower than this counts as stalled, or a byte now and then would hold a connection for ever.
_MIN_BYTES_PER_S = 16 * 1024


class BrokenFraming(Exception):
    """There is no telling where the next frame starts, so the connection must end."""


class OtherProtocol(BrokenFraming):
    pass


def pack(meta: Meta, payload: bytes = b"") -> bytes:
    head = meta.SerializeToString()
    return b"".join((_MAGIC, _SIZES.pack(len(head) + len(payload), len(head)), head, payload))


class FrameReader:
    """A connection may idle between frames, but stall for only `patience_s` inside one. Raises BrokenFraming."""

    def __init__(self, stream: asyncio.StreamReader, patience_s: float) -> None:
        self._stream = stream
        self._patience_s = patience_s

    async def read_head(self) -> tuple[Meta, int] | None:
        """The next frame's meta and the size of its payload, to `read` or `skip`. None after the last frame."""
        if not (first := await self._stream.read(1)):
            return None
        if first + await self.read(len(_MAGIC) - 1) != _MAGIC:
            raise OtherProtocol("it does not speak baidu_std")
        size, meta_size = _SIZES.unpack(await self.read(_SIZES.size))
        if meta_size > min(size, _MAX_META_BYTES):
            raise BrokenFraming(f"a frame of {size} bytes has a meta of {meta_size}; the limit is {_MAX_META_BYTES}")
        try:
            return Meta.FromString(await self.read(meta_size)), size - meta_size
        except (DecodeError, UnicodeDecodeError):
            raise BrokenFraming("a frame's meta is not protobuf") from None

    async def read(self, size: int) -> bytes:
        return b"".join([chunk async for chunk in self._chunks(size)])

    async def skip(self, size: int) -> None:
        async for _ in self._chunks(size):
            pass

    async def _chunks(self, size: int) -> AsyncIterator[bytes]:
        received, started = 0, time.monotonic()
        while received < size:
            behind_s = max(time.monotonic() - started - received / _MIN_BYTES_PER_S, 0)
            try:
                async with asyncio.timeout(self._patience_s - behind_s):
                    chunk = await self._stream.read(size - received)
            except TimeoutError:
                raise BrokenFraming(f"a frame stalled for {self._patience_s:g} s (upload_timeout_s)") from None
            if not chunk:
                raise BrokenFraming("it ended inside a frame")
            received += len(chunk)
            yield chunk

"""Packs what waits to be written to a stream into few messages. A write costs far more than its bytes."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from opserve_protos.limits import STREAM_PACK_BYTES
from opserve_protos.tensors import WireBuffers

_MAX_BACKLOG = 8


class CoalescingWriter:
    """Producers `put` items; one writer iterates over serialized messages. Nothing waits on a timer."""

    def __init__(self) -> None:
        self._messages: deque[list[bytes]] = deque()
        self._last_bytes = 0
        self._closed = False
        self._changed = asyncio.Event()
        self._taken = asyncio.Event()

    def put(self, buffers: WireBuffers) -> None:
        """Add a message that has only repeated fields. It is copied now, so its arrays may change afterwards."""
        item = b"".join(buffers)
        if not self._messages or self._last_bytes + len(item) > STREAM_PACK_BYTES:
            self._messages.append([])
            self._last_bytes = 0
        self._messages[-1].append(item)
        self._last_bytes += len(item)
        self._changed.set()

    async def until_short(self) -> None:
        """Wait while the writer is far behind, as it is when the other end does not read."""
        while len(self._messages) > _MAX_BACKLOG:
            self._taken.clear()
            await self._taken.wait()

    def close(self) -> None:
        """End the iteration, after what is already here."""
        self._closed = True
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._messages or not self._closed:
            if self._messages:
                self._taken.set()
                yield b"".join(self._messages.popleft())
            else:
                self._changed.clear()
                await self._changed.wait()

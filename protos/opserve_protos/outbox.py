"""Packs what waits to be written to a stream into few messages. A write costs far more than its bytes."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

from opserve_protos.limits import STREAM_PACK_BYTES

_Message = TypeVar("_Message")
# What the envelope around one item adds, at most.
_ITEM_OVERHEAD_BYTES = 32
_MAX_BACKLOG = 32


class Outbox(Generic[_Message]):
    """Producers fill messages through `room_for`; one writer iterates. Nothing waits on a timer."""

    def __init__(self, new_message: Callable[[], _Message]) -> None:
        self._new_message = new_message
        self._messages: deque[_Message] = deque()
        self._last_bytes = 0
        self._closed = False
        self._changed = asyncio.Event()
        self._taken = asyncio.Event()

    def room_for(self, size: int) -> _Message:
        """A message that is not yet written. Add an item of `size` bytes to it before the next await."""
        size += _ITEM_OVERHEAD_BYTES
        if not self._messages or self._last_bytes + size > STREAM_PACK_BYTES:
            self._messages.append(self._new_message())
            self._last_bytes = 0
        self._last_bytes += size
        self._changed.set()
        return self._messages[-1]

    async def until_short(self) -> None:
        """Wait while the writer is far behind, as it is when the other end does not read."""
        while len(self._messages) > _MAX_BACKLOG:
            self._taken.clear()
            await self._taken.wait()

    def close(self) -> None:
        """End the iteration, after what is already here."""
        self._closed = True
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[_Message]:
        while self._messages or not self._closed:
            if self._messages:
                self._taken.set()
                yield self._messages.popleft()
            else:
                self._changed.clear()
                await self._changed.wait()

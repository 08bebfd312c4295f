"""The answer to a request that streams."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from opserve_protos.tensors import WireBuffers, size_of

# With this much unread, the scheduler pauses the op until the caller has caught up.
_MAX_UNREAD_BYTES = 2**20
_PART_OVERHEAD_BYTES = 1024


class StreamedAnswer(asyncio.Future[WireBuffers]):
    """Iterate to get each part, and then any error. The result is the last part, unless it is empty."""

    def __init__(self) -> None:
        super().__init__()
        self._unread: deque[WireBuffers] = deque()
        self._unread_bytes = 0
        self._caught_up: asyncio.Future[None] | None = None
        self._changed = asyncio.Event()
        self.add_done_callback(lambda _: self._changed.set())

    def add(self, part: WireBuffers) -> asyncio.Future[None] | None:
        """If this part puts the caller too far behind, returns a future that is done when it has caught up."""
        self._unread.append(part)
        self._unread_bytes += _PART_OVERHEAD_BYTES + size_of(part)
        self._changed.set()
        if self._unread_bytes <= _MAX_UNREAD_BYTES or self._caught_up:
            return None
        self._caught_up = self.get_loop().create_future()
        return self._caught_up

    async def __aiter__(self) -> AsyncIterator[WireBuffers]:
        while self._unread or not self.done():
            if self._unread:
                yield self._unread.popleft()
                continue
            if self._caught_up:
                self._caught_up.set_result(None)
            self._unread_bytes, self._caught_up = 0, None
            self._changed.clear()
            await self._changed.wait()
        if last := self.result():
            yield last

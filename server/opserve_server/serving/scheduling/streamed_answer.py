"""The answer to a request that streams."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from opserve_protos.messages import Response
from opserve_protos.tensors import byte_size

# With this much unread, the op is paused until the caller has caught up.
_MAX_UNREAD_BYTES = 2**20
_PART_OVERHEAD_BYTES = 1024


class Parts(asyncio.Future[Response]):
    """Iterate to get each part, and then any error. The result is the last part, unless it is empty."""

    def __init__(self, pause: Callable[[asyncio.Future[Response], bool], None]) -> None:
        super().__init__()
        self._pause = pause
        self._paused = False
        self._unread: deque[Response] = deque()
        self._unread_bytes = 0
        self._changed = asyncio.Event()
        self.add_done_callback(lambda _: self._changed.set())

    def add(self, part: Response) -> None:
        self._unread.append(part)
        self._unread_bytes += _PART_OVERHEAD_BYTES + sum(map(byte_size, part.outputs.values()))
        self._changed.set()
        if self._unread_bytes > _MAX_UNREAD_BYTES and not self._paused:
            self._paused = True
            self._pause(self, True)

    async def __aiter__(self) -> AsyncIterator[Response]:
        while self._unread or not self.done():
            if self._unread:
                yield self._unread.popleft()
                continue
            self._unread_bytes = 0
            if self._paused:
                self._paused = False
                self._pause(self, False)
            self._changed.clear()
            await self._changed.wait()
        if (last := self.result()).outputs or last.timings_ms:
            yield last

"""Reads a request's whole body, within limits on its size and on time, and notices a caller who leaves."""

import asyncio
import contextlib
import gzip
import io
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias, cast

from opserve_protos.errors import Cancelled, InvalidArgument, Overloaded, RequestTimeout, TooLarge, UnsupportedEncoding
from opserve_protos.wording import shown
from opserve_proxy.settings import Settings

Receive: TypeAlias = Callable[[], Awaitable[dict[str, Any]]]

# Slower than this counts as stalled, or a byte now and then would hold a connection for ever.
_MIN_BYTES_PER_S = 16 * 1024
# Some clients read no reply until they have sent everything, and would see only a broken pipe.
_DISCARD_S = 2.0
_WATCH_S = 0.1
_INFLATE_STEP_BYTES = 2**20
# Joining more than this on the event loop would hold up other requests.
_INLINE_JOIN_BYTES = 4 * 2**20


class Caller:
    """The far end of one request. It cancels the task that made it if the caller hangs up while it waits.

    One timer serves both for that and for a stalled upload, and most requests are answered before it fires.
    """

    __slots__ = ("_handler", "_pending", "_receive", "_settings", "_stalled", "_upload_due_at", "left")

    def __init__(self, receive: Receive, settings: Settings) -> None:
        self.left = self._stalled = False
        self._receive, self._settings = receive, settings
        self._pending: asyncio.Handle | asyncio.Task[None] | None = None

    async def read_body(self, environ: dict[str, Any], hold: Callable[[int], None]) -> bytes:
        """The body, decompressed. Raises a ServingError."""
        limit, length = self._settings.max_body_size, environ.get("CONTENT_LENGTH", "")
        declared = int(length) if length.isdigit() else None
        if declared is not None and declared > limit:
            await self.discard_body(environ)
            raise _too_large(f"the body has {declared} bytes", limit)
        body = await self._receive_all(declared, hold)
        if (encoding := environ.get("HTTP_CONTENT_ENCODING", "").strip().lower()) in ("", "identity"):
            return body
        if encoding not in _INFLATERS:
            raise UnsupportedEncoding(
                f"Content-Encoding is {shown(encoding)}; send the body plain, or as gzip or deflate"
            )
        hold(await asyncio.to_thread(_inflated_size, body, encoding, limit))
        return await asyncio.to_thread(b"".join, _INFLATERS[encoding](body))

    async def discard_body(self, environ: dict[str, Any]) -> None:
        self.stop_watching()
        # A client that waits for our go-ahead has sent nothing yet.
        if "HTTP_EXPECT" in environ:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_S):
                while (await self._receive()).get("more_body"):
                    pass

    def stop_watching(self) -> None:
        if self._pending:
            self._pending.cancel()
            self._pending = None

    async def _receive_all(self, declared: int | None, hold: Callable[[int], None]) -> bytes:
        loop, patience_s = asyncio.get_running_loop(), self._settings.upload_timeout_s
        chunks, size, started = [], 0, time.monotonic()
        self._handler = cast("asyncio.Task[None]", asyncio.current_task(loop))
        self._upload_due_at: float | None = started + patience_s
        self._pending = loop.call_later(_WATCH_S, self._look)
        try:
            while (message := await self._receive())["type"] == "http.request":
                chunks.append(chunk := message.get("body", b""))
                if (size := size + len(chunk)) > self._settings.max_body_size:
                    raise _too_large("the body is too large", self._settings.max_body_size)
                hold(len(chunk))
                if not message.get("more_body"):
                    break
                self._upload_due_at = patience_s + min(time.monotonic(), started + size / _MIN_BYTES_PER_S)
        except (TooLarge, Overloaded):
            chunks.clear()
            if message.get("more_body"):
                await self.discard_body({})
            raise
        except asyncio.CancelledError:
            if not self._stalled or self._handler.uncancel():
                raise
            raise RequestTimeout(
                f"the upload stalled after {size} bytes; the limit is {patience_s:g} s (upload_timeout_s)"
            ) from None
        self._upload_due_at = None
        if message["type"] != "http.request" or size < (declared or 0):
            promised = "" if declared is None else f", short of its Content-Length of {declared}"
            raise Cancelled(f"the body ended after {size} bytes{promised}")
        return b"".join(chunks) if size <= _INLINE_JOIN_BYTES else await asyncio.to_thread(b"".join, chunks)

    def _look(self) -> None:
        if self._upload_due_at is None:
            self._pending = asyncio.create_task(self._until_hung_up())
        elif time.monotonic() < self._upload_due_at:
            self._pending = asyncio.get_running_loop().call_later(_WATCH_S, self._look)
        else:
            self._stalled = True
            self._handler.cancel()

    async def _until_hung_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.left = True
        self._handler.cancel()


def _gzip_pieces(body: bytes) -> Iterator[bytes]:
    with gzip.open(io.BytesIO(body)) as stream:
        while piece := stream.read(_INFLATE_STEP_BYTES):
            yield piece


def _deflate_pieces(body: bytes) -> Iterator[bytes]:
    stream, source = zlib.decompressobj(), io.BytesIO(body)
    while not stream.eof:
        data = stream.unconsumed_tail or source.read(_INFLATE_STEP_BYTES)
        if not (piece := stream.decompress(data, _INFLATE_STEP_BYTES)) and not data and not stream.eof:
            raise EOFError("it ends early")
        yield piece
    if stream.unused_data or source.read(1):
        raise EOFError("there are bytes after its end")


_INFLATERS = {"gzip": _gzip_pieces, "x-gzip": _gzip_pieces, "deflate": _deflate_pieces}


def _inflated_size(body: bytes, encoding: str, limit: int) -> int:
    """Keeps nothing, so that a small body which inflates hugely costs no memory."""
    size = 0
    try:
        for piece in _INFLATERS[encoding](body):
            if (size := size + len(piece)) > limit:
                raise _too_large("the body is too large once decompressed", limit)
    except (OSError, EOFError, zlib.error) as fault:
        raise InvalidArgument(f"Content-Encoding is {encoding}, but the body is not: {fault}") from None
    return size


def _too_large(what: str, limit: int) -> TooLarge:
    return TooLarge(f"{what}; the limit is {limit} bytes (max_body_size)")

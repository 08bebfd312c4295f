"""Reads a request's whole body, within limits on its size and on time."""

import asyncio
import contextlib
import gzip
import io
import zlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

from opserve_protos.errors import Cancelled, InvalidArgument, Overloaded, RequestTimeout, TooLarge, UnsupportedEncoding
from opserve_protos.wording import shown
from opserve_proxy.settings import Settings

Receive: TypeAlias = Callable[[], Awaitable[dict[str, Any]]]

# Slower than this counts as stalled, or a byte now and then would hold a connection for ever.
_MIN_BYTES_PER_S = 16 * 1024
# Some clients read no reply until they have sent everything, and would see only a broken pipe.
_DISCARD_S = 2.0
_INFLATE_STEP_BYTES = 2**20
# Joining more than this on the event loop would hold up other requests.
_INLINE_JOIN_BYTES = 4 * 2**20


async def read_body(
    receive: Receive, environ: dict[str, Any], settings: Settings, hold: Callable[[int], None]
) -> bytes:
    """The body, decompressed. Raises a ServingError."""
    limit = settings.max_body_size
    declared = int(environ["CONTENT_LENGTH"]) if environ.get("CONTENT_LENGTH", "").isdigit() else None
    if declared is not None and declared > limit:
        await discard(receive, environ)
        raise _too_large(f"the body has {declared} bytes", limit)
    body = await _receive_all(receive, declared, settings, hold)

    encoding = environ.get("HTTP_CONTENT_ENCODING", "").strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in _INFLATERS:
        raise UnsupportedEncoding(f"Content-Encoding is {shown(encoding)}; send the body plain, or as gzip or deflate")
    hold(await asyncio.to_thread(_inflated_size, body, encoding, limit))
    return await asyncio.to_thread(b"".join, _INFLATERS[encoding](body))


async def _receive_all(
    receive: Receive, declared: int | None, settings: Settings, hold: Callable[[int], None]
) -> bytes:
    clock, patience_s = asyncio.get_running_loop().time, settings.upload_timeout_s
    chunks, size, started = [], 0, clock()
    try:
        async with asyncio.timeout_at(started + patience_s) as timeout:
            while (message := await receive())["type"] == "http.request":
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                more = message.get("more_body")
                try:
                    if size > settings.max_body_size:
                        raise _too_large("the body is too large", settings.max_body_size)
                    hold(len(chunks[-1]))
                except (TooLarge, Overloaded):
                    chunks.clear()
                    timeout.reschedule(None)
                    if more:
                        await discard(receive, {})
                    raise
                if not more:
                    break
                timeout.reschedule(patience_s + min(clock(), started + size / _MIN_BYTES_PER_S))
    except TimeoutError:
        raise RequestTimeout(
            f"the upload stalled after {size} bytes; the limit is {patience_s:g} s (upload_timeout_s)"
        ) from None
    if message["type"] != "http.request" or size < (declared or 0):
        promised = "" if declared is None else f", short of its Content-Length of {declared}"
        raise Cancelled(f"the body ended after {size} bytes{promised}")
    return b"".join(chunks) if size <= _INLINE_JOIN_BYTES else await asyncio.to_thread(b"".join, chunks)


async def discard(receive: Receive, environ: dict[str, Any]) -> None:
    # A client that waits for our go-ahead has sent nothing yet.
    if "HTTP_EXPECT" in environ:
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DISCARD_S):
            while (await receive()).get("more_body"):
                pass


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

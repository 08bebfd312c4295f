"""Answers requests with large bodies in a second process.

A parser holds the interpreter's lock until it is done, so on a thread it would still stop every other request.
The offload process runs the same app, with a connection of its own to the servers. It starts with the first large
body and exits once none has come for a while, which returns all its memory.

Each request has a socket of its own. A line of JSON and the body go out, and a line of JSON and the reply's body
come back. Closing the socket cancels the request.
"""

import asyncio
import contextlib
import random
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncGenerator
from typing import Any

import numpy as np
import orjson
from flask import Response

from opserve_common.json_text import json_line
from opserve_protos.callers import CALLER, Caller
from opserve_protos.errors import Unavailable
from opserve_proxy.app import App
from opserve_proxy.replies import StreamedReply

# Up to these, a body takes the interpreter for a few tens of milliseconds at most.
_MOST_BYTES, _MOST_VALUES, _MOST_KEYS = 16 * 2**20, 2**18, 2**14
_BLOCK_BYTES, _ONE_BLOCK_IN = 1021, 16
_IDLE_S = 5.0
_CHUNK_BYTES = 2**20


def is_large(body: bytes) -> bool:
    if not 4 * _MOST_KEYS < len(body) <= _MOST_BYTES:
        return len(body) > _MOST_BYTES
    # Reading all of it would take a tenth as long as parsing it, so a random share of its blocks stands for the rest.
    blocks = np.frombuffer(body, np.uint8, len(body) // _BLOCK_BYTES * _BLOCK_BYTES).reshape(-1, _BLOCK_BYTES)
    sample = blocks[random.randrange(_ONE_BLOCK_IN) :: _ONE_BLOCK_IN].ravel()
    commas, colons = (_ONE_BLOCK_IN * int(np.count_nonzero(sample == mark)) for mark in b",:")
    # Binary tensors hold colons too, so a slower count confirms the quick one.
    return commas > _MOST_VALUES or (colons > _MOST_KEYS and body.count(b'":') > _MOST_KEYS)


class Offload:
    """The proxy process's end."""

    def __init__(self) -> None:
        self._control: socket.socket | None = None
        self._open = 0
        self._idle: asyncio.TimerHandle | None = None

    async def respond(self, environ: dict[str, Any], body: bytes, arrived_at: float) -> Response:
        """`App.respond`, in the other process. Raises Unavailable."""
        chunks = self._exchange(json_line([environ, len(body), arrived_at, list(CALLER.get())]), body)
        try:
            status, headers = orjson.loads(await anext(chunks))
        except (OSError, orjson.JSONDecodeError):
            await chunks.aclose()
            raise Unavailable(
                "the proxy's process for large bodies ended before it answered; it may have run out of memory"
            ) from None
        reply = StreamedReply(status=status, headers=headers)
        reply.chunks = chunks
        return reply

    async def _exchange(self, head: bytes, body: bytes) -> AsyncGenerator[bytes, None]:
        """Gives the reply's line of JSON, and then its body."""
        if self._idle:
            self._idle.cancel()
        self._open += 1
        try:
            reader, writer = await asyncio.open_unix_connection(sock=self._connect(), limit=_CHUNK_BYTES)
            try:
                writer.write(head)
                writer.write(body)
                yield await reader.readline()
                while chunk := await reader.read(_CHUNK_BYTES):
                    yield chunk
            finally:
                writer.transport.abort()
        finally:
            self._open -= 1
            if not self._open:
                self._idle = asyncio.get_running_loop().call_later(_IDLE_S, self._stop)

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control or self._start(), [b"."], [theirs.fileno()])
            except ConnectionError:
                self._stop()
                socket.send_fds(self._start(), [b"."], [theirs.fileno()])
        return ours

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen([sys.executable, "-P", "-m", "opserve_proxy", "offload"], stdin=theirs.fileno())
        threading.Thread(target=process.wait, daemon=True).start()
        ours.setblocking(False)
        self._control = ours
        return ours

    def _stop(self) -> None:
        if self._control:
            self._control.close()
            self._control = None


async def serve_offloaded(app: App) -> None:
    """The other end. It takes a socket for each request from standard input, until that is closed."""
    with socket.socket(fileno=sys.stdin.fileno()) as control:
        async with asyncio.TaskGroup() as requests:
            while sockets := (await asyncio.to_thread(socket.recv_fds, control, 1, 1))[1]:
                requests.create_task(_answer(app, socket.socket(fileno=sockets[0])))


async def _answer(app: App, connection: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_CHUNK_BYTES)
    with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
        environ, size, arrived_at, caller = orjson.loads(await reader.readuntil())
        CALLER.set(Caller(*caller))
        replying = asyncio.create_task(_reply(app, environ, await reader.readexactly(size), arrived_at, writer))
        try:
            await reader.read()
        finally:
            replying.cancel()


async def _reply(app: App, environ: dict[str, Any], body: bytes, arrived_at: float, to: asyncio.StreamWriter) -> None:
    with contextlib.closing(to), contextlib.suppress(ConnectionError):
        response = await app.respond(environ, body, arrived_at)
        to.write(json_line([response.status_code, list(response.headers)]))
        if not isinstance(response, StreamedReply):
            to.write(response.get_data())
            return
        async with contextlib.aclosing(response.chunks):
            async for chunk in response.chunks:
                to.write(chunk)
                await to.drain()

"""Messages over the socket between the server and a worker: a length, then a pickle.

Both ends are our own processes, so pickle is safe here. Nothing from a caller is ever unpickled.
"""

import asyncio
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, cast

_LENGTH = struct.Struct("<Q")


def _frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


class WorkerEnd:
    """Blocking, and safe between threads."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._reader = self._socket.makefile("rb")
        self._reading, self._writing = threading.Lock(), threading.Lock()

    def receive(self) -> Any:
        """The next message, or None once the server has hung up."""
        with self._reading:
            header = self._reader.read(_LENGTH.size)
            payload = self._reader.read(_LENGTH.unpack(header)[0]) if header else b""
        return pickle.loads(payload) if payload else None

    def send(self, message: object) -> None:
        frame = _frame(message)
        with self._writing:
            self._socket.sendall(frame)


class ServerEnd(asyncio.Protocol):
    def __init__(self, on_message: Callable[[Any], None]) -> None:
        self._on_message = on_message
        self._buffer = bytearray()
        self.closed = asyncio.Event()

    def send(self, message: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(_frame(message))

    def hang_up(self) -> None:
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            with memoryview(buffer) as view:
                message = pickle.loads(view[_LENGTH.size : end])
            del buffer[:end]
            self._on_message(message)

"""Messages between our own processes: small ones on a socket, and large buffers in shared memory.

Both ends are ours, so pickle is safe here. Nothing from a caller is ever unpickled.
A slot's memory file holds its batch and then the answer. The files have no name, so they cannot
outlive the two processes. Between machines there are none, and everything goes on the socket.
"""

import asyncio
import os
import pickle
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

from opserve_protos.tensors import WireBuffers

_LENGTH = struct.Struct("<Q")
# Below this, the socket is quicker.
_SHARED_FROM_BYTES = 32 * 1024
# A slot's file keeps this much between messages, since fresh pages are slow to get.
_KEPT_BYTES = 8 * 2**20


def sendable(buffers: WireBuffers) -> WireBuffers:
    """`buffers` as a message can hold them. Large ones are copied once, straight into shared memory."""
    return [
        bytes(each) if len(each) < _SHARED_FROM_BYTES else cast(memoryview, pickle.PickleBuffer(each))
        for each in buffers
    ]


class _Codec:
    def __init__(self, slot_files: Sequence[int]) -> None:
        self._slot_files = slot_files

    def frame(self, message: Any, slot: int | None) -> bytes:
        """With a `slot` that has a file, large buffers are left there."""
        sizes: list[int] = []

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            if slot is None or slot >= len(self._slot_files):
                return True
            data, offset = buffer.raw(), sum(sizes)
            sizes.append(len(data))
            while data:
                written = os.pwrite(self._slot_files[slot], data, offset)
                data, offset = data[written:], offset + written
            return False

        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inline)
        payload = pickle.dumps((slot, sizes, body), pickle.HIGHEST_PROTOCOL)
        return _LENGTH.pack(len(payload)) + payload

    def message(self, payload: bytes | memoryview) -> Any:
        slot, sizes, body = pickle.loads(payload)
        buffers, offset = [], 0
        for size in sizes:
            # A copy, so that nothing changes when the slot is used again.
            buffers.append(os.pread(self._slot_files[slot], size, offset))
            offset += size
        if offset > _KEPT_BYTES:
            os.ftruncate(self._slot_files[slot], _KEPT_BYTES)
        return pickle.loads(body, buffers=buffers)


class BlockingChannel:
    """The end in a process that has no event loop. Any thread may send, but only one at a time may receive."""

    def __init__(self, descriptor: int, slot_files: Sequence[int] = ()) -> None:
        for inherited in (descriptor, *slot_files):
            os.set_inheritable(inherited, False)
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._codec = _Codec(slot_files)
        self.frame = self._codec.frame
        self._writing = threading.Lock()

    def receive(self) -> Any:
        """The next message, or None once the other end has hung up."""
        header = self._reader.read(_LENGTH.size)
        return self._codec.message(self._reader.read(_LENGTH.unpack(header)[0])) if header else None

    def send(self, message: object) -> None:
        self.send_frame(self.frame(message, None))

    def send_frame(self, frame: bytes) -> None:
        with self._writing:
            self._socket.sendall(frame)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


class AsyncChannel(asyncio.Protocol):
    """The end on an event loop. The slots' files close with the connection."""

    def __init__(self, receiver: Callable[[Any], None], slot_files: Sequence[int] = ()) -> None:
        self._receiver, self._slot_files = receiver, slot_files
        self._codec = _Codec(slot_files)
        self._buffer = bytearray()
        self.closed = asyncio.Event()

    async def connect(self, connection: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, connection)

    def send(self, message: object, slot: int | None = None) -> None:
        if not self._transport.is_closing():
            self._transport.write(self._codec.frame(message, slot))

    def hang_up(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        for file in self._slot_files:
            os.close(file)
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            with memoryview(buffer) as view:
                message = self._codec.message(view[_LENGTH.size : end])
            del buffer[:end]
            self._receiver(message)

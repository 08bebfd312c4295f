"""GeneralModelService over baidu_std, the only protocol of Paddle Serving's default client."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from opserve_common.paddle.general_model import SERVICE
from opserve_protos import errors
from opserve_protos.paddle.baidu_std_pb2 import Meta
from opserve_protos.wording import listed, shown
from opserve_server.base.addresses import address
from opserve_server.base.config.schema import ServerSettings
from opserve_server.base.errors import explaining
from opserve_server.compat.paddle.servicer.baidu_frames import BrokenFraming, FrameReader, OtherProtocol, pack
from opserve_server.compat.paddle.servicer.services import PaddleServicer
from opserve_server.serving.models.manager import ModelManager

_log = logging.getLogger(__name__)
# A connection with this many unanswered calls, or with more than max_body_size in them, is not read.
_MAX_CALLS = 1024
# brpc's own numbers. Its client tries another server after _STOPPING and after Overloaded's.
_INTERNAL, _STOPPING = 2001, 2003
_ERROR_CODES = {"NOT_FOUND": 1002, "DEADLINE_EXCEEDED": 1008, "OVERLOADED": 2004} | dict.fromkeys(
    ("INVALID_ARGUMENT", "TOO_LARGE", "UNSUPPORTED_ENCODING"), 1003
)
# An old server spoke HTTP on this same port.
_REPLY_TO_HTTP = (
    b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n"
    b'{"error": {"code": "INVALID_ARGUMENT", "message": "this is --brpc-port, which speaks only baidu_std; '
    b'send HTTP to --port, and gRPC to --grpc-port", "request_id": ""}}\n'
)


class BaiduStdServer:
    def __init__(self, manager: ModelManager, settings: ServerSettings, stopping: asyncio.Event) -> None:
        self._manager = manager
        self._settings = settings
        self._servicer = PaddleServicer(manager, stopping)
        # Each connection's unanswered calls, with their sizes.
        self._calls: dict[asyncio.StreamWriter, dict[asyncio.Task[None], int]] = {}

    @contextlib.asynccontextmanager
    async def listening(self, port: int, flush_s: float) -> AsyncIterator[None]:
        """On exit, replies that are on their way have `flush_s` to leave. Raises StartupError."""
        with explaining(f"cannot listen on {address(self._settings.host, port)}: ", catch=OSError):
            listener = await asyncio.start_server(self._serve, self._settings.host, port, backlog=4096)
        try:
            yield
        finally:
            listener.close()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(flush_s):
                    await asyncio.gather(*(self._flush(writer) for writer in self._calls), return_exceptions=True)
            for writer in list(self._calls):
                writer.transport.abort()

    async def _flush(self, writer: asyncio.StreamWriter) -> None:
        if calls := self._calls.get(writer):
            await asyncio.wait(calls)
        writer.close()
        await writer.wait_closed()

    async def _serve(self, stream: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        calls = self._calls[writer] = {}
        try:
            await self._read_calls(FrameReader(stream, self._settings.upload_timeout_s), writer)
        except BrokenFraming as fault:
            _log.info("closing a connection to --brpc-port: %s", fault)
            if isinstance(fault, OtherProtocol):
                _send(writer, _REPLY_TO_HTTP)
        except OSError:
            pass
        finally:
            del self._calls[writer]
            for call in calls:
                call.cancel()
            writer.close()

    async def _read_calls(self, frames: FrameReader, writer: asyncio.StreamWriter) -> None:
        calls = self._calls[writer]
        while head := await frames.read_head():
            meta, size = head
            try:
                _check_call(meta)
                self._servicer.check_size(size)
            except errors.ServingError as error:
                _send(writer, self._failure(meta, error))
                await frames.skip(size)
            else:
                call = asyncio.create_task(self._answer(meta, await frames.read(size), writer))
                calls[call] = size
                call.add_done_callback(calls.pop)
            while len(calls) >= _MAX_CALLS or sum(calls.values()) > self._settings.max_body_size:
                await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            # A caller that reads no replies gets to send no more calls.
            if writer.is_closing():
                return
            await writer.drain()

    async def _answer(self, meta: Meta, payload: bytes, writer: asyncio.StreamWriter) -> None:
        try:
            reply = await self._servicer.answer_general(payload)
            _send(writer, pack(Meta(correlation_id=meta.correlation_id, outcome=Meta.Outcome()), reply))
        except errors.ServingError as error:
            _send(writer, self._failure(meta, error))

    def _failure(self, meta: Meta, error: errors.ServingError) -> bytes:
        stopping = self._manager.draining and isinstance(error, errors.Unavailable)
        code = _STOPPING if stopping else _ERROR_CODES.get(error.code, _INTERNAL)
        text = f"{error.code}: {error.message}" + (f" (request_id {error.request_id})" if error.request_id else "")
        return pack(Meta(correlation_id=meta.correlation_id, outcome=Meta.Outcome(error_code=code, error_text=text)))


def _check_call(meta: Meta) -> None:
    service, method = meta.call.service, meta.call.method
    if service not in (SERVICE.full_name, SERVICE.name) or method not in SERVICE.methods_by_name:
        raise errors.NotFound(
            f"unknown method {shown(method)} of {shown(service)}; this port has "
            f"{listed(list(SERVICE.methods_by_name))} of {shown(SERVICE.full_name)}"
        )
    if meta.compression:
        raise errors.UnsupportedEncoding(f"the call has compress_type {meta.compression}; send it uncompressed")


def _send(writer: asyncio.StreamWriter, data: bytes) -> None:
    if not writer.is_closing():
        writer.write(data)

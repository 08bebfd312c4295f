"""The caller's end of PredictStream: many predictions at once over one call."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import grpc

from opserve_client.transport import deadline_passed
from opserve_protos.coalescing_writer import CoalescingWriter
from opserve_protos.errors import ServingError, Unavailable, error_from_code
from opserve_protos.tensors import WireBuffers, extended, nested
from opserve_protos.v1 import inference_pb2 as pb


class SharedStream:
    """Once `ended`, every call on it has been answered, and its owner opens another."""

    def __init__(self, call: Any, endpoint: str, as_error: Callable[[grpc.RpcError], ServingError]) -> None:
        self.ended = False
        self._call = call
        self._endpoint = endpoint
        self._as_error = as_error
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[pb.PredictResponse]] = {}
        self._requests = CoalescingWriter()
        self._writer = asyncio.create_task(self._write())
        self._reader = asyncio.create_task(self._read())

    @property
    def idle(self) -> bool:
        return not self._waiting

    async def predict(self, request: WireBuffers, timeout_s: float | None) -> pb.PredictResponse:
        loop, call_id = asyncio.get_running_loop(), next(self._ids)
        timer = None if timeout_s is None else loop.call_later(timeout_s, self._expire, call_id)
        reply: asyncio.Future[pb.PredictResponse] = loop.create_future()
        self._waiting[call_id] = reply
        call = pb.StreamRequest.Call(id=call_id, timeout_s=timeout_s or 0)
        self._requests.put(
            nested(pb.StreamRequest.CALLS_FIELD_NUMBER, extended(call, call.REQUEST_FIELD_NUMBER, request))
        )
        try:
            return await reply
        finally:
            if timer is not None:
                timer.cancel()
            if self._waiting.pop(call_id, None) is not None:
                self._requests.put([pb.StreamRequest(cancel=[call_id]).SerializeToString()])

    def report_refusal(self, model: str, code: str) -> None:
        refusal = pb.StreamRequest.Refusal(model=model, code=code)
        self._requests.put([pb.StreamRequest(refusals=[refusal]).SerializeToString()])

    async def close(self, why: str) -> None:
        self._reader.cancel()
        self._end(Unavailable(why))
        await asyncio.wait([self._reader])

    def _expire(self, call_id: int) -> None:
        if (reply := self._waiting.get(call_id)) and not reply.done():
            reply.set_exception(deadline_passed(self._endpoint))

    async def _write(self) -> None:
        # The reader reports why the stream broke.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            await self._call.wait_for_connection()
            async for message in self._requests:
                await self._call.write(message)

    async def _read(self) -> None:
        try:
            async for message in self._call:
                for reply in message.replies:
                    self._deliver(reply)
        except grpc.RpcError as failure:
            self._end(self._as_error(failure))
        finally:
            self._end(Unavailable(f"the stream to {self._endpoint} ended before the reply came"))

    def _deliver(self, reply: pb.StreamResponse.Reply) -> None:
        waiter = self._waiting.pop(reply.id, None)
        if waiter is None or waiter.done():
            return
        if reply.HasField("error"):
            error = reply.error
            waiter.set_exception(error_from_code(error.code, error.message, error.request_id, error.reason))
        else:
            waiter.set_result(reply.response)

    def _end(self, error: ServingError) -> None:
        self.ended = True
        self._writer.cancel()
        self._call.cancel()
        while self._waiting:
            _, waiter = self._waiting.popitem()
            if not waiter.done():
                waiter.set_exception(type(error)(error.message))

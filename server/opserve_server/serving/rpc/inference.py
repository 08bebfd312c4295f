"""The servicer of opserve's own gRPC service."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import grpc

from opserve_common.coalescing_writer import CoalescingWriter
from opserve_protos.errors import InvalidArgument, ServingError
from opserve_protos.messages import SERVICE, Request, Response, request_id_from
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.wire_buffers import extended, nested
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.rpc.common import (
    Context,
    abort,
    as_serving_error,
    check_request_size,
    deadline_after,
    response_size,
    with_size,
)
from opserve_server.serving.scheduling.streamed_answer import Parts

_Submit = Callable[[pb.PredictRequest, int, str, float | None], asyncio.Future[Response]]


class InferenceServicer:
    def __init__(self, manager: ModelManager, max_request_bytes: int, stopping: asyncio.Event) -> None:
        self._stopping = stopping
        self._manager = manager
        self._max_request_bytes = max_request_bytes

    def handler(self) -> Any:
        """The generated one takes and gives only whole messages."""
        unary, sized = grpc.unary_unary_rpc_method_handler, with_size(pb.PredictRequest)
        handlers: dict[str, Any] = {
            "Predict": unary(self.Predict, sized),
            "PredictStream": grpc.stream_stream_rpc_method_handler(self.PredictStream, with_size(pb.StreamRequest)),
            "PredictParts": grpc.unary_stream_rpc_method_handler(self.PredictParts, sized),
            "GetMetadata": unary(self.GetMetadata, pb.MetadataRequest.FromString, pb.ModelMetadata.SerializeToString),
            "GetStatus": unary(self.GetStatus, pb.StatusRequest.FromString, pb.ServerStatus.SerializeToString),
            "GetMetrics": unary(self.GetMetrics, pb.MetricsRequest.FromString, pb.Metrics.SerializeToString),
        }
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    async def Predict(self, received: tuple[pb.PredictRequest, int], context: Context) -> bytes:
        message, size = received
        request_id = request_id_from(message.request_id)
        try:
            response = await self._submit(message, size, request_id, context.time_remaining())
            response_size(response)
            return b"".join(response.to_wire())
        except Exception as failure:
            await abort(context, failure, request_id)

    async def PredictStream(
        self, messages: AsyncIterator[tuple[pb.StreamRequest, int]], context: Context
    ) -> AsyncIterator[bytes]:
        await context.send_initial_metadata(())
        stream = _Stream(self._submit, self._manager.count_refusal, self._max_request_bytes)
        reader = asyncio.create_task(stream.read(messages))
        closer = asyncio.create_task(self._stopping.wait())
        closer.add_done_callback(lambda _: reader.cancel())
        try:
            async for message in stream.outbox:
                yield message
        finally:
            closer.cancel()
            stream.abandon()

    async def PredictParts(self, received: tuple[pb.PredictRequest, int], context: Context) -> AsyncIterator[bytes]:
        message, size = received
        request_id = request_id_from(message.request_id)
        try:
            parts = cast(Parts, self._submit(message, size, request_id, context.time_remaining(), stream=True))
            # A caller that leaves while a part is being written never resumes this generator.
            context.add_done_callback(lambda _: parts.cancel())  # type: ignore[arg-type]
            async for part in parts:
                response_size(part)
                yield b"".join(part.to_wire())
        except Exception as failure:
            await abort(context, failure, request_id)

    async def GetMetadata(self, message: pb.MetadataRequest, context: Context) -> pb.ModelMetadata:
        try:
            return self._manager.find(message.model, message.version).metadata._to_proto()
        except Exception as failure:
            await abort(context, failure)

    async def GetStatus(self, message: pb.StatusRequest, context: Context) -> pb.ServerStatus:
        return self._manager.status()._to_proto()

    async def GetMetrics(self, message: pb.MetricsRequest, context: Context) -> pb.Metrics:
        return pb.Metrics(text=self._manager.metrics_text())

    def _submit(
        self, message: pb.PredictRequest, size: int, request_id: str, timeout_s: float | None, stream: bool = False
    ) -> asyncio.Future[Response]:
        try:
            check_request_size(size, self._max_request_bytes)
            request = Request.from_proto(message, request_id, deadline_after(timeout_s), stream)
        except ServingError as error:
            self._manager.count_refusal(message.model, message.version, error.code)
            raise
        return self._manager.submit(request)


class _Stream:
    """The calls of one PredictStream. A call costs a future and no task."""

    def __init__(self, submit: _Submit, count_refusal: Callable[[str, str, str], None], max_request_bytes: int) -> None:
        self.outbox = CoalescingWriter()
        self._max_request_bytes = max_request_bytes
        self._submit = submit
        self._count_refusal = count_refusal
        self._unanswered: dict[int, asyncio.Future[Response]] = {}

    async def read(self, messages: AsyncIterator[tuple[pb.StreamRequest, int]]) -> None:
        try:
            async for message, size in messages:
                for call in message.calls:
                    # If the whole message is within the limit, so is each call.
                    self._begin(call, size if size <= self._max_request_bytes else call.request.ByteSize())
                for call_id in message.cancel:
                    if answer := self._unanswered.pop(call_id, None):
                        answer.cancel()
                for refusal in message.refusals:
                    self._count_refusal(refusal.model, "", refusal.code)
                await self.outbox.until_short()
            if self._unanswered:
                await asyncio.wait(self._unanswered.values())
        finally:
            self.outbox.close()

    def abandon(self) -> None:
        for answer in self._unanswered.values():
            answer.cancel()

    def _begin(self, call: pb.StreamRequest.Call, size: int) -> None:
        request_id = request_id_from(call.request.request_id)
        try:
            if call.id in self._unanswered:
                raise InvalidArgument(f"call id {call.id} is already in use on this stream")
            answer = self._unanswered[call.id] = self._submit(call.request, size, request_id, call.timeout_s or None)
        except Exception as failure:
            self._fail(call.id, request_id, failure)
        else:
            answer.add_done_callback(functools.partial(self._finish, call.id, request_id))

    def _finish(self, call_id: int, request_id: str, answer: asyncio.Future[Response]) -> None:
        if self._unanswered.get(call_id) is answer:
            del self._unanswered[call_id]
        if answer.cancelled():
            return
        try:
            response = answer.result()
            response_size(response)
            reply = pb.StreamResponse.Reply(id=call_id)
            pieces = extended(reply, reply.RESPONSE_FIELD_NUMBER, response.to_wire())
            self.outbox.put(nested(pb.StreamResponse.REPLIES_FIELD_NUMBER, pieces))
        except Exception as failure:
            self._fail(call_id, request_id, failure)

    def _fail(self, call_id: int, request_id: str, failure: Exception) -> None:
        error = as_serving_error(failure, request_id)
        message = pb.Error(code=error.code, message=error.message, request_id=request_id, reason=error.reason)
        self.outbox.put(
            [pb.StreamResponse(replies=[pb.StreamResponse.Reply(id=call_id, error=message)]).SerializeToString()]
        )

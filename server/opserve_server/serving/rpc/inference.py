"""The servicer of opserve's own gRPC service. It decodes no tensor, in a request or in a reply."""

import asyncio
import functools
from collections.abc import AsyncIterator
from typing import Any

import grpc

from opserve_protos.coalescing_writer import CoalescingWriter
from opserve_protos.errors import InvalidArgument, PermissionDenied
from opserve_protos.messages import SERVICE, SequenceStep, request_id_from
from opserve_protos.tensors import WireBuffers, extended, nested, take_data
from opserve_protos.v1 import inference_pb2 as pb
from opserve_server.base.addresses import is_loopback, numeric_host
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.rpc.servicer import Context, Servicer, abort, as_serving_error, deadline_after, unary
from opserve_server.serving.scheduling.streamed_answer import StreamedAnswer


class InferenceServicer(Servicer):
    reflected_services = (SERVICE,)
    admin_methods = (f"/{SERVICE}/ChangeRollout",)

    def services(self) -> dict[str, dict[str, Any]]:
        """The generated servicer gives only whole messages."""
        handlers = {
            "Predict": grpc.unary_unary_rpc_method_handler(self.Predict, pb.PredictRequest.FromString),
            "PredictStream": grpc.stream_stream_rpc_method_handler(self.PredictStream, pb.StreamRequest.FromString),
            "PredictParts": grpc.unary_stream_rpc_method_handler(self.PredictParts, pb.PredictRequest.FromString),
            "EndSequence": unary(self.EndSequence, pb.EndSequenceRequest),
            "GetMetadata": unary(self.GetMetadata, pb.MetadataRequest),
            "GetStatus": unary(self.GetStatus, pb.StatusRequest),
            "GetMetrics": unary(self.GetMetrics, pb.MetricsRequest),
            "ChangeRollout": unary(self.ChangeRollout, pb.RolloutRequest),
        }
        return {SERVICE: handlers}

    async def Predict(self, message: pb.PredictRequest, context: Context) -> bytes:
        request_id, deadline = request_id_from(message.request_id), deadline_after(context.time_remaining())
        try:
            return b"".join(await self._manager.submit(message, take_data(message.inputs), request_id, deadline))
        except Exception as failure:
            await abort(context, failure, request_id)

    async def PredictStream(self, messages: AsyncIterator[pb.StreamRequest], context: Context) -> AsyncIterator[bytes]:
        await context.send_initial_metadata(())
        stream = _Stream(self._manager)
        reader = asyncio.create_task(stream.read(messages))
        closer = asyncio.create_task(self._stopping.wait())
        closer.add_done_callback(lambda _: reader.cancel())
        try:
            async for message in stream.replies:
                yield message
        finally:
            closer.cancel()
            stream.abandon()

    async def PredictParts(self, message: pb.PredictRequest, context: Context) -> AsyncIterator[bytes]:
        request_id, deadline = request_id_from(message.request_id), deadline_after(context.time_remaining())
        try:
            self._manager.submit(message, take_data(message.inputs), request_id, deadline, answer := StreamedAnswer())
            # A caller that leaves while a part is being written never resumes this generator.
            context.add_done_callback(lambda _: answer.cancel())  # type: ignore[arg-type]
            async for part in answer:
                yield b"".join(part)
        except Exception as failure:
            await abort(context, failure, request_id)

    async def EndSequence(self, message: pb.EndSequenceRequest, context: Context) -> pb.EndSequenceResponse:
        if not (step := SequenceStep.of(message)):
            raise InvalidArgument("the request names no sequence")
        self._manager.end_sequence(message.model, step.id)
        return pb.EndSequenceResponse()

    async def GetMetadata(self, message: pb.MetadataRequest, context: Context) -> pb.ModelMetadata:
        deadline = deadline_after(context.time_remaining())
        return (await self._manager.find_or_load(message.model, message.version, deadline)).metadata._to_proto()

    async def GetStatus(self, message: pb.StatusRequest, context: Context) -> pb.ServerStatus:
        return self._manager.status()._to_proto()

    async def GetMetrics(self, message: pb.MetricsRequest, context: Context) -> pb.Metrics:
        return pb.Metrics(text=self._manager.metrics_text())

    async def ChangeRollout(self, message: pb.RolloutRequest, context: Context) -> pb.ServerStatus:
        settings = self._manager.config.server
        if not (settings.keys_file or settings.remote_admin or is_loopback(numeric_host(settings.host))):
            raise PermissionDenied(
                "this server listens beyond loopback, so it moves labels only with --keys-file or --remote-admin"
            )
        return (await self._manager.change_rollout(message))._to_proto()


class _Stream:
    """The calls of one PredictStream. A call costs a future and no task."""

    def __init__(self, manager: ModelManager) -> None:
        self.replies = CoalescingWriter()
        self._manager = manager
        self._unanswered: dict[int, asyncio.Future[WireBuffers]] = {}

    async def read(self, messages: AsyncIterator[pb.StreamRequest]) -> None:
        try:
            async for message in messages:
                self._handle(message)
                # An idle stream must not hold on to its last message, which may be large.
                del message
                await self.replies.until_short()
            if self._unanswered:
                await asyncio.wait(self._unanswered.values())
        finally:
            self.replies.close()

    def abandon(self) -> None:
        for answer in self._unanswered.values():
            answer.cancel()

    def _handle(self, message: pb.StreamRequest) -> None:
        for call in message.calls:
            self._begin(call)
        for call_id in message.cancel:
            if answer := self._unanswered.pop(call_id, None):
                answer.cancel()
        for refusal in message.refusals:
            self._manager.count_refusal(refusal.model, "", refusal.code)

    def _begin(self, call: pb.StreamRequest.Call) -> None:
        message, call_id = call.request, call.id
        request_id, deadline = request_id_from(message.request_id), deadline_after(call.timeout_s or None)
        try:
            if call_id in self._unanswered:
                raise InvalidArgument(f"call id {call_id} is already in use on this stream")
            answer = self._manager.submit(message, take_data(message.inputs), request_id, deadline)
        except Exception as failure:
            self._fail(call_id, request_id, failure)
        else:
            self._unanswered[call_id] = answer
            answer.add_done_callback(functools.partial(self._finish, call_id, request_id))

    def _finish(self, call_id: int, request_id: str, answer: asyncio.Future[WireBuffers]) -> None:
        if self._unanswered.get(call_id) is answer:
            del self._unanswered[call_id]
        if answer.cancelled():
            return
        if isinstance(failure := answer.exception(), Exception):
            self._fail(call_id, request_id, failure)
        else:
            head = pb.StreamResponse.Reply(id=call_id)
            reply = extended(head, head.RESPONSE_FIELD_NUMBER, answer.result())
            self.replies.put(nested(pb.StreamResponse.REPLIES_FIELD_NUMBER, reply))

    def _fail(self, call_id: int, request_id: str, failure: Exception) -> None:
        error = as_serving_error(failure, request_id)
        message = pb.Error(code=error.code, message=error.message, request_id=request_id, reason=error.reason)
        reply = pb.StreamResponse.Reply(id=call_id, error=message)
        self.replies.put([pb.StreamResponse(replies=[reply]).SerializeToString()])

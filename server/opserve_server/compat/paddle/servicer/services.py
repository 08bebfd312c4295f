"""Paddle Serving's two services. They take and give bytes, so that gRPC and baidu_std can share them."""

import asyncio
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from opserve_common.paddle import general_model, pipeline
from opserve_common.paddle.messages import from_bytes, request_id_for
from opserve_protos.errors import ServingError, TooLarge
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata
from opserve_protos.paddle import general_model_pb2, pipeline_pb2
from opserve_protos.tensors import byte_size
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.rpc.common import Context, abort, as_serving_error, deadline_after

_Result = TypeVar("_Result")
_Message = TypeVar("_Message", general_model_pb2.Request, pipeline_pb2.Request)

# Translating more bytes than this would hold up every other call.
_INLINE_BYTES = 64 * 1024


class PaddleServicer:
    def __init__(self, manager: ModelManager, max_request_bytes: int) -> None:
        self._manager = manager
        self._max_request_bytes = max_request_bytes

    def handlers(self) -> Iterator[Any]:
        for service, call in ((general_model.SERVICE, self._general_call), (pipeline.SERVICE, self._pipeline_call)):
            methods: Any = dict.fromkeys(service.methods_by_name, grpc.unary_unary_rpc_method_handler(call))
            yield grpc.method_handlers_generic_handler(service.full_name, methods)

    async def answer_general(self, data: bytes, model: str = "", deadline: float | None = None) -> bytes:
        """GeneralModelService's reply. Raises a ServingError."""
        request_id = ""
        try:
            message = self._read(general_model_pb2.Request, data, model)
            request_id = request_id_for(message.log_id)
            translate = functools.partial(general_model.read_request, message, request_id=request_id)
            response = await self._predict(model, translate, len(data), deadline)
            return await _off_loop_if_large(_size(response), general_model.write_response, response)
        except Exception as failure:
            error = as_serving_error(failure, request_id)
            raise type(error)(error.message, request_id) from None

    def check_size(self, size: int, model: str = "", unit: str = "bytes") -> None:
        if size > self._max_request_bytes:
            self._manager.count_refusal(model, "", TooLarge.code)
            raise TooLarge(f"the request has {size} {unit}; the limit is {self._max_request_bytes} (max_body_size)")

    async def _general_call(self, data: bytes, context: Context) -> bytes:
        model = dict(tuple(context.invocation_metadata() or ())).get(general_model.MODEL_HEADER, "")
        try:
            return await self.answer_general(data, str(model), deadline_after(context.time_remaining()))
        except ServingError as error:
            await abort(context, error, error.request_id)

    async def _pipeline_call(self, data: bytes, context: Context) -> bytes:
        """Its callers look for a failure in the reply."""
        request_id, deadline = "", deadline_after(context.time_remaining())
        try:
            message = self._read(pipeline_pb2.Request, data, "")
            request_id = request_id_for(message.logid)
            translate = functools.partial(pipeline.read_request, message, request_id=request_id)
            response = await self._predict(message.name, translate, len(data), deadline)
            fields = await _off_loop_if_large(_size(response), pipeline.reply_fields, response)
        except Exception as failure:
            fields = pipeline.reply_fields(as_serving_error(failure, request_id))
        return pipeline_pb2.Response(**fields).SerializeToString()

    def _read(self, kind: type[_Message], data: bytes, model: str) -> _Message:
        self.check_size(len(data), model)
        try:
            return from_bytes(kind, data)
        except ServingError as error:
            self._manager.count_refusal(model, "", error.code)
            raise

    async def _predict(
        self, model: str, translate: Callable[[ModelMetadata], Request], size: int, deadline: float | None
    ) -> Response:
        try:
            request = await _off_loop_if_large(size, translate, self._manager.find(model, "").metadata)
        except ServingError as error:
            self._manager.count_refusal(model, "", error.code)
            raise
        # A small integer takes a byte on the wire, and eight here.
        self.check_size(sum(map(byte_size, request.inputs.values())), model, "bytes as tensors")
        request.deadline = deadline
        return await self._manager.predict(request)


def _size(response: Response) -> int:
    return sum(map(byte_size, response.outputs.values()))


async def _off_loop_if_large(size: int, work: Callable[[Any], _Result], argument: Any) -> _Result:
    return work(argument) if size < _INLINE_BYTES else await asyncio.to_thread(work, argument)

"""Paddle Serving's two services. They take and give bytes, so that gRPC and baidu_std can share them."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from opserve_common.paddle import general_model, pipeline
from opserve_common.paddle.messages import from_bytes
from opserve_protos.errors import ServingError, TooLarge
from opserve_protos.messages import Request, Response, request_id_from
from opserve_protos.metadata import ModelMetadata
from opserve_protos.paddle import general_model_pb2, pipeline_pb2
from opserve_protos.tensors import byte_size
from opserve_server.serving.rpc.servicer import Context, Servicer, abort, as_serving_error, deadline_after

_Result = TypeVar("_Result")
_Translate = Callable[[ModelMetadata], Request]
_Message = TypeVar("_Message", general_model_pb2.Request, pipeline_pb2.Request)

# Translating more bytes than this would hold up every other call.
_INLINE_BYTES = 64 * 1024


class PaddleServicer(Servicer):
    reflected_services = (general_model.SERVICE.full_name, pipeline.SERVICE.full_name)

    def services(self) -> dict[str, dict[str, Any]]:
        return {
            service.full_name: dict.fromkeys(service.methods_by_name, grpc.unary_unary_rpc_method_handler(call))
            for service, call in ((general_model.SERVICE, self._general_call), (pipeline.SERVICE, self._pipeline_call))
        }

    async def answer_general(self, data: bytes, model: str = "", deadline: float | None = None) -> bytes:
        """GeneralModelService's reply. Raises a ServingError."""
        request_id = ""
        try:
            message = self._read(general_model_pb2.Request, data, model)
            request_id = request_id_from(str(message.log_id or ""))
            translate = functools.partial(general_model.read_request, message, request_id=request_id)
            return await self._predict(model, translate, len(data), deadline, general_model.write_response)
        except Exception as failure:
            raise as_serving_error(failure, request_id) from None

    def check_size(self, size: int, model: str = "", unit: str = "bytes") -> None:
        if size > (limit := self._manager.config.server.max_body_size):
            self._manager.count_refusal(model, "", TooLarge.code)
            raise TooLarge(f"the request has {size} {unit}; the limit is {limit} (max_body_size)")

    async def _general_call(self, data: bytes, context: Context) -> bytes:
        model = dict(tuple(context.invocation_metadata() or ())).get(general_model.MODEL_HEADER, "")
        try:
            return await self.answer_general(data, str(model), deadline_after(context.time_remaining()))
        except ServingError as error:
            await abort(context, error)

    async def _pipeline_call(self, data: bytes, context: Context) -> bytes:
        """Its callers look for a failure in the reply."""
        request_id, deadline = "", deadline_after(context.time_remaining())
        try:
            message = self._read(pipeline_pb2.Request, data, "")
            request_id = request_id_from(str(message.logid or ""))
            translate = functools.partial(pipeline.read_request, message, request_id=request_id)
            return await self._predict(message.name, translate, len(data), deadline, pipeline.reply_bytes)
        except Exception as failure:
            return pipeline.reply_bytes(as_serving_error(failure, request_id))

    def _read(self, kind: type[_Message], data: bytes, model: str) -> _Message:
        self.check_size(len(data), model)
        with self._manager.counting_refusals(model):
            return from_bytes(kind, data)

    async def _predict(
        self, model: str, translate: _Translate, size: int, deadline: float | None, write: Callable[[Response], _Result]
    ) -> _Result:
        with self._manager.counting_refusals(model):
            request = await _off_loop_if_large(size, translate, (await self._manager.find_or_load(model, "")).metadata)
        # A small integer takes a byte on the wire, and eight here.
        self.check_size(sum(map(byte_size, request.inputs.values())), model, "bytes as tensors")
        request.deadline = deadline
        response = await self._manager.predict(request)
        return await _off_loop_if_large(sum(map(byte_size, response.outputs.values())), write, response)


async def _off_loop_if_large(size: int, work: Callable[[Any], _Result], argument: Any) -> _Result:
    return work(argument) if size < _INLINE_BYTES else await asyncio.to_thread(work, argument)

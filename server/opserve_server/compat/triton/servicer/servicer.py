"""The Open Inference Protocol over gRPC. The proxy calls it too, for all but inference."""

import asyncio
import contextlib
import functools
import importlib.metadata
import weakref
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import grpc

from opserve_common.open_inference import service
from opserve_common.open_inference.calls import plain_parameters, sequence_step
from opserve_protos.errors import InvalidArgument, ServingError, Unimplemented
from opserve_protos.messages import Response, SequenceStep, request_id_from
from opserve_protos.v1 import open_inference_pb2 as pb
from opserve_protos.v1.inference_pb2 import PredictResponse
from opserve_server.compat.triton.servicer.descriptions import config_of, metadata_of, statistics_of
from opserve_server.compat.triton.servicer.load_request import LoadRequest
from opserve_server.compat.triton.servicer.messages import read_call, write_response
from opserve_server.compat.triton.servicer.shared_memory import SharedMemory
from opserve_server.compat.triton.servicer.streams import answer_stream
from opserve_server.serving.models.control import Control
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.rpc.servicer import (
    Context,
    Servicer,
    as_serving_error,
    deadline_after,
    refuse,
    unary,
)
from opserve_server.serving.scheduling.streamed_answer import StreamedAnswer

_EXTENSIONS = (
    *("binary_tensor_data", "classification", "model_configuration", "model_repository", "parameters"),
    *("schedule_policy", "sequence", "statistics"),
)
_LACKING = {
    "TraceSetting": service.NO_TRACING,
    "LogSettings": service.NO_LOG_SETTINGS,
    **{f"CudaSharedMemory{verb}": service.NO_CUDA_MEMORY for verb in ("Status", "Register", "Unregister")},
}
_WANTS_END = "triton_enable_empty_final_response"
_STATES = {"ready": "READY", "loading": "LOADING", "failed": "UNAVAILABLE", "unloaded": "READY"}


class OpenInferenceServicer(Servicer):
    open_methods = (f"/{service.SERVICE}/ServerLive", f"/{service.SERVICE}/ServerReady")
    admin_methods = tuple(
        f"/{service.SERVICE}/{name}" for name in service.METHODS if name.startswith(("RepositoryModel", "SystemShared"))
    )

    def __init__(self, manager: ModelManager, stopping: asyncio.Event) -> None:
        super().__init__(manager, stopping)
        self._control = Control(manager)
        self._memory = SharedMemory(manager.config.server, manager.teams)
        self._turns: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()
        self._release = importlib.metadata.version("opserve")

    def services(self) -> dict[str, dict[str, Any]]:
        handlers: dict[str, Any] = {
            name: unary(getattr(self, name), takes, service.reworded) for name, (takes, _) in service.METHODS.items()
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
            self.ModelStreamInfer, pb.InferRequest.FromString, pb.StreamResponse.SerializeToString
        )
        for name, why in _LACKING.items():
            handlers[name] = grpc.unary_unary_rpc_method_handler(functools.partial(refuse, Unimplemented(why)))
        return {service.SERVICE: handlers}

    async def ServerLive(self, message: pb.Nothing, context: Context) -> pb.Liveness:
        return pb.Liveness(live=True)

    async def ServerReady(self, message: pb.Nothing, context: Context) -> pb.Readiness:
        return pb.Readiness(ready=self._manager.status().ready)

    async def ServerMetadata(self, message: pb.Nothing, context: Context) -> pb.ServerMetadata:
        extensions = [*_EXTENSIONS, *(["system_shared_memory"] if self._memory.allowed else [])]
        return pb.ServerMetadata(name="opserve", version=self._release, extensions=extensions)

    async def ModelReady(self, message: pb.ModelName, context: Context) -> pb.Readiness:
        try:
            await self._manager.find_or_load(message.name, message.version)
        except ServingError:
            return pb.Readiness(ready=False)
        return pb.Readiness(ready=True)

    async def ModelMetadata(self, message: pb.ModelName, context: Context) -> pb.ModelMetadata:
        version = await self._manager.find_or_load(message.name, message.version)
        return metadata_of(version, [version] if message.version else self._manager.models[version.model.name].serving)

    async def ModelConfig(self, message: pb.ModelName, context: Context) -> pb.ConfigResponse:
        return pb.ConfigResponse(config=config_of(await self._manager.find_or_load(message.name, message.version)))

    async def ModelStatistics(self, message: pb.ModelName, context: Context) -> pb.Statistics:
        if message.name:
            await self._manager.find_or_load(message.name, message.version)
        models = (model for name, model in self._manager.callable_models().items() if message.name in ("", name))
        versions = (version for model in models for version in reversed(model.serving))
        return pb.Statistics(
            model_stats=(statistics_of(version) for version in versions if message.version in ("", str(version.number)))
        )

    async def RepositoryIndex(self, message: pb.IndexRequest, context: Context) -> pb.Index:
        unloaded = [] if message.ready else await self._control.not_loaded()
        entries = [pb.Index.Entry(name=name, state="UNAVAILABLE", reason="unloaded") for name in unloaded]
        entries += [
            pb.Index.Entry(name=model.name, version=model.version, state=_STATES[model.state], reason=model.error)
            for model in self._manager.status().models
            if _STATES[model.state] == "READY" or not message.ready
        ]
        return pb.Index(models=sorted(entries, key=lambda entry: entry.name))

    async def RepositoryModelLoad(self, message: pb.ControlRequest, context: Context) -> pb.Nothing:
        if message.parameters:
            own = LoadRequest(message.parameters, allow_uploads=self._manager.config.server.allow_model_uploads)
            own.check_steps(self._manager.teams.may_call)
            await self._control.load(message.model_name, own.fill)
        else:
            await self._control.load(message.model_name)
        return pb.Nothing()

    async def RepositoryModelUnload(self, message: pb.ControlRequest, context: Context) -> pb.Nothing:
        """`unload_dependents` has nothing to do: an ensemble holds its own copy of each step."""
        await self._control.unload(message.model_name)
        return pb.Nothing()

    async def SystemSharedMemoryStatus(self, message: pb.Region, context: Context) -> pb.Regions:
        return self._memory.status(message.name)

    async def SystemSharedMemoryRegister(self, message: pb.Region, context: Context) -> pb.Nothing:
        self._memory.register(message)
        return pb.Nothing()

    async def SystemSharedMemoryUnregister(self, message: pb.Region, context: Context) -> pb.Nothing:
        self._memory.unregister(message.name)
        return pb.Nothing()

    async def ModelInfer(self, message: pb.InferRequest, context: Context) -> pb.InferResponse:
        [response] = [response async for response in self._infer(message, deadline_after(context.time_remaining()))]
        return response

    async def ModelStreamInfer(
        self, messages: AsyncIterator[pb.InferRequest], context: Context
    ) -> AsyncIterator[pb.StreamResponse]:
        streamed = functools.partial(self._streamed, deadline=deadline_after(context.time_remaining()))
        replies = answer_stream(messages, streamed, self._is_decoupled, self._stopping)
        async with contextlib.aclosing(replies):
            async for reply in replies:
                yield reply

    def _is_decoupled(self, message: pb.InferRequest) -> bool:
        try:
            return self._manager.find(message.model_name, message.model_version).metadata.decoupled
        except ServingError:
            return False

    async def _streamed(
        self, message: pb.InferRequest, deadline: float | None
    ) -> AsyncGenerator[pb.StreamResponse, None]:
        """A call that fails leaves the stream open."""
        try:
            async with contextlib.aclosing(self._infer(message, deadline, on_stream=True)) as responses:
                async for response in responses:
                    yield pb.StreamResponse(infer_response=response)
        except ServingError as error:
            response = _marked(pb.InferResponse(id=message.id), final=True)
            yield pb.StreamResponse(error_message=service.reworded(error).message, infer_response=response)

    async def _infer(
        self, message: pb.InferRequest, deadline: float | None, *, on_stream: bool = False
    ) -> AsyncGenerator[pb.InferResponse, None]:
        """One response or, from a decoupled model on a stream, any number."""
        name, number, request_id = message.model_name, message.model_version, request_id_from(message.id)
        try:
            with self._manager.counting_refusals(name, number):
                step = sequence_step(plain_parameters(message.parameters))
                with self._manager.losing_sequence(name, step):
                    async with self._turn_of(name, step):
                        model = (await self._manager.find_or_load(name, number, deadline, step)).metadata
                    call, destinations = read_call(message, self._memory)
                    if destinations and model.decoupled:
                        raise InvalidArgument("a decoupled model's replies would overwrite each other in shared memory")
            request = call.request(name, number, request_id, call.deadline(deadline))

            async def written(response: Response) -> pb.InferResponse:
                # The step has run, so a caller who tried it again after an error here would have it count twice.
                with self._manager.losing_sequence(name, step):
                    if call.classifies:
                        # Sorting a large output would hold up every other call.
                        response = await asyncio.to_thread(call.classified, response, model)
                    return write_response(response, message.id, destinations)

            if not (on_stream and model.decoupled):
                whole = await written(await self._manager.predict(request))
                yield _marked(whole, final=True) if on_stream else whole
                return
            self._manager.submit(*request.to_parts(), request_id, request.deadline, answer := StreamedAnswer())
            try:
                async for part in answer:
                    final = answer.done() and not answer.exception() and part is answer.result()
                    yield _marked(await written(Response.from_proto(PredictResponse.FromString(b"".join(part)))), final)
            finally:
                answer.cancel()
            if not answer.result() and message.parameters.get(_WANTS_END, pb.Parameter()).bool_param:
                yield _marked(pb.InferResponse(model_name=model.name, model_version=model.version, id=message.id), True)
        except Exception as failure:
            raise as_serving_error(failure, request_id) from None

    def _turn_of(self, name: str, step: SequenceStep | None) -> contextlib.AbstractAsyncContextManager[None]:
        """Keeps a step from overtaking one that waits for its model to load."""
        return self._turns.setdefault((name, step.id), asyncio.Lock()) if step else contextlib.nullcontext()


def _marked(response: pb.InferResponse, final: bool) -> pb.InferResponse:
    response.parameters["triton_final_response"].bool_param = final
    return response

"""A connection to one server: blocking for `Client`, or on the event loop for `AsyncClient` and the proxy."""

import asyncio
import contextlib
import time
import types
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Iterator
from typing import Any

import grpc

from opserve_client.stream import SharedStream
from opserve_client.transport import Dialer, deadline_passed, error_from_rpc
from opserve_protos.callers import CALLER
from opserve_protos.errors import ServingError, Unavailable
from opserve_protos.messages import SERVICE, SequenceId, SequenceStep
from opserve_protos.metadata import ModelMetadata, ServerStatus
from opserve_protos.tensors import WireBuffers
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.v1.inference_pb2_grpc import InferenceStub


class Connection(ABC):
    """Deadlines are on the clock of `time.monotonic`. Every failure is a ServingError."""

    def __init__(self, endpoint: str, dialer: Dialer, channel: Any) -> None:
        self.endpoint = endpoint
        self._dialer = dialer
        self._channel = channel
        self._stub: Any = InferenceStub(channel)
        # These take bytes. gRPC would run a serializer later, when the caller's arrays may have changed.
        self._predict = channel.unary_unary(f"/{SERVICE}/Predict", None, pb.PredictResponse.FromString)
        self._predict_parts = channel.unary_stream(f"/{SERVICE}/PredictParts", None, pb.PredictResponse.FromString)

    async def predict(self, request: WireBuffers, deadline: float | None) -> pb.PredictResponse:
        response: pb.PredictResponse = await self._call(self._predict, b"".join(request), deadline)
        return response

    async def parts(self, request: WireBuffers, deadline: float | None) -> AsyncGenerator[pb.PredictResponse, None]:
        """Close it to cancel the call."""
        call = self._predict_parts(b"".join(request), timeout=self._time_left(deadline), metadata=self._dialer.metadata)
        try:
            async with contextlib.aclosing(self._read(call)) as parts:
                async for part in parts:
                    yield part
        except grpc.RpcError as failure:
            raise self._error(failure) from None
        finally:
            call.cancel()

    async def metadata(self, model: str, version: str, deadline: float | None) -> ModelMetadata:
        request = pb.MetadataRequest(model=model, version=version)
        return ModelMetadata._from_proto(await self._call(self._stub.GetMetadata, request, deadline))

    async def status(self, deadline: float | None) -> ServerStatus:
        return ServerStatus._from_proto(await self._call(self._stub.GetStatus, pb.StatusRequest(), deadline))

    async def change_rollout(self, command: pb.RolloutRequest) -> ServerStatus:
        return ServerStatus._from_proto(await self._call(self._stub.ChangeRollout, command, None))

    async def metrics(self, deadline: float | None) -> str:
        return str((await self._call(self._stub.GetMetrics, pb.MetricsRequest(), deadline)).text)

    async def end_sequence(self, model: str, sequence_id: SequenceId, deadline: float | None) -> None:
        request = pb.EndSequenceRequest(model=model, sequence=SequenceStep(sequence_id).to_proto())
        await self._call(self._stub.EndSequence, request, deadline)

    async def _call(self, method: Any, request: Any, deadline: float | None) -> Any:
        try:
            return await self._invoke(method, request, self._time_left(deadline))
        except grpc.RpcError as failure:
            raise self._error(failure) from None

    def _error(self, failure: grpc.RpcError) -> ServingError:
        return error_from_rpc(failure, self.endpoint, secure=self._dialer.tls is not None)

    def _time_left(self, deadline: float | None) -> float | None:
        timeout_s = None if deadline is None else deadline - time.monotonic()
        if timeout_s is not None and timeout_s <= 0:
            raise deadline_passed(self.endpoint)
        return timeout_s

    @abstractmethod
    def _read(self, call: Any) -> AsyncGenerator[Any, None]:
        """The replies of a call that streams them."""

    @abstractmethod
    async def _invoke(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        """Call a stub's method, and give its reply."""

    @abstractmethod
    async def close(self) -> None: ...


class BlockingConnection(Connection):
    """Its coroutines block instead of suspending, so they need no event loop. Safe between threads."""

    def __init__(self, endpoint: str, dialer: Dialer) -> None:
        super().__init__(endpoint, dialer, dialer.open(grpc, endpoint))

    async def _invoke(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        return method(request, timeout=timeout_s, metadata=self._dialer.metadata)

    async def _read(self, call: Any) -> AsyncGenerator[Any, None]:
        for reply in call:
            yield reply

    async def close(self) -> None:
        self._channel.close()


class YieldingConnection(BlockingConnection):
    """Its coroutines yield each gRPC future before they block on it, so that one thread can race two."""

    async def _invoke(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        return await _result_of(method.future(request, timeout=timeout_s, metadata=self._dialer.metadata))


@types.coroutine
def _result_of(call: Any) -> Generator[Any, None, Any]:
    try:
        yield call
        return call.result()
    finally:
        call.cancel()


class StreamingConnection(Connection):
    """Sends all its predictions over one stream. Belongs to the event loop that made it."""

    def __init__(self, endpoint: str, dialer: Dialer, authority: str | None = None) -> None:
        super().__init__(endpoint, dialer, dialer.open(grpc.aio, endpoint, authority))
        self._stream: SharedStream | None = None
        # Those outside the stream.
        self._calls: set[Any] = set()
        self._why_closed = ""

    @property
    def idle(self) -> bool:
        return not self._calls and (self._stream is None or self._stream.idle)

    async def predict(self, request: WireBuffers, deadline: float | None) -> pb.PredictResponse:
        return await self.stream().predict(request, self._time_left(deadline))

    def stream(self) -> SharedStream:
        if self._stream is None or self._stream.ended:
            self._check_open()
            method = self._channel.stream_stream(f"/{SERVICE}/PredictStream", None, pb.StreamResponse.FromString)
            self._stream = SharedStream(method(metadata=self._dialer.metadata), self.endpoint, self._error)
        return self._stream

    async def close(self, why: str = "the client was closed") -> None:
        """Calls that are open, and any that come later, raise Unavailable with `why`."""
        self._why_closed = why
        for call in list(self._calls):
            call.cancel()
        if self._stream is not None:
            await self._stream.close(why)
        await self._channel.close()

    def _time_left(self, deadline: float | None) -> float | None:
        self._check_open()
        return super()._time_left(deadline)

    async def _invoke(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        metadata = (*self._dialer.metadata, *CALLER.get().metadata())
        with self._open(method(request, timeout=timeout_s, metadata=metadata)) as call:
            return await call

    async def _read(self, call: Any) -> AsyncGenerator[Any, None]:
        with self._open(call):
            while (reply := await call.read()) is not grpc.aio.EOF:
                yield reply

    @contextlib.contextmanager
    def _open(self, call: Any) -> Iterator[Any]:
        self._calls.add(call)
        try:
            yield call
        except asyncio.CancelledError:
            # gRPC reports a call that `close` ended as if its task had been cancelled.
            if (task := asyncio.current_task()) and not task.cancelling():
                self._check_open()
            raise
        finally:
            self._calls.discard(call)

    def _check_open(self) -> None:
        if self._why_closed:
            raise Unavailable(self._why_closed)

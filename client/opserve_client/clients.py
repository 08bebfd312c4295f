"""`Client` and `AsyncClient`: two faces of one implementation."""

import time
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from opserve_client.connections import BlockingConnection, StreamingConnection
from opserve_client.feed import feed_to_tensors, fetch_to_names
from opserve_client.routing import Router
from opserve_protos.dtypes import Array
from opserve_protos.errors import Unavailable
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata, ServerStatus

Feed: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Names: TypeAlias = str | Sequence[str] | None
_Result = TypeVar("_Result")

# gRPC overflows on much longer ones, such as infinity.
_LONGEST_TIMEOUT_S = 1e8


class Prediction(dict[str, Array]):
    """A model's outputs by name, with the `version` that gave them, the `request_id` and any `timings_ms`."""

    def __init__(self, response: Response) -> None:
        # Decoded arrays are read-only, and callers expect to own their results.
        super().__init__({name: array.copy() for name, array in response.outputs.items()})
        self.version = response.version
        self.request_id = response.request_id
        self.timings_ms = response.timings_ms


class _BaseClient:
    _connection_type: ClassVar[type[BlockingConnection | StreamingConnection]]

    def __init__(
        self,
        endpoints: Names = None,
        model: str | None = None,
        *,
        version: str | int | None = None,
        timeout_s: float | None = None,
        channel_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`endpoints` is one gRPC `HOST:PORT` or several; it can also come later, through `connect`.

        `model` may be left out when the server has one. `version` defaults to the newest.
        `timeout_s` bounds each call that does not set its own. `channel_options` go to gRPC.
        """
        self._model = model or ""
        self._version = "" if version is None else str(version)
        self._timeout_s = timeout_s
        self._channel_options = dict(channel_options or {})
        self._endpoints: list[str] = []
        self._router: Router | None = None
        self._closed = False
        if endpoints:
            self.connect(endpoints)

    def connect(self, endpoints: str | Sequence[str]) -> None:
        """Give the endpoints to a client that was made without any. Waits for no server."""
        if self._endpoints:
            raise ValueError("the client already has its endpoints")
        listed = endpoints.split(",") if isinstance(endpoints, str) else endpoints
        self._endpoints = [endpoint.strip() for endpoint in listed]

    def _route(self) -> Router:
        if self._closed:
            raise Unavailable("the client was closed")
        if not self._endpoints:
            raise Unavailable("the client has no endpoint; give it one, or call connect")
        if self._router is None:
            connect = type(self)._connection_type
            self._router = Router([connect(endpoint, self._channel_options) for endpoint in self._endpoints])
        return self._router

    def _deadline(self, timeout_s: float | None) -> float | None:
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        return None if timeout_s is None else time.monotonic() + min(timeout_s, _LONGEST_TIMEOUT_S)

    async def _predict(
        self,
        feed: Feed,
        fetch: Names,
        batch: bool,
        parameters: Mapping[str, Any] | None,
        timeout_s: float | None,
        timings: bool,
    ) -> Prediction:
        async def translate(model: ModelMetadata) -> Request:
            inputs = feed_to_tensors(feed, model, full_rank=batch)
            return Request(model.name, "", inputs, fetch_to_names(fetch), dict(parameters or {}), timings=timings)

        return Prediction(await self._route().predict(self._model, self._version, translate, self._deadline(timeout_s)))

    async def _metadata(self, timeout_s: float | None) -> ModelMetadata:
        return await self._route().metadata(self._model, self._version, self._deadline(timeout_s))

    async def _status(self, timeout_s: float | None) -> ServerStatus:
        return await self._route().status(self._deadline(timeout_s))

    async def _close(self) -> None:
        self._closed = True
        if self._router is not None:
            await self._router.close()


class Client(_BaseClient):
    """Calls one model over gRPC. Safe to share between threads. Every failure is a `ServingError`."""

    _connection_type = BlockingConnection

    def connect(self, endpoints: str | Sequence[str]) -> None:
        super().connect(endpoints)
        # Opened now, so that threads cannot race to do it.
        self._route()

    def predict(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout_s: float | None = None,
        timings: bool = False,
    ) -> Prediction:
        """Run the model on one sample or a list of them, and return the outputs in `fetch`, or all.

        A sample maps each input's name to one row, or to several at the input's full rank.
        `batch=True` insists on full rank. Outputs keep their batch axis.
        """
        return _run(self._predict(feed, fetch, batch, parameters, timeout_s, timings))

    def metadata(self, *, timeout_s: float | None = None) -> ModelMetadata:
        """The model's inputs, outputs, pipeline and device."""
        return _run(self._metadata(timeout_s))

    def status(self, *, timeout_s: float | None = None) -> ServerStatus:
        """Whether the server is ready, and the state of each of its models."""
        return _run(self._status(timeout_s))

    def close(self) -> None:
        _run(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient):
    """`Client` for asyncio. Use it from one event loop; cancelling a call cancels it on the server."""

    _connection_type = StreamingConnection

    async def predict(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout_s: float | None = None,
        timings: bool = False,
    ) -> Prediction:
        """See `Client.predict`."""
        return await self._predict(feed, fetch, batch, parameters, timeout_s, timings)

    async def metadata(self, *, timeout_s: float | None = None) -> ModelMetadata:
        return await self._metadata(timeout_s)

    async def status(self, *, timeout_s: float | None = None) -> ServerStatus:
        return await self._status(timeout_s)

    async def close(self) -> None:
        await self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _run(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Finish a coroutine that awaits only a BlockingConnection, and so never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: _Result = finished.value
        return result
    raise RuntimeError("a blocking call suspended")

"""`Client` and `AsyncClient`: two faces of `BaseClient`."""

import functools
from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from opserve_client.base import BaseClient, Feed, Names, Prediction, RoutingKey, Variant, run_blocking
from opserve_client.connections import BlockingConnection, Connection, StreamingConnection, YieldingConnection
from opserve_client.groups import CallMember, Gatherer, answer_calls, deadline_key
from opserve_client.hedging import race_on_loop, race_on_thread
from opserve_client.sequences import AsyncSequence, Sequence
from opserve_client.snapshot import snapshot
from opserve_protos.errors import ServingError
from opserve_protos.messages import Response, SequenceId
from opserve_protos.metadata import ModelMetadata, ServerStatus
from opserve_protos.v1.inference_pb2 import RolloutRequest


class _Options(TypedDict, total=False):
    log_id: int
    parameters: Mapping[str, Any] | None
    timeout_s: float | None
    timings: bool
    priority: int
    routing_key: RoutingKey


class Client(BaseClient):
    """Calls one model over gRPC. Safe to share between threads. Every failure is a `ServingError`."""

    _race_after = staticmethod(race_on_thread)

    def _connection(self, endpoint: str) -> Connection:
        return (YieldingConnection if self._race else BlockingConnection)(endpoint, self._dialer)

    def _add(self, variant: Variant) -> None:
        # Opened now, so that threads cannot race to do it.
        self._router(variant)
        super()._add(variant)

    @overload
    def predict(
        self, feed: Feed, fetch: Names = None, batch: bool = False, **options: Unpack[_Options]
    ) -> Prediction: ...

    @overload
    def predict(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        *,
        need_variant_tag: Literal[True],
        **options: Unpack[_Options],
    ) -> tuple[Prediction, str]: ...

    def predict(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        need_variant_tag: bool = False,
        log_id: int = 0,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout_s: float | None = None,
        timings: bool = False,
        priority: int = 0,
        routing_key: RoutingKey = None,
    ) -> Prediction | tuple[Prediction, str]:
        """Run the model on one sample or a list of them, and return the outputs in `fetch`, or all.

        A sample maps each input's name to one row, or to several at the input's full rank.
        `batch=True` insists on full rank. Outputs keep their batch axis. With `need_variant_tag`, the
        tag of the variant that answered comes second. A `log_id` becomes the request's id.
        Where the model has `priority_levels`, a `priority` of 1 goes first. During a rollout, calls with one
        `routing_key` go to one version.
        """
        return run_blocking(
            self._predict(
                feed, fetch, batch, need_variant_tag, log_id, parameters, timeout_s, timings, priority, routing_key
            )
        )

    def stream(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout_s: float | None = None,
        routing_key: RoutingKey = None,
    ) -> Generator[Prediction, None, None]:
        """`predict`, in the parts that the model gives as it runs. Close the generator to cancel the rest.

        `timeout_s` bounds the whole stream.
        """
        return _iterate(
            self._stream(snapshot(feed), snapshot(fetch), batch, snapshot(parameters), timeout_s, routing_key)
        )

    def sequence(self, sequence_id: SequenceId | None = None, *, routing_key: RoutingKey = None) -> Sequence:
        """Begin a run of calls that share the state of a stateful model. By default its id is a random number."""
        return Sequence(self, sequence_id, routing_key)

    def metadata(self, *, timeout_s: float | None = None) -> ModelMetadata:
        """The model's inputs, outputs, pipeline and device."""
        return run_blocking(self._metadata(timeout_s))

    def status(self, *, timeout_s: float | None = None) -> ServerStatus:
        """Whether the server is ready, and the state of each of its models."""
        return run_blocking(self._status(timeout_s))

    def _change_rollout(self, command: RolloutRequest) -> ServerStatus:
        """For the commands, which call one server."""
        connection = self._connection(self._draw().endpoints[0])
        try:
            return run_blocking(connection.change_rollout(command))
        finally:
            run_blocking(connection.close())

    def close(self) -> None:
        run_blocking(self._close())

    # Paddle Serving's name for it.
    release = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """`Client` for asyncio. Use it from one event loop; cancelling a call cancels it on the server."""

    _race_after = staticmethod(race_on_loop)

    def _connection(self, endpoint: str) -> Connection:
        return StreamingConnection(endpoint, self._dialer)

    @functools.cached_property
    def _groups(self) -> Gatherer[CallMember, Response | ServingError | None]:
        return Gatherer(functools.partial(answer_calls, self._model, self._version))

    async def _in_group(self, member: CallMember) -> Response | None:
        if not member.router.is_stackable(self._model, self._version):
            return None
        key = member.router, member.fetch, member.full_rank, deadline_key(member.deadline), member.caller.routing_key
        outcome = await self._groups.join(key, member)
        if isinstance(outcome, ServingError):
            raise outcome
        return outcome

    @overload
    def predict(
        self, feed: Feed, fetch: Names = None, batch: bool = False, **options: Unpack[_Options]
    ) -> Coroutine[Any, Any, Prediction]: ...

    @overload
    def predict(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        *,
        need_variant_tag: Literal[True],
        **options: Unpack[_Options],
    ) -> Coroutine[Any, Any, tuple[Prediction, str]]: ...

    def predict(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        need_variant_tag: bool = False,
        log_id: int = 0,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout_s: float | None = None,
        timings: bool = False,
        priority: int = 0,
        routing_key: RoutingKey = None,
    ) -> Coroutine[Any, Any, Prediction | tuple[Prediction, str]]:
        """See `Client.predict`. The arguments are copied now, so the caller may change them before it awaits."""
        # Not `async def`, whose body would run only once the caller had moved on.
        feed, fetch, parameters = snapshot(feed), snapshot(fetch), snapshot(parameters)
        return self._predict(
            feed, fetch, batch, need_variant_tag, log_id, parameters, timeout_s, timings, priority, routing_key
        )

    def stream(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout_s: float | None = None,
        routing_key: RoutingKey = None,
    ) -> AsyncGenerator[Prediction, None]:
        """See `Client.stream`."""
        return self._stream(snapshot(feed), snapshot(fetch), batch, snapshot(parameters), timeout_s, routing_key)

    def sequence(self, sequence_id: SequenceId | None = None, *, routing_key: RoutingKey = None) -> AsyncSequence:
        """See `Client.sequence`."""
        return AsyncSequence(self, sequence_id, routing_key)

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


def _iterate(parts: AsyncGenerator[Prediction, None]) -> Generator[Prediction, None, None]:
    try:
        while (part := run_blocking(anext(parts, None))) is not None:
            yield part
    finally:
        run_blocking(parts.aclose())

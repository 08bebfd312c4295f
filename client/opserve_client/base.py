"""What `Client` and `AsyncClient` share: their settings, their variants, and each call as a coroutine."""

import contextlib
import math
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias, TypeVar

from opserve_client.connections import Connection
from opserve_client.feed import feed_to_tensors, fetch_to_names
from opserve_client.groups import CallMember
from opserve_client.paddle_config import Paths, read_names
from opserve_client.routing import Router, Translate
from opserve_client.transport import Dialer, Tls
from opserve_protos.callers import ANONYMOUS, Caller, read_routing_key
from opserve_protos.dtypes import Array
from opserve_protos.errors import Unavailable
from opserve_protos.messages import Request, Response, request_id_from
from opserve_protos.metadata import ModelMetadata, ServerStatus
from opserve_protos.tracing import client_tracer, is_sampled

_Result = TypeVar("_Result")
Feed: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Names: TypeAlias = str | Sequence[str] | None
RoutingKey: TypeAlias = str | int | None

# gRPC overflows on much longer ones, such as infinity.
_LONGEST_TIMEOUT_S = 1e8
_DEFAULT_TAG = "default"


class Prediction(dict[str, Array]):
    """A model's outputs by name, with the `version` that gave them, the `request_id` and any `timings_ms`.

    `truncated_rows` lists the rows whose text was cut, as the call or the configuration asked.
    """

    def __init__(self, response: Response) -> None:
        # Decoded arrays are read-only, and callers expect to own their results.
        super().__init__({name: array.copy() for name, array in response.outputs.items()})
        self.version = response.version
        self.request_id = response.request_id
        self.timings_ms = response.timings_ms
        self.truncated_rows = response.truncated_rows
        self.parameters = response.parameters


@dataclass
class Variant:
    """Servers that stand in for each other."""

    tag: str
    weight: float
    endpoints: list[str]
    # Opened on first use, since an event loop may not run before that.
    router: Router | None = None


class BaseClient:
    _race_after: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        endpoints: Names = None,
        model: str | None = None,
        *,
        version: str | int | None = None,
        timeout_s: float | None = None,
        retries: int | None = None,
        hedge_after_ms: float | None = None,
        api_key: str | None = None,
        tls: Tls | None = None,
        channel_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`endpoints` is one gRPC `HOST:PORT` or several; it can also come later, through `connect`.

        `model` may be left out when the server has one. `version` defaults to the server's choice.
        `timeout_s` bounds each call that does not set its own. A call goes to at most `retries`
        endpoints after its first; by default, to any. With `hedge_after_ms`, one that has waited that
        long also goes to another endpoint. `api_key` and `tls` are for a server that asks for them.
        `channel_options` go to gRPC.
        """
        if retries is not None and (type(retries) is not int or retries < 0):
            raise ValueError(f"retries is {retries!r}; expected a whole number, 0 or more")
        if hedge_after_ms is not None and not 0 <= hedge_after_ms <= 1000 * _LONGEST_TIMEOUT_S:
            raise ValueError(f"hedge_after_ms is {hedge_after_ms!r}; expected 0 or more, or None for no hedging")
        self._model = model or ""
        self._version = "" if version is None else str(version)
        self._timeout_s = timeout_s
        self._retries = retries
        self._race = None if hedge_after_ms is None else partial(type(self)._race_after, delay_s=hedge_after_ms / 1000)
        self._dialer = Dialer(channel_options or {}, api_key, tls)
        self._tracer = client_tracer()
        self._variants: tuple[Variant, ...] = ()
        self._feed_names: list[str] = []
        self._fetch_names: list[str] = []
        self._closed = False
        if endpoints:
            self.connect(endpoints)

    def connect(self, endpoints: Names = None) -> None:
        """Give the endpoints to a client that has none. After `add_variant`, give none. Waits for no server."""
        if endpoints and self._variants:
            raise ValueError("the client already has its endpoints")
        if not self._variants:
            self.add_variant(_DEFAULT_TAG, endpoints or (), 100)

    def add_variant(self, tag: str, cluster: str | Sequence[str], variant_weight: float) -> None:
        """Send a share of the calls, in proportion to `variant_weight`, to the endpoints in `cluster`."""
        listed = cluster.split(",") if isinstance(cluster, str) else cluster
        endpoints = [endpoint.strip() for endpoint in listed if endpoint.strip()]
        if not endpoints:
            raise ValueError("expected at least one endpoint, as HOST:PORT")
        if not 0 <= (weight := float(variant_weight)) < math.inf:
            raise ValueError(f"variant {tag!r} has weight {variant_weight!r}; expected 0 or more")
        if any(variant.tag == tag for variant in self._variants):
            raise ValueError(f"the client already has a variant {tag!r}")
        self._add(Variant(tag, weight, endpoints))

    def set_rpc_timeout_ms(self, rpc_timeout: float) -> None:
        """Set `timeout_s`, in milliseconds. As in Paddle Serving, -1 is no limit."""
        if not rpc_timeout > 0 and rpc_timeout != -1:
            raise ValueError(f"the timeout is {rpc_timeout!r} ms; expected more than 0, or -1 for no limit")
        self._timeout_s = None if rpc_timeout == -1 else rpc_timeout / 1000

    def load_client_config(self, model_config_path_list: Paths) -> None:
        """Read a serving_client_conf.prototxt, or the one in a folder. Its outputs become the default `fetch`.

        With a list, the inputs are the first's and the outputs the last's.
        """
        self._feed_names, self._fetch_names = read_names(model_config_path_list)

    def get_feed_names(self) -> list[str]:
        """The inputs that `load_client_config` found."""
        return list(self._feed_names)

    def get_fetch_names(self) -> list[str]:
        """The outputs that `load_client_config` found."""
        return list(self._fetch_names)

    def _add(self, variant: Variant) -> None:
        self._variants += (variant,)

    def _connection(self, endpoint: str) -> Connection:
        raise NotImplementedError

    def _router(self, variant: Variant) -> Router:
        if variant.router is None:
            variant.router = Router(list(map(self._connection, variant.endpoints)), self._retries, self._race)
        return variant.router

    def _draw(self) -> Variant:
        if self._closed:
            raise Unavailable("the client was closed")
        if not (variants := self._variants):
            raise Unavailable("the client has no endpoint; give it one, or call connect")
        if len(variants) == 1 and variants[0].weight:
            return variants[0]
        if not any(weights := [variant.weight for variant in variants]):
            raise Unavailable("every variant of the client has weight 0")
        return random.choices(variants, weights)[0]

    def _deadline(self, timeout_s: float | None) -> float | None:
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        return None if timeout_s is None else time.monotonic() + min(timeout_s, _LONGEST_TIMEOUT_S)

    async def _predict(
        self,
        feed: Feed,
        fetch: Names,
        batch: bool,
        need_variant_tag: bool,
        log_id: int,
        parameters: Mapping[str, Any] | None,
        timeout_s: float | None,
        timings: bool,
        priority: int,
        routing_key: RoutingKey,
    ) -> Prediction | tuple[Prediction, str]:
        variant, deadline, response = self._draw(), self._deadline(timeout_s), None
        router = self._router(variant)
        with self._calling(routing_key) as caller:
            if not (parameters or timings or priority or is_sampled(caller)):
                request_id = request_id_from(str(log_id or ""))
                member = CallMember(router, feed, self._fetched(fetch), batch, request_id, deadline, caller)
                response = await self._in_group(member)
            if response is None:
                fields = {"timings": timings, "priority": priority, "caller": caller}
                translate = self._translator(feed, fetch, batch, parameters, log_id, **fields)
                response = await router.predict(self._model, self._version, translate, deadline)
        return (Prediction(response), variant.tag) if need_variant_tag else Prediction(response)

    async def _in_group(self, member: CallMember) -> Response | None:
        """The call's answer, if it could travel with others."""
        return None

    def _fetched(self, fetch: Names) -> tuple[str, ...]:
        return fetch_to_names(fetch) or tuple(self._fetch_names)

    async def _stream(
        self,
        feed: Feed,
        fetch: Names,
        batch: bool,
        parameters: Mapping[str, Any] | None,
        timeout_s: float | None,
        routing_key: RoutingKey,
    ) -> AsyncGenerator[Prediction, None]:
        with self._calling(routing_key) as caller:
            translate = self._translator(feed, fetch, batch, parameters, caller=caller)
            parts = self._router(self._draw()).stream(self._model, self._version, translate, self._deadline(timeout_s))
            async with contextlib.aclosing(parts):
                async for part in parts:
                    yield Prediction(part)

    def _calling(self, routing_key: RoutingKey) -> contextlib.AbstractContextManager[Caller]:
        """Gives the caller of one call, within that call's span if there is tracing."""
        caller = ANONYMOUS if routing_key is None else Caller(routing_key=read_routing_key(routing_key, "routing_key"))
        if not self._tracer:
            return contextlib.nullcontext(caller)
        return self._tracer.start(f"call {self._model}".strip(), caller, "CLIENT", {"opserve.model": self._model})

    def _translator(
        self,
        feed: Feed,
        fetch: Names,
        batch: bool,
        parameters: Mapping[str, Any] | None,
        log_id: int = 0,
        **fields: Any,
    ) -> Translate:
        """`fields` are more of the Request's."""

        async def translate(model: ModelMetadata) -> Request:
            inputs = feed_to_tensors(feed, model, full_rank=batch)
            names = self._fetched(fetch)
            return Request(model.name, "", inputs, names, dict(parameters or {}), str(log_id or ""), **fields)

        return translate

    async def _metadata(self, timeout_s: float | None) -> ModelMetadata:
        return await self._router(self._draw()).metadata(self._model, self._version, self._deadline(timeout_s))

    async def _status(self, timeout_s: float | None) -> ServerStatus:
        return await self._router(self._draw()).status(self._deadline(timeout_s))

    async def _close(self) -> None:
        self._closed = True
        for variant in self._variants:
            if variant.router:
                await variant.router.close()


def run_blocking(call: Awaitable[_Result]) -> _Result:
    """Finish a coroutine that awaits only BlockingConnections, which block when they are resumed."""
    steps = call.__await__()
    try:
        while True:
            next(steps)
    except StopIteration as finished:
        result: _Result = finished.value
        return result

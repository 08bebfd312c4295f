"""The proxy's way to the gRPC servers."""

import asyncio
import contextlib
import hashlib
import random
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import Message

from opserve_client.connections import StreamingConnection
from opserve_client.routing import Router
from opserve_client.transport import Dialer, Tls
from opserve_common.open_inference.service import METHODS, SERVICE
from opserve_protos.callers import CALLER, FOR_A_TEAM
from opserve_protos.errors import DeadlineExceeded, ServingError, Unauthenticated, Unavailable
from opserve_protos.metadata import ServerStatus
from opserve_protos.tensors import WireBuffers
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.v1.open_inference_pb2 import Nothing
from opserve_proxy.discovery import Discovery, Target
from opserve_proxy.settings import Settings

# For calls that run no model, and so should answer at once.
_QUICK_CALL_S = 5.0
_RETIRE_POLL_S = 1.0
# Refusals are counted in batches, or each would wake a server that is already overloaded.
_REPORT_AFTER_S = 0.1
# How long a call waits to learn whether a server is back, and then for gRPC's back-off to end.
_PROBE_S, _RECONNECT_S = 1.0, 3.0
_READY, _DOWN = grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.TRANSIENT_FAILURE


class _Connection(StreamingConnection):
    """Between attempts to reconnect, gRPC fails calls without trying the server. Each proxy process makes its attempts
    at other moments, so one would report ready while another refused requests. Here such a call tries the server first.
    """

    def __init__(self, target: Target, dialer: Dialer) -> None:
        super().__init__(target.address, dialer, target.name)
        self._authority = target.name
        self._reconnecting: asyncio.Task[None] | None = None
        # Calls do not wait for a host that is silent, since each would take the whole of `_PROBE_S`.
        self._is_silent = False

    async def predict(self, request: WireBuffers, deadline: float | None) -> pb.PredictResponse:
        if (self._stream is None or self._stream.ended) and self._is_down:
            await self._until_tried(deadline)
        return await super().predict(request, deadline)

    async def open_inference(self, method: str, message: Message, deadline: float | None) -> Any:
        asked, answer = METHODS[method]
        stub = self._channel.unary_unary(f"/{SERVICE}/{method}", asked.SerializeToString, answer.FromString)
        return await self._call(stub, message, deadline)

    async def _call(self, method: Any, request: Any, deadline: float | None) -> Any:
        if self._is_down:
            await self._until_tried(deadline)
        return await super()._call(method, request, deadline)

    @property
    def _is_down(self) -> bool:
        return not self._why_closed and self._channel.get_state() is _DOWN

    async def _until_tried(self, deadline: float | None) -> None:
        if not self._reconnecting or self._reconnecting.done():
            self._reconnecting = asyncio.create_task(self._reconnect())
        if not self._is_silent:
            await asyncio.wait([self._reconnecting], timeout=self._time_left(deadline))

    async def _reconnect(self) -> None:
        # A new channel has no back-off to wait for.
        async with self._dialer.open(grpc.aio, self.endpoint, self._authority) as probe:
            state = await _reach(probe, (_READY, _DOWN), _PROBE_S)
        self._is_silent = state is None
        if state is _READY:
            # The channel may be closed meanwhile.
            with contextlib.suppress(grpc.aio.UsageError):
                await _reach(self._channel, (_READY,), _RECONNECT_S)

    def _error(self, failure: grpc.RpcError) -> ServingError:
        error = super()._error(failure)
        if isinstance(error, Unauthenticated) and FOR_A_TEAM not in dict(self._dialer.metadata):
            # The proxy's caller is not at fault, and another server may take the key.
            return Unavailable(
                f"the server at {self.endpoint} refused the proxy; give both the same --api-key or --keys-file"
            )
        return error


async def _reach(channel: Any, states: Collection[object], timeout_s: float) -> object:
    """The first of `states` that the channel gets to, or None if it takes too long."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while (state := channel.get_state(try_to_connect=True)) not in states:
                # gRPC cannot cancel `wait_for_state_change`.
                await asyncio.sleep(0.002)
            return state
    return None


class _KeylessConnection(_Connection):
    """For the health checks of a proxy that has no key of its own, in front of servers that ask for one."""

    async def status(self, deadline: float | None) -> ServerStatus:
        return ServerStatus((await self.open_inference("ServerReady", Nothing(), deadline)).ready, ())


@dataclass
class _Pool:
    """The connections that carry one key. What a server told one team about its models never reaches another."""

    dialer: Dialer
    kind: type[_Connection] = _Connection
    targets: tuple[Target, ...] = ()
    current: dict[Target, _Connection] = field(default_factory=dict)
    router: Router = field(default_factory=lambda: Router([]))
    refusals: list[tuple[str, str]] = field(default_factory=list)


class Upstream:
    """Calls go out with the key of the current caller, if that is a team's.

    Channels are opened on first use, since each belongs to one process and its running event loop.
    """

    def __init__(self, settings: Settings) -> None:
        tls = Tls(settings.upstream_ca, settings.upstream_cert, settings.upstream_key)
        self._dialer = Dialer({}, settings.api_key, tls if settings.upstream_tls or tls != Tls() else None)
        self._discovery = Discovery([endpoint.strip() for endpoint in settings.upstream.strip(", ").split(",")])
        keyless = settings.keys_copy and not settings.api_key
        # By the hash of their key. The one with none is the proxy's own.
        self._pools = {"": _Pool(self._dialer, _KeylessConnection if keyless else _Connection)}
        self._retiring: dict[_Connection, asyncio.Task[None]] = {}

    @property
    def router(self) -> Router:
        return self._pool().router

    @property
    def connections(self) -> list[_Connection]:
        return list(self._pool().current.values())

    async def ask_any(self, method: str, message: Message) -> Any:
        """Call a quick method of the Open Inference Protocol, on the first server that can answer."""
        *others, last = self.connections
        for connection in others:
            with contextlib.suppress(Unavailable, DeadlineExceeded):
                return await connection.open_inference(method, message, quick_deadline())
        return await last.open_inference(method, message, quick_deadline())

    async def ask_one(self, key: str, method: str, message: Message, deadline: float | None) -> Any:
        """Call a method once, on the server that every proxy chooses for `key` (rendezvous hashing)."""
        connection = max(self.connections, key=lambda each: hashlib.sha256(f"{each.endpoint} {key}".encode()).digest())
        return await connection.open_inference(method, message, deadline)

    async def tell_all(self, method: str, message: Message, deadline: float | None) -> None:
        """Call a method on every server. Once all have answered, raises the first failure."""
        calls = (connection.open_inference(method, message, deadline) for connection in self.connections)
        for answer in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer

    def report_refusal(self, model: str, code: str) -> None:
        """Have a server count a request that none of them saw. The count is lost if that server is down."""
        if (pool := self._pool()).kind is _KeylessConnection:
            return
        if not pool.refusals:
            asyncio.get_running_loop().call_later(_REPORT_AFTER_S, self._report_refusals, pool)
        pool.refusals.append((model, code))

    def keep_only(self, key_hashes: Collection[str]) -> None:
        """Close the connections of the keys that have been removed."""
        for removed in self._pools.keys() - {"", *key_hashes}:
            self._retire_all(self._pools.pop(removed).current.values())

    async def abandon(self) -> None:
        """Have every call that is open raise Unavailable."""
        for connection in [*(each for pool in self._pools.values() for each in pool.current.values()), *self._retiring]:
            await connection.close("the proxy stopped before the request finished (drain_timeout_s)")

    def _pool(self) -> _Pool:
        caller = CALLER.get()
        if not (pool := self._pools.get(caller.key_hash)):
            dialer = self._dialer.with_metadata(("authorization", f"Bearer {caller.api_key}"), (FOR_A_TEAM, "1"))
            pool = self._pools[caller.key_hash] = _Pool(dialer)
        if pool.targets is not self._discovery.targets:
            pool.targets, before = self._discovery.targets, pool.current
            pool.current = {
                target: before.pop(target) if target in before else pool.kind(target, pool.dialer)
                for target in pool.targets
            }
            pool.router.replace(list(pool.current.values()))
            self._retire_all(before.values())
        return pool

    def _report_refusals(self, pool: _Pool) -> None:
        refusals, pool.refusals = pool.refusals, []
        with contextlib.suppress(Unavailable):
            stream = random.choice(list(pool.current.values())).stream()
            for model, code in refusals:
                stream.report_refusal(model, code)

    def _retire_all(self, connections: Iterable[_Connection]) -> None:
        for connection in connections:
            self._retiring[connection] = asyncio.create_task(self._retire(connection))

    async def _retire(self, connection: _Connection) -> None:
        """A server that has left its name still finishes the calls that it has."""
        # A request that is being translated may be about to use it.
        await asyncio.sleep(_RETIRE_POLL_S)
        while not connection.idle:
            await asyncio.sleep(_RETIRE_POLL_S)
        await connection.close(f"the server at {connection.endpoint} is no longer behind its name")
        del self._retiring[connection]


def quick_deadline() -> float:
    return time.monotonic() + _QUICK_CALL_S

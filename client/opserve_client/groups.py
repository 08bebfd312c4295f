"""Sends small requests that arrive together as one request, so that they share the cost of the way to the model.

Only a model whose metadata says `stackable` takes groups. Whatever may concern only some members, a fault
included, is settled by sending them all alone, so each gets the answer or the error that it would have got anyway.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from opserve_client.feed import feed_to_tensors
from opserve_client.routing import Router
from opserve_protos.callers import ANONYMOUS, CALLER, Caller
from opserve_protos.dtypes import Array
from opserve_protos.errors import SendAlone, ServingError, TooLarge
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata
from opserve_protos.values import to_array

_Member = TypeVar("_Member")
_Result = TypeVar("_Result")

_MAX_MEMBERS = 128
# Past this, the work on a request's values outweighs what a group would save.
_MAX_MEMBER_BYTES = 16 * 1024
# While a group is on its way, the next one grows for at most this long. A request that finds none leaves at once.
_GROW_S = 0.005
# A group has the latest deadline of its members, so theirs may differ by this much at most.
_DEADLINE_SPREAD_S = 0.02


def deadline_key(deadline: float | None) -> float | None:
    """Requests may share a group only if they agree on this."""
    return deadline and deadline // _DEADLINE_SPREAD_S


@dataclass(eq=False, slots=True)
class _Group(Generic[_Member, _Result]):
    loop: asyncio.AbstractEventLoop
    members: list[_Member] = field(default_factory=list)
    results: list[asyncio.Future[_Result]] = field(default_factory=list)
    # The timer that will send it, and then the task that answers it.
    work: asyncio.Handle | asyncio.Task[None] | None = None


class Gatherer(Generic[_Member, _Result]):
    """Collects the members that come with one key. `answer` gets each group, and gives a result for each member."""

    def __init__(self, answer: Callable[[list[_Member]], Awaitable[Sequence[_Result]]]) -> None:
        self._answer = answer
        self._growing: dict[Hashable, _Group[_Member, _Result]] = {}
        self._on_its_way: dict[Hashable, _Group[_Member, _Result]] = {}

    async def join(self, key: Hashable, member: _Member) -> _Result:
        group = self._growing.get(key) or self._open(key)
        result: asyncio.Future[_Result] = group.loop.create_future()
        group.members.append(member)
        group.results.append(result)
        if len(group.members) == _MAX_MEMBERS:
            self._send(key)
        try:
            return await result
        except asyncio.CancelledError:
            if isinstance(group.work, asyncio.Task) and all(other.done() for other in group.results):
                group.work.cancel()
            raise

    def _open(self, key: Hashable) -> _Group[_Member, _Result]:
        group = self._growing[key] = _Group(asyncio.get_running_loop())
        if key in self._on_its_way:
            group.work = group.loop.call_later(_GROW_S, self._send, key)
        else:
            group.work = group.loop.call_soon(self._send, key)
        return group

    def _send(self, key: Hashable) -> None:
        group = self._growing.pop(key)
        if group.work:
            group.work.cancel()
        if not all(result.done() for result in group.results):
            self._on_its_way[key], group.work = group, group.loop.create_task(self._settle(group))
            group.work.add_done_callback(lambda _: self._send_next(key, group))

    async def _settle(self, group: _Group[_Member, _Result]) -> None:
        try:
            for result, value in zip(group.results, await self._answer(group.members), strict=True):
                if not result.done():
                    result.set_result(value)
        except Exception as failure:
            for result in group.results:
                if not result.done():
                    result.set_exception(failure)

    def _send_next(self, key: Hashable, answered: _Group[_Member, _Result]) -> None:
        if self._on_its_way.get(key) is answered:
            del self._on_its_way[key]
            if key in self._growing:
                self._send(key)


class _Unstackable(Exception):
    """The feeds cannot go as one. A ServingError would make the router fetch the metadata again."""


@dataclass(frozen=True)
class GroupCall:
    """Requests that differ only in their feeds and ids."""

    model: str
    version: str
    feeds: Sequence[Any]
    ids: Sequence[str]
    fetch: tuple[str, ...]
    deadline: float | None
    full_rank: bool = False
    caller: Caller = field(default_factory=CALLER.get)

    async def send(self, router: Router) -> Response | None:
        """Each member has an equal share of the rows. None if they must go alone; an error is the answer to all."""
        try:
            return await router.predict(self.model, self.version, self._translate, self.deadline)
        except (_Unstackable, SendAlone):
            return None
        except TooLarge as error:
            # An error has an id if its request reached a server.
            if error.request_id:
                raise
            return None

    def errors(self, error: ServingError) -> list[ServingError]:
        """Each member's copy of an error that `send` raised."""
        return [type(error)(error.message, error.request_id and request_id) for request_id in self.ids]

    async def _translate(self, model: ModelMetadata) -> Request:
        if not model.stackable:
            raise _Unstackable("the model takes no groups")
        try:
            inputs = feed_to_tensors(self.feeds[0], model, full_rank=self.full_rank)
            if len(self.feeds) == 1:
                return Request(self.model, "", inputs, self.fetch, request_id=self.ids[0], caller=self.caller)
            stacked = _stacked(self.feeds, inputs, model)
        # Whatever one feed raises is for its own caller alone to see.
        except Exception as failure:
            raise _Unstackable from failure
        return Request(
            self.model, "", stacked, self.fetch, request_id=self.ids[0], member_ids=self.ids, caller=self.caller
        )


def _stacked(feeds: Sequence[Any], first: Mapping[str, Array], model: ModelMetadata) -> dict[str, Array]:
    """The feed rule goes by names and shapes alone, so feeds that look like the first are laid out as it was."""
    if sum(array.nbytes for array in first.values()) > _MAX_MEMBER_BYTES:
        raise ValueError("the requests are too large to gain from a group")
    samples = feeds
    if isinstance(feeds[0], list):
        if set(map(type, feeds)) != {list} or set(map(len, feeds)) != {len(feeds[0])}:
            raise ValueError("the feeds differ in their number of samples")
        samples = [sample for feed in feeds for sample in feed]
    if set(map(type, samples)) != {dict} or any(sample.keys() != first.keys() for sample in samples):
        raise ValueError("the feeds differ in their inputs")
    stacked = {}
    for name, like in first.items():
        if name not in model.inputs or like.dtype.hasobject:
            raise ValueError("the feeds hold texts, or rows of different lengths")
        values: Any = [sample[name] for sample in samples]
        if type(values[0]) is np.ndarray:
            if len({(type(value), getattr(value, "dtype", None), np.shape(value)) for value in values}) > 1:
                raise ValueError("the arrays differ in their types or shapes")
            values = np.array(values)
        stacked[name] = to_array(values, model.inputs[name], name).reshape(len(feeds) * len(like), *like.shape[1:])
    return stacked


def row_ranges(response: Response, members: int) -> list[slice]:
    """Each member's rows of the outputs, for a group of several."""
    rows = len(next(iter(response.outputs.values()), ())) // members
    return [slice(member * rows, (member + 1) * rows) for member in range(members)]


class CallMember(NamedTuple):
    """One call of a Python client."""

    router: Router
    feed: Any
    fetch: tuple[str, ...]
    full_rank: bool
    request_id: str
    deadline: float | None
    caller: Caller = ANONYMOUS


async def answer_calls(model: str, version: str, calls: list[CallMember]) -> Sequence[Response | ServingError | None]:
    """None is for a call that has to go alone."""
    first, ids = calls[0], [call.request_id for call in calls]
    deadline = first.deadline and max(call.deadline or 0 for call in calls)
    feeds = [call.feed for call in calls]
    group = GroupCall(model, version, feeds, ids, first.fetch, deadline, first.full_rank, first.caller)
    try:
        if not (whole := await group.send(first.router)):
            return [None] * len(calls)
    except ServingError as error:
        return group.errors(error)
    if len(calls) == 1:
        return [whole]
    return [
        Response(whole.model, whole.version, {name: array[rows] for name, array in whole.outputs.items()}, request_id)
        for request_id, rows in zip(ids, row_ranges(whole, len(calls)), strict=True)
    ]

"""Caps the requests that one proxy process has in flight, by count and by bytes. It reads no clock.

A model may hold no more than is left free. So one model takes at most half of each cap, and however many
models are backed up, there is room for another. Each team's use of a model counts by itself, so a refusal tells
one team nothing about another's.
"""

from dataclasses import dataclass
from typing import Self

from opserve_protos.errors import Overloaded
from opserve_protos.wording import counted, shown, sized

_MIN_BYTES = 512 * 2**20
# A server's refusals never lower a model's cap past this, since a few of them may be one request's fault.
_MIN_LEARNED_CAP = 16


@dataclass(slots=True)
class _Usage:
    name: str
    requests: int = 0
    bytes: int = 0
    # Once a server has refused a request: how many it had room for, and its words.
    learned_cap: int | None = None
    cause: str = ""


class InFlight:
    def __init__(self, max_requests: int, max_body_size: int) -> None:
        self.max_requests = self.free_requests = max_requests
        self.max_bytes = self.free_bytes = max(8 * max_body_size, _MIN_BYTES)
        self.by_model: dict[tuple[str, str], _Usage] = {}


class Ticket:
    """One request's share of the caps, which it holds for the length of a `with` block."""

    __slots__ = ("_all", "_bytes", "_team", "_usage")

    def __init__(self, in_flight: InFlight, team: str = "") -> None:
        self._all, self._team, self._bytes = in_flight, team, 0
        self._usage: _Usage | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def admit(self, model: str, *, always: bool = False) -> None:
        """Count the request, and its bytes so far, as that model's. Raises Overloaded, unless `always`."""
        size = self._release()
        usage = self._all.by_model.get((self._team, model)) or _Usage(model)
        if usage.learned_cap is not None and usage.requests >= usage.learned_cap:
            raise Overloaded(usage.cause)
        if usage.requests >= self._all.free_requests and not always:
            held = f"{counted(usage.requests, 'request')} in flight for {shown(model)}"
            raise _full(held, f"{self._all.max_requests} (max_in_flight)")
        self._usage = self._all.by_model[self._team, model] = usage
        usage.requests += 1
        self._all.free_requests -= 1
        self.hold(size)

    def hold(self, size: int) -> None:
        """Count more bytes of the request's body. Raises Overloaded."""
        if not (size and (usage := self._usage)):
            return
        self._bytes += size
        usage.bytes += size
        self._all.free_bytes -= size
        if usage.bytes > self._all.free_bytes:
            self._release()
            raise _full(f"{sized(usage.bytes)} of bodies for {shown(usage.name)}", sized(self._all.max_bytes))

    def answered(self, overload: str | None) -> None:
        """`overload` is the message with which a server refused the request, if it did.

        The model's cap falls to what the server has room for, so that the excess is refused before it is parsed.
        Each other answer raises the cap by one, and it ends with the model's last request.
        """
        if usage := self._usage:
            if overload:
                usage.learned_cap, usage.cause = max(usage.requests - 1, _MIN_LEARNED_CAP), overload
            elif usage.learned_cap is not None:
                usage.learned_cap += 1

    def _release(self) -> int:
        usage, size = self._usage, self._bytes
        if usage:
            self._usage, self._bytes = None, 0
            usage.requests -= 1
            usage.bytes -= size
            self._all.free_requests += 1
            self._all.free_bytes += size
            if not usage.requests:
                del self._all.by_model[self._team, usage.name]
        return size


def _full(held: str, cap: str) -> Overloaded:
    return Overloaded(f"the proxy is overloaded: it has {held}, whose share of {cap} is used up; try again later")

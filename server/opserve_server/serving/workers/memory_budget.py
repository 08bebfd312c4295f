"""Keeps the server within `memory_budget`, by evicting the idle workers that were used least recently."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from opserve_protos.wording import counted, sized
from opserve_server.base.errors import StartupError

_POLL_S = 0.01
_MEASURE_S, _FRONT_READINGS = 1.0, 60


class NoRoom(StartupError):
    """The models that fill the budget were all busy for as long as a load could wait."""


class Occupant(Protocol):
    """A supervisor, as the budget knows it."""

    def idle_since(self) -> float | None:
        """When its worker last had work, or None if that may not be evicted now."""

    def evict(self) -> None: ...


@dataclass(eq=False)
class Reservation:
    """One worker's part of the budget, from before it starts until it has ended."""

    occupant: Occupant
    # An estimate, until the worker has been measured.
    size_bytes: int
    pinned: bool
    shared: bool
    # Set once it has a process of its own. It blocks.
    measure: Callable[[], int] | None = None
    measured_bytes: int = 0
    loaded: bool = False
    leaving: bool = False


def choose_victims(idle: Iterable[tuple[float, Reservation]], shortfall_bytes: int) -> list[Reservation]:
    """The least recently used, until they make up the shortfall. All of them, if they cannot."""
    victims = []
    for _, reservation in sorted(idle, key=lambda pair: pair[0]):
        if shortfall_bytes <= 0:
            break
        victims.append(reservation)
        shortfall_bytes -= reservation.size_bytes
    return victims


class SharedMemoryUse(Protocol):
    """The shared worker's process, which is measured whole."""

    # What it takes with no model in it.
    empty_bytes: int

    def resident_bytes(self) -> int: ...


class MemoryBudget:
    def __init__(self, limit_bytes: int, shared: SharedMemoryUse, measure_front: Callable[[], int]) -> None:
        """`measure_front` gives what the processes other than workers take. It blocks."""
        self.limit_bytes, self._shared, self._measure_front = limit_bytes, shared, measure_front
        # The latest readings. Queues make it swell for a moment, so the least is what a model must fit beside.
        self._front_bytes = deque([0], maxlen=_FRONT_READINGS)
        self._reservations: set[Reservation] = set()

    @property
    def used_bytes(self) -> int:
        apart = (each.size_bytes for each in self._reservations if not (each.shared and each.loaded))
        return self._front_bytes[-1] + self._shared.resident_bytes() + sum(apart)

    async def reserve(self, reservation: Reservation, patience_s: float) -> None:
        """Returns when there is room for it. Raises NoRoom. Call `release` either way."""
        give_up_at = time.monotonic() + patience_s
        while self.used_bytes + reservation.size_bytes > self.limit_bytes:
            others = [each for each in self._reservations - {reservation} if not each.pinned]
            if not others:
                # Only loading it can show whether the estimate was too high.
                break
            if self._evict(reservation.size_bytes, in_vain=False):
                # Taken now, or another load could take the room while the evicted workers stop.
                self._reservations.add(reservation)
                while any(each.leaving for each in self._reservations) and self.used_bytes > self.limit_bytes:
                    await asyncio.sleep(_POLL_S / 5)
                self._reservations.discard(reservation)
            elif time.monotonic() > give_up_at:
                raise NoRoom(
                    f"the memory_budget of {sized(self.limit_bytes)} had no room for it in {patience_s:.3g} s, "
                    f"because {counted(len(others), 'other model')} stayed busy"
                )
            else:
                await asyncio.sleep(_POLL_S)
        self._reservations.add(reservation)

    def release(self, reservation: Reservation) -> None:
        self._reservations.discard(reservation)

    async def check_fit(self, reservation: Reservation) -> None:
        """Measure a new worker, and make room for what it has grown to. Raises StartupError if it can never fit."""
        await _measure([reservation])
        pinned = sum(each.size_bytes for each in self._reservations - {reservation} if each.pinned)
        own = min(filter(None, self._front_bytes), default=0) + self._shared.empty_bytes
        if reservation.measured_bytes > (room := self.limit_bytes - own - pinned):
            raise StartupError(
                f"it takes at least {sized(reservation.measured_bytes)}, and the memory_budget of "
                f"{sized(self.limit_bytes)} leaves {sized(max(room, 0))} beside the server's own processes"
                f"{' and the pinned models' if pinned else ''}; raise --memory-budget"
            )
        self._evict(0, in_vain=True)

    async def keep(self) -> None:
        """Requests and ops can make a worker grow. Runs until cancelled."""
        while True:
            await self.measure()
            self._evict(0, in_vain=True)
            await asyncio.sleep(_MEASURE_S)

    async def measure(self) -> None:
        self._front_bytes.append(await asyncio.to_thread(self._measure_front))
        await _measure([each for each in self._reservations if each.loaded])

    def _evict(self, needed_bytes: int, *, in_vain: bool) -> bool:
        """Whether room is being made. Only `in_vain` does it evict models whose leaving would not be enough."""
        leaving = sum(each.size_bytes for each in self._reservations if each.leaving)
        if (shortfall := self.used_bytes - leaving + needed_bytes - self.limit_bytes) <= 0:
            return True
        staying = [each for each in self._reservations if not (each.pinned or each.leaving)]
        idle = [(since, each) for each in staying if each.loaded and (since := each.occupant.idle_since())]
        victims = choose_victims(idle, shortfall)
        enough = sum(each.size_bytes for each in victims) >= shortfall
        if not (enough or in_vain or len(victims) == len(staying)):
            return False
        for victim in victims:
            victim.leaving = True
            victim.occupant.evict()
        return bool(victims)


async def _measure(reservations: list[Reservation]) -> None:
    if measures := {each: each.measure for each in reservations if each.measure}:
        sizes = await asyncio.to_thread(lambda: [measure() for measure in measures.values()])
        for each, size in zip(measures, sizes, strict=True):
            each.measured_bytes, each.size_bytes = size, size if each.loaded else max(size, each.size_bytes)

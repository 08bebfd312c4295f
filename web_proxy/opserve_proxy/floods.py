"""Which requests to refuse unread. Translating a flood, only to have it refused, would take the model's cores."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from flask import Response

# A flood is this many refusals, each within this time of the last. Fewer cost little, and may be one request's fault.
# A proxy that has fallen behind hears its refusals late, so it must not wait for many.
_FLOOD, _GAP_S = 16, 0.5
# Each of a server's refusals earns this many repeats, and no more come in a row, so that its queue stays full.
_REPEATS = 7
_MOST_EARNED = 256


@dataclass(frozen=True, slots=True)
class Refusal:
    """A server's answer that a version is overloaded."""

    # Whether a body that is posted to the same path is surely for the same version, in the same dialect.
    covers: Callable[[bytes], bool]
    # Counts it once more, and gives the reply for the request with this id.
    repeat: Callable[[str], Response]


@dataclass(slots=True)
class _Streak:
    last: Refusal
    count: int = 0
    until: float = 0.0
    earned: int = 0
    in_a_row: int = 0


class Floods:
    """Reads no clock."""

    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = {}
        self._open = Counter[str]()

    @contextlib.contextmanager
    def answering(self, path: str) -> Iterator[None]:
        """Around each request that is let in. With none left to wait for, a path's flood is over."""
        self._open[path] += 1
        try:
            yield
        finally:
            self._open[path] -= 1
            if not self._open[path]:
                del self._open[path]
                self._streaks.pop(path, None)

    def note(self, path: str, refusal: Refusal, now: float) -> None:
        """Call it while `answering`."""
        streak = self._streaks.get(path)
        if not streak or streak.until <= now:
            streak = self._streaks[path] = _Streak(refusal)
        streak.last, streak.count, streak.until = refusal, streak.count + 1, now + _GAP_S
        if streak.count >= _FLOOD:
            streak.earned = min(streak.earned + _REPEATS, _MOST_EARNED)

    def refusal_for(self, path: str, body: bytes, now: float) -> Refusal | None:
        streak = self._streaks.get(path)
        if not (streak and streak.earned and now < streak.until and streak.last.covers(body)):
            return None
        if streak.in_a_row == _REPEATS:
            streak.in_a_row = 0
            return None
        streak.earned, streak.in_a_row = streak.earned - 1, streak.in_a_row + 1
        return streak.last

"""How large a share of the calls each of several servers should get. It reads no clock."""

import math
import random
import threading
from collections.abc import Sequence

# How far one answer moves a server's latency, and the age at which an old figure counts for little.
_SMOOTHING = 0.2
_MEMORY_S = 5.0
# Beside the fastest server's. A slow one must be tried now and then, or its recovery would go unseen.
_LEAST_SHARE = 0.02
_SHORTEST_S = 1e-5


class Pace:
    """One server's recent latency and open calls. Safe between threads."""

    def __init__(self) -> None:
        self.latency_s: float | None = None
        # How many calls are open, and the sum of the times at which they began.
        self.open_calls = (0, 0.0)
        self._measured_at = 0.0
        self._lock = threading.Lock()

    def begin(self, now: float) -> None:
        with self._lock:
            count, began = self.open_calls
            self.open_calls = count + 1, began + now

    def end(self, began_at: float, now: float, *, answered: bool) -> None:
        """A call that was not `answered` shows only that an answer takes at least that long."""
        took_s = max(now - began_at, _SHORTEST_S)
        with self._lock:
            count, began = self.open_calls
            self.open_calls = count - 1, began - began_at if count > 1 else 0.0
            if self.latency_s is None:
                self.latency_s = took_s if answered else None
            elif answered or took_s > self.latency_s:
                step = max(_SMOOTHING, 1 - math.exp((self._measured_at - now) / _MEMORY_S))
                self.latency_s += step * (took_s - self.latency_s)
            self._measured_at = now


def shares(paces: Sequence[Pace], now: float) -> list[float]:
    """A share falls with the square of latency, with the count of open calls, and while those are overdue."""
    fastest_s = min((pace.latency_s for pace in paces if pace.latency_s), default=1.0)
    weights = []
    for pace in paces:
        latency_s, (count, began) = pace.latency_s or fastest_s, pace.open_calls
        waited_s = now - began / count if count else 0.0
        on_time = latency_s / max(waited_s, latency_s)
        weights.append(max((fastest_s / latency_s) ** 2, _LEAST_SHARE) * on_time / (count + 1))
    return weights


def draw_order(paces: Sequence[Pace], now: float) -> list[int]:
    """Every index, shuffled so that the chance of coming first is in proportion to the share."""
    keys = [random.expovariate(share) for share in shares(paces, now)]
    return sorted(range(len(keys)), key=keys.__getitem__)

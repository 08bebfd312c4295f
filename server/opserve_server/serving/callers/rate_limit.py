"""A team's rate limit, as a token bucket. It reads no clock."""

from opserve_server.base.config.keys_file import Rate


class TokenBucket:
    def __init__(self, rate: Rate, burst: int | None, now: float) -> None:
        self._per_second = rate.requests / rate.period_s
        self._size = burst or rate.requests
        self._tokens, self._filled_at = float(self._size), now

    def take(self, count: int, now: float) -> float:
        """0 if it took all `count` tokens. Otherwise it takes none, and gives the seconds until it has them."""
        self._tokens = min(self._tokens + (now - self._filled_at) * self._per_second, self._size)
        self._filled_at = now
        if self._tokens < count:
            return (count - self._tokens) / self._per_second
        self._tokens -= count
        return 0

    def give_back(self, count: int) -> None:
        self._tokens += count

"""Shares the server's threads among its models."""

from collections.abc import Callable


class Cores:
    """Counts the batches that are running, over all models.

    A model with none running may always start one, so that no model can starve another.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.busy = 0
        self._waiting: dict[Callable[[], None], None] = {}

    @property
    def idle(self) -> int:
        return max(self.count - self.busy, 0)

    def call_when_idle(self, callback: Callable[[], None]) -> None:
        self._waiting[callback] = None

    def release(self) -> None:
        self.busy -= 1
        while self._waiting and self.idle:
            callback = next(iter(self._waiting))
            del self._waiting[callback]
            callback()

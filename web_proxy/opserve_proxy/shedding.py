"""Spares a full model's server, and the proxy, the work on requests that would only be refused."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from flask import g

from opserve_client.routing import Router, Translate
from opserve_protos.errors import Overloaded
from opserve_protos.messages import Response

# How long a refusal is believed. It bounds how late we learn of room that other callers have left.
_BELIEVED_S = 0.25


@dataclass(frozen=True, slots=True)
class _Full:
    # How many of our calls it had.
    calls: int
    until: float
    message: str


class SheddingRouter(Router):
    """Once a version has refused a call as overloaded, it is sent another only when one of ours has ended.

    Call it from a view. `report` gets the model, the code and the version of each call that it refuses by itself.
    """

    def __init__(self, report: Callable[[str, str, str], None], clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__([])
        self._report, self._clock = report, clock
        self._open = Counter[tuple[str, str]]()
        self._full: dict[tuple[str, str], _Full] = {}

    async def predict(self, model: str, version: str, translate: Translate, deadline: float | None) -> Response:
        key = model, version
        if (full := self._full.get(key)) and self._open[key] >= full.calls and self._clock() < full.until:
            self._report(model, Overloaded.code, version)
            raise Overloaded(full.message, g.request_id)
        self._open[key] += 1
        try:
            return await super().predict(model, version, translate, deadline)
        except Overloaded as refusal:
            self._full[key] = _Full(self._open[key] - 1, self._clock() + _BELIEVED_S, refusal.message)
            raise
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]
                self._full.pop(key, None)

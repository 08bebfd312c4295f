"""Compares a canary with the stable version, and decides when it has passed its bounds. It reads no clock."""

import math
import statistics
from collections import deque
from collections.abc import Mapping

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.metadata import CanaryReport, Outcomes
from opserve_server.base.config.schema import ModelSettings

_WINDOW = 1000
# Fewer requests than this decide nothing, and nor do fewer errors.
_LEAST_REQUESTS, _LEAST_ERRORS = 20, 3
# Callers' bad requests fail on both versions, so a sound canary can get more of them by chance: not this many
# standard deviations more.
_CHANCE_DEVIATIONS = 4
# A smaller difference can come from a cold cache alone.
_LEAST_DELAY_MS = 5.0


class Side:
    """One version's latest requests."""

    def __init__(self) -> None:
        # How long each took, or None if it failed.
        self._seconds: deque[float | None] = deque(maxlen=_WINDOW)

    def observe(self, seconds: float | None) -> None:
        self._seconds.append(seconds)

    def outcomes(self) -> Outcomes:
        answered = [seconds for seconds in self._seconds if seconds is not None]
        requests = len(self._seconds)
        return Outcomes(requests, requests - len(answered), 1000 * statistics.median(answered or [0]))


class Comparison:
    def __init__(self) -> None:
        self.stable, self.canary = Side(), Side()
        self.distances: deque[float] = deque(maxlen=_WINDOW)
        self.dropped_shadows = 0

    def report(self, canary_percent: float, shadow_percent: float) -> CanaryReport:
        return CanaryReport(
            canary_percent=canary_percent,
            shadow_percent=shadow_percent,
            stable=self.stable.outcomes(),
            canary=self.canary.outcomes(),
            compared=len(self.distances),
            mean_distance=statistics.fmean(self.distances or [0]),
            dropped_shadows=self.dropped_shadows,
        )


def bound_passed(report: CanaryReport, bounds: ModelSettings) -> str:
    """Why the canary must be withdrawn, or ""."""
    stable, canary = report.stable, report.canary
    if canary.requests < _LEAST_REQUESTS:
        return ""
    rate = stable.errors / max(stable.requests, 1)
    excess = canary.errors - rate * canary.requests
    by_chance = _CHANCE_DEVIATIONS * math.sqrt(canary.requests * rate * (1 - rate))
    allowed = max(by_chance, canary.requests * bounds.canary_max_error_percent / 100)
    if canary.errors >= _LEAST_ERRORS and excess > allowed:
        return (
            f"it failed {canary.errors} of {canary.requests} requests, and the stable version {stable.errors} of "
            f"{stable.requests} (canary_max_error_percent is {bounds.canary_max_error_percent:g})"
        )
    timed = min(side.requests - side.errors for side in (stable, canary)) >= _LEAST_REQUESTS
    allowed_ms = max(stable.median_ms * bounds.canary_max_latency_ratio, stable.median_ms + _LEAST_DELAY_MS)
    if timed and canary.median_ms > allowed_ms:
        return (
            f"its median latency was {canary.median_ms:.1f} ms, and the stable version's {stable.median_ms:.1f} ms "
            f"(canary_max_latency_ratio is {bounds.canary_max_latency_ratio:g})"
        )
    bound = bounds.canary_max_distance
    if bound is not None and report.compared >= _LEAST_REQUESTS and report.mean_distance > bound:
        return (
            f"its outputs were at a mean distance of {report.mean_distance:.3g} from the stable version's, over "
            f"{report.compared} requests (canary_max_distance is {bound:g})"
        )
    return ""


def distance(stable: Mapping[str, Array], canary: Mapping[str, Array]) -> float:
    """The largest over the outputs, from 0 to 2. NaN if the canary gives NaN or infinity in place of a number."""
    return float(np.max([_distance(array, canary.get(name)) for name, array in stable.items()], initial=0))


def _distance(stable: Array, canary: Array | None) -> float:
    if canary is None or canary.shape != stable.shape or canary.dtype != stable.dtype:
        return 1
    if not dtypes.is_float(dtypes.FROM_NUMPY[stable.dtype]):
        return float(np.mean(stable != canary)) if stable.size else 0
    finite = np.isfinite(stable)
    pair = np.array([stable[finite], canary[finite]], np.float64)
    if not np.isfinite(pair).all():
        return math.nan
    if not (largest := np.abs(pair).max(initial=0)):
        return 0
    pair /= largest
    return float(np.linalg.norm(pair[0] - pair[1]) / np.linalg.norm(pair, axis=1).max())

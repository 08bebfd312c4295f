"""The counters, gauges and histograms that ops report. A worker records them, and its server publishes them."""

import array
import bisect
import itertools
import math
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError

SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_NAME = re.compile(r"[a-z][a-z0-9_]*")
# Prometheus gives these endings a meaning.
_RESERVED = ("_total", "_count", "_sum", "_bucket", "_created")
# Every message about a request carries them all.
_MAX_VALUES = 1024


@dataclass(frozen=True)
class Declared:
    step: str
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    meaning: str = field(compare=False)
    buckets: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        """How many values it has. A histogram's are a count for each bucket, one for the rest, and the sum."""
        return len(self.buckets) + 2 if self.kind == "histogram" else 1


class Reading(NamedTuple):
    """A worker's values since it started, as doubles, in the order of their declarations."""

    # Threads may send theirs out of order. The highest is the latest.
    number: int
    values: bytes


class Recorder:
    """The values of one pipeline's metrics. Any thread may use it."""

    def __init__(self) -> None:
        self.declared: list[Declared] = []
        self.values = array.array("d")
        self.lock = threading.Lock()
        self._numbers = itertools.count()
        self._sealed = False

    def of(self, step: str) -> "OpMetrics":
        return OpMetrics(self, step)

    def declare(self, metric: Declared) -> int:
        """Returns the place of its first value. Raises StartupError."""
        name, bounds = shown(metric.name), (-math.inf, *metric.buckets, math.inf)
        if self._sealed:
            raise StartupError(f"the metric {name} is declared too late; declare it in the op's constructor")
        if not _NAME.fullmatch(metric.name) or f"_{metric.name}".endswith(_RESERVED):
            raise StartupError(
                f"{name} cannot name a metric; use lower-case letters, digits and underscores, "
                f"and end in none of {', '.join(_RESERVED)}"
            )
        if any((other.step, other.name) == (metric.step, metric.name) for other in self.declared):
            raise StartupError(f"the metric {name} is declared twice")
        if not all(low < high for low, high in itertools.pairwise(bounds)):
            raise StartupError(f"the buckets of {name} are {list(metric.buckets)}; expected finite numbers that rise")
        if (size := len(self.values) + metric.width) > _MAX_VALUES:
            raise StartupError(
                f"with {name}, the model's metrics have {size} values; the limit is {_MAX_VALUES}, "
                "so declare fewer metrics or buckets"
            )
        self.declared.append(metric)
        self.values.extend([0] * metric.width)
        return size - metric.width

    def seal(self) -> None:
        self._sealed = True

    def read(self) -> Reading | None:
        if not self.values:
            return None
        with self.lock:
            return Reading(next(self._numbers), self.values.tobytes())


class _Metric:
    def __init__(self, recorder: Recorder, declared: Declared) -> None:
        self._place, self._declared = recorder.declare(declared), declared
        self._values, self._lock = recorder.values, recorder.lock

    def _check(self, value: float, least: float = -math.inf) -> None:
        """One such value would spoil a total for as long as the server runs."""
        if not math.isfinite(value) or value < least:
            expected = "a finite number" if least else "a finite number that is not negative"
            raise ValueError(f"the metric {shown(self._declared.name)} was given {value}; expected {expected}")


class Counter(_Metric):
    def add(self, amount: float = 1) -> None:
        self._check(amount, least=0)
        with self._lock:
            self._values[self._place] += float(amount)


class Gauge(_Metric):
    def set(self, value: float) -> None:
        self._check(value)
        self._values[self._place] = value


class Histogram(_Metric):
    def observe(self, value: float, times: int = 1) -> None:
        self._check(value)
        self._check(times, least=0)
        buckets = self._declared.buckets
        with self._lock:
            self._values[self._place + bisect.bisect_left(buckets, value)] += times
            self._values[self._place + len(buckets) + 1] += float(value) * times


class OpMetrics:
    """Declares a step's metrics, in its op's constructor. `/metrics` has each as `opserve_op_NAME`.

    Any thread may update one. The server learns the values with each answer, part or report of progress.
    """

    def __init__(self, recorder: Recorder, step: str) -> None:
        self._recorder, self._step = recorder, step

    def counter(self, name: str, meaning: str) -> Counter:
        """A total that only grows, and outlasts the worker."""
        return Counter(self._recorder, Declared(self._step, "counter", name, meaning))

    def gauge(self, name: str, meaning: str) -> Gauge:
        """A present amount. The server adds up those of the version's live workers."""
        return Gauge(self._recorder, Declared(self._step, "gauge", name, meaning))

    def histogram(self, name: str, meaning: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        """`buckets` are upper bounds. The default suits times in seconds."""
        return Histogram(self._recorder, Declared(self._step, "histogram", name, meaning, tuple(map(float, buckets))))

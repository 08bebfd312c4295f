"""What the server counts, and its Prometheus form. Only the event loop touches it, so it takes no locks."""

import bisect
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from opserve_server.base.config.keys_file import Team
from opserve_server.base.op_metrics import SECONDS
from opserve_server.serving.op_totals import OpTotals, op_families

_REQUESTS = (1, 2, 4, 8, 16, 32, 64)
# Counts for this many versions that are gone stay, so that a scrape can still read them.
_KEPT_RETIRED = 32
_MAX_TALLIED_ROWS = 1024
_LABELS = ["model", "version"]
_TEAM_REQUESTS, _TEAM_SECONDS = "opserve_team_requests", "opserve_team_request_seconds"

Key = tuple[str, str]


class Histogram:
    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self.total += value * times

    @property
    def count(self) -> int:
        return sum(self._counts)

    def buckets(self) -> list[tuple[str, float]]:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(bounds, itertools.accumulate(self._counts), strict=True))


@dataclass
class VersionMetrics:
    requests: Counter[str] = field(default_factory=Counter)
    request_seconds: Histogram = field(default_factory=Histogram)
    queue_seconds: Histogram = field(default_factory=Histogram)
    step_seconds: defaultdict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))
    bundle_requests: Histogram = field(default_factory=lambda: Histogram(_REQUESTS))
    restarts: int = 0
    evictions: int = 0
    loads: Counter[str] = field(default_factory=Counter)
    # The part of `request_seconds` that ended in an error.
    failed_seconds: float = 0.0
    # When the last batch ended, in seconds since 1970.
    last_run_at: float = 0.0
    # The runs of ONNX models: how many, their rows in all, and how many there were of each small size.
    runs: int = 0
    rows: int = 0
    runs_by_rows: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    ops: OpTotals = field(default_factory=OpTotals)

    def observe_requests(self, code: str, seconds: float, count: int) -> None:
        self.requests[code] += count
        self.request_seconds.observe(seconds, count)
        if code != "OK":
            self.failed_seconds += seconds * count

    def observe_batch(
        self, step_seconds: Iterable[tuple[str, float]], requests: int, batch_rows: Sequence[int]
    ) -> None:
        self.last_run_at = time.time()
        for rows in batch_rows:
            self.runs += 1
            self.rows += rows
            if rows <= _MAX_TALLIED_ROWS:
                self.runs_by_rows[rows] += 1
        self.bundle_requests.observe(requests)
        for step, seconds in step_seconds:
            self.step_seconds[step].observe(seconds, requests)


@dataclass(frozen=True)
class Levels:
    """A version's state at one moment."""

    ready: bool
    queue_depth: int
    queue_bytes: int
    workers: int
    worker_memory_bytes: int


_GAUGES = {
    "ready": "Whether the version can answer.",
    "queue_depth": "Requests waiting.",
    "queue_bytes": "Size of their tensors.",
    "workers": "Workers that take its requests: one for each replica.",
    "worker_memory_bytes": "Resident memory of the version's workers.",
}
_HISTOGRAMS = {
    "request_seconds": "Time from admission to the answer.",
    "queue_seconds": "Time from admission to the start of the run.",
    "bundle_requests": "Requests in each batch.",
}


class Metrics(Collector):
    """Labels come from loaded models, their ops, the keys file and the error table alone, never from a request."""

    def __init__(self) -> None:
        self._versions: dict[Key, VersionMetrics] = {}
        self._levels: Mapping[Key, Levels] = {}
        # Requests for a model that the server does not have.
        self.unknown = VersionMetrics()
        self.proxy_restarts = 0
        self.storage_ok = True
        self.budget_used_bytes: int | None = None
        self.keys_file_ok: bool | None = None
        # By team, model and code; and by team and model.
        self.team_requests: Counter[tuple[str, str, str]] = Counter()
        self.team_seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._reader: Team | None = None
        self._started_at = time.time()

    def of(self, model: str, version: str) -> VersionMetrics:
        return self._versions.setdefault((model, version), VersionMetrics())

    def forget_all_but(self, present: Iterable[Key]) -> None:
        wanted = set(present)
        for key in [key for key in self._versions if key not in wanted][:-_KEPT_RETIRED]:
            del self._versions[key]

    def text(self, levels: Mapping[Key, Levels], reader: Team | None = None) -> str:
        """A `reader` sees only its own models and, unless it administers, only its own counts among the teams'."""
        self._levels, self._reader = levels, reader
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        for family in itertools.chain(self._of_models(), self._of_teams()):
            if team := self._reader:
                family.samples = [sample for sample in family.samples if _may_read(team, family.name, sample.labels)]
                # The name of an op's own metric tells of its model.
                if not family.samples:
                    continue
            yield family

    def _of_teams(self) -> Iterator[Metric]:
        if self.keys_file_ok is None:
            return
        requests = CounterMetricFamily(_TEAM_REQUESTS, "Each team's requests.", labels=["team", "model", "code"])
        seconds = CounterMetricFamily(_TEAM_SECONDS, "Their time from arrival to the answer.", labels=["team", "model"])
        for labels, count in self.team_requests.items():
            requests.add_metric(labels, count)
        for pair, total in self.team_seconds.items():
            seconds.add_metric(pair, total)
        yield from (requests, seconds)
        yield GaugeMetricFamily(
            "opserve_keys_file_ok", "Whether the keys file's last edit is in force.", self.keys_file_ok
        )

    def _of_models(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("opserve_requests", "Requests answered.", labels=[*_LABELS, "code"])
        loads = CounterMetricFamily("opserve_loads", "Loads and reloads.", labels=[*_LABELS, "result"])
        restarts = CounterMetricFamily("opserve_worker_restarts", "Workers started in another's place.", labels=_LABELS)
        evictions = CounterMetricFamily("opserve_evictions", "Times that it left memory.", labels=_LABELS)
        steps = HistogramMetricFamily("opserve_step_seconds", "Time in each step.", labels=[*_LABELS, "step"])
        for code, count in self.unknown.requests.items():
            requests.add_metric(["", "", code], count)
        for key, version in self._versions.items():
            restarts.add_metric(key, version.restarts)
            evictions.add_metric(key, version.evictions)
            for family, counts in ((requests, version.requests), (loads, version.loads)):
                for label, count in counts.items():
                    family.add_metric([*key, label], count)
            for step, seconds in version.step_seconds.items():
                steps.add_metric([*key, step], seconds.buckets(), seconds.total)
        yield from (requests, loads, restarts, evictions, steps)
        for name, meaning in _HISTOGRAMS.items():
            histograms = HistogramMetricFamily(f"opserve_{name}", meaning, labels=_LABELS)
            for key, version in self._versions.items():
                histograms.add_metric(key, getattr(version, name).buckets(), getattr(version, name).total)
            yield histograms
        for name, meaning in _GAUGES.items():
            gauges = GaugeMetricFamily(f"opserve_{name}", meaning, labels=_LABELS)
            for key, levels in self._levels.items():
                gauges.add_metric(key, getattr(levels, name))
            yield gauges
        yield from op_families({key: version.ops for key, version in self._versions.items()})
        yield CounterMetricFamily("opserve_proxy_restarts", "Proxies started in another's place.", self.proxy_restarts)
        yield GaugeMetricFamily("opserve_start_time_seconds", "When the server started, since 1970.", self._started_at)
        yield GaugeMetricFamily("opserve_storage_ok", "Whether the last look at storage worked.", self.storage_ok)
        if (used := self.budget_used_bytes) is not None:
            yield GaugeMetricFamily("opserve_memory_budget_used_bytes", "What the workers take of the budget.", used)


def _may_read(team: Team, family: str, labels: Mapping[str, str]) -> bool:
    if family in (_TEAM_REQUESTS, _TEAM_SECONDS) and not (team.admin or labels["team"] == team.name):
        return False
    return not (model := labels.get("model")) or team.may_call(model)

"""Adds up the metrics that a version's ops report, over its workers past and present."""

import array
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from opserve_server.base.op_metrics import Declared, Reading

_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}


class WorkerValues:
    """The latest that one worker has reported."""

    def __init__(self, declared: Sequence[Declared], reading: Reading | None) -> None:
        self.declared, self._reading = declared, reading or Reading(0, b"")

    def update(self, reading: Reading) -> None:
        self._reading = max(self._reading, reading)

    def __iter__(self) -> Iterator[tuple[Declared, list[float]]]:
        values = iter(array.array("d", self._reading.values))
        return ((metric, list(itertools.islice(values, metric.width))) for metric in self.declared)


class OpTotals:
    def __init__(self) -> None:
        self._live: list[WorkerValues] = []
        # What the workers that have ended had counted.
        self._ended: dict[Declared, list[float]] = {}

    def add(self, worker: WorkerValues) -> None:
        self._live.append(worker)
        # An op that was edited and reloaded may declare other metrics.
        self._ended = {metric: values for metric, values in self._ended.items() if metric in worker.declared}

    def remove(self, worker: WorkerValues) -> None:
        self._live.remove(worker)
        for metric, values in worker:
            _add(self._ended, metric, [0] if metric.kind == "gauge" else values)

    def __iter__(self) -> Iterator[tuple[Declared, list[float]]]:
        totals = dict(self._ended)
        for metric, values in itertools.chain(*self._live):
            _add(totals, metric, values)
        # If a reload has changed a metric's kind or buckets, the newest worker's declaration stands.
        declared = itertools.chain(totals, *(worker.declared for worker in self._live))
        newest = {(metric.step, metric.name): metric for metric in declared}
        return ((metric, totals[metric]) for metric in newest.values())


def op_families(versions: Mapping[tuple[str, str], OpTotals]) -> Iterator[Metric]:
    series = [(key, metric, values) for key, totals in versions.items() for metric, values in totals]
    # Two ops may give one name to different kinds, and Prometheus would refuse the whole page. One kind keeps it.
    kinds = dict(sorted({(metric.name, metric.kind) for _, metric, _ in series}, reverse=True))
    families: dict[tuple[str, str], Any] = {}
    for key, metric, values in series:
        name = metric.name if kinds[metric.name] == metric.kind else f"{metric.name}_{metric.kind}"
        if (family := families.get((metric.kind, name))) is None:
            family = _FAMILIES[metric.kind](f"opserve_op_{name}", metric.meaning, labels=["model", "version", "step"])
            families[metric.kind, name] = family
        if metric.kind == "histogram":
            buckets = zip([*map(str, metric.buckets), "+Inf"], itertools.accumulate(values[:-1]), strict=True)
            family.add_metric([*key, metric.step], list(buckets), values[-1])
        else:
            family.add_metric([*key, metric.step], values[0])
    return iter(families.values())


def _add(totals: dict[Declared, list[float]], metric: Declared, values: Sequence[float]) -> None:
    totals[metric] = list(map(sum, zip(totals.get(metric, [0] * metric.width), values, strict=True)))

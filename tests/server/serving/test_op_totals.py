"""Ops' own metrics, from a worker's recorder to the page that Prometheus reads."""

import math
import re

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from opserve.testing import run_op
from opserve_protos.errors import Internal
from opserve_server.base.op_metrics import Recorder
from opserve_server.ops import Op, StartupError
from opserve_server.serving.metrics import Metrics
from opserve_server.serving.op_totals import WorkerValues


class Worker:
    def __init__(self, metrics, buckets=(1, 10)):
        self.recorder, self._totals = Recorder(), metrics.of("m", "1").ops
        own = self.recorder.of("lookup")
        self.hits, self.held = own.counter("hits", "Hits."), own.gauge("held", "Rows held.")
        self.sizes = own.histogram("sizes", "Sizes.", buckets)
        self.values = WorkerValues(self.recorder.declared, self.recorder.read())
        self._totals.add(self.values)

    def work(self, size):
        self.hits.add(2)
        self.held.set(size)
        self.sizes.observe(size, times=3)
        self.values.update(self.recorder.read())

    def end(self):
        self._totals.remove(self.values)


def page(metrics):
    samples = (sample for family in text_string_to_metric_families(metrics.text({})) for sample in family.samples)
    own = [sample for sample in samples if sample.name.startswith("opserve_op_")]
    found = {sample.name.removeprefix("opserve_op_") + sample.labels.get("le", ""): sample.value for sample in own}
    assert len(found) == len(own)
    return found


def test_workers_add_up_and_only_their_gauges_end_with_them():
    metrics = Metrics()
    first, second = Worker(metrics), Worker(metrics)
    assert set(page(metrics).values()) == {0}
    first.work(10)
    second.work(50)
    sizes = {"sizes_bucket1.0": 0, "sizes_bucket10.0": 3, "sizes_bucket+Inf": 6, "sizes_count": 6, "sizes_sum": 180}
    assert page(metrics) == {"hits_total": 4, "held": 60, **sizes}
    second.end()
    assert page(metrics) == {"hits_total": 4, "held": 10, **sizes}
    first.end()
    Worker(metrics).work(1)
    assert page(metrics).items() >= {"hits_total": 6, "held": 1, "sizes_bucket1.0": 3, "sizes_count": 9}.items()
    assert 'opserve_op_held{model="m",step="lookup",version="1"} 1.0' in metrics.text({})


def test_a_reading_that_was_overtaken_is_ignored():
    metrics = Metrics()
    worker = Worker(metrics)
    early = worker.recorder.read()
    worker.work(7)
    worker.values.update(early)
    assert page(metrics)["held"] == 7


def test_a_reload_that_changes_the_buckets_starts_that_histogram_again():
    metrics = Metrics()
    old = Worker(metrics)
    old.work(1)
    Worker(metrics, buckets=[5]).work(4)
    sizes = {"sizes_bucket5.0": 3, "sizes_bucket+Inf": 3, "sizes_count": 3, "sizes_sum": 12}
    assert page(metrics) == {"hits_total": 4, "held": 5, **sizes}
    old.end()
    assert page(metrics) == {"hits_total": 4, "held": 4, **sizes}


def test_two_kinds_of_one_name_are_published_apart():
    metrics, other = Metrics(), Recorder()
    Worker(metrics).work(1)
    other.of("step").gauge("hits", "Another meaning.").set(9)
    metrics.of("other", "1").ops.add(WorkerValues(other.declared, other.read()))
    assert page(metrics).items() >= {"hits_total": 2, "hits_gauge": 9}.items()


def test_a_model_with_no_metrics_sends_none():
    assert Recorder().read() is None


def run_with(declare, use=lambda metrics, declared: None):
    class Metered(Op):
        def __init__(self, setup):
            self.metrics, self.declared = setup.metrics, declare(setup.metrics)

        def run(self, inputs, ctx):
            use(self.metrics, self.declared)
            return {}

    run_op(Metered, {"x": np.zeros(1)})


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda metrics: metrics.counter("cache-hits", ""), '"cache-hits" cannot name a metric'),
        (lambda metrics: metrics.gauge("row_count", ""), "end in none of _total, _count"),
        (lambda metrics: [metrics.gauge("a", ""), metrics.counter("a", "")], '"a" is declared twice'),
        (lambda metrics: metrics.histogram("a", "", [2, 1]), "are [2.0, 1.0]; expected finite numbers that rise"),
        (lambda metrics: metrics.histogram("a", "", [1, math.inf]), "expected finite numbers"),
        (lambda metrics: metrics.histogram("a", "", range(2000)), "have 2002 values; the limit is 1024"),
    ],
)
def test_a_bad_declaration_keeps_the_model_from_loading(declare, cause):
    with pytest.raises(StartupError, match=re.escape(cause)):
        run_with(declare)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda metrics, hits: metrics.counter("per_caller", ""), "declare it in the op's constructor"),
        (lambda metrics, hits: hits.add(-1), '"hits" was given -1'),
        (lambda metrics, hits: hits.add(math.nan), '"hits" was given nan'),
    ],
)
def test_a_bad_use_fails_its_request(use, cause):
    with pytest.raises(Internal, match=cause):
        run_with(lambda metrics: metrics.counter("hits", ""), use)

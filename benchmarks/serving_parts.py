"""The parts of the benchmark in which a request gets one reply from one run of a model."""

import dataclasses
import functools
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measures, workloads
from benchmarks.contenders import CORES, Contender, ours, peer
from benchmarks.growth import measure_growth
from benchmarks.keys import bench_keys
from benchmarks.on_demand import bench_on_demand
from benchmarks.reranking import bench_rerank
from benchmarks.rounds import Bench, Row, Settings
from benchmarks.workloads import Workload

# Each peer gets a short trial of these settings, and runs with its best.
_ONE_PER_CORE, _BATCHED = {"workers": CORES}, {"workers": 1, "batch": 32}
_TRIALS: dict[tuple[str, str], list[Settings]] = {
    ("mosec", "text"): [_ONE_PER_CORE, {"workers": 1, "threads": CORES}, _ONE_PER_CORE | {"batch": 2}],
    ("mosec", "tiny"): [_BATCHED, _ONE_PER_CORE],
    ("mosec", "image"): [_ONE_PER_CORE],
    ("litserve", "text"): [_ONE_PER_CORE | {"fast_queue": fast} for fast in (False, True)],
    ("litserve", "tiny"): [
        *(_BATCHED | {"fast_queue": fast} for fast in (False, True)),
        {"workers": 1, "fast_queue": True},
    ],
    ("mlserver", "tiny"): [{"workers": 0}, {"workers": 0, "batch": 32}],
}
_INT8_COSINE = 0.995
_LONE_OVERHEAD_MS = 1.5


def bench_text(bench: Bench, folder: Path) -> None:
    work = workloads.text()
    narrow, wide = measures.direct_model(work, 1), measures.direct_model(work, CORES)
    expected = np.concatenate([wide([text]) for text in work.samples])
    server = bench.start(ours(work))
    _enter(bench, "opserve", server, expected)
    _enter(bench, "mosec", _best(bench, "mosec", work), expected)
    _enter(bench, "litserve", _best(bench, "litserve", work), expected)
    cosine = _enter_int8(bench, "opserve int8", bench.start(ours(work, "--precision", "int8")), expected)
    per_tensor = _best(bench, "mosec", workloads.text("onnx/model_quantized.onnx"), ", int8")
    _enter_int8(bench, "mosec, per-tensor int8", per_tensor, expected)
    bench.add("in-process limit", functools.partial(measures.in_process_limit, narrow, work))
    bench.add("one connection", lambda: server.load(bench.seconds, 1), server.server)
    bench.add("a direct call", functools.partial(measures.direct_latency, wide, work))
    inexact = "" if cosine >= _INT8_COSINE else f"our mean cosine is under {_INT8_COSINE}"
    samples = bench.compare(
        Row("Text, fp32", "opserve", "mosec", 1.3),
        Row("Text, fp32", "opserve", "litserve"),
        Row("Text, fp32", "opserve", "in-process limit", 0.9),
        Row("Text, int8", "opserve int8", "mosec"),
        Row("Text, int8", "opserve int8", "mosec, per-tensor int8", 1, inexact),
        Row("Text, one connection", "one connection", "a direct call"),
    )
    pairs = zip(samples["one connection"], samples["a direct call"], strict=True)
    gaps = [(own.p50_ms or 0) - (direct.p50_ms or 0) for own, direct in pairs]
    gap, facts = statistics.median(gaps), bench.results.facts
    facts[f"One connection, median over a direct call (aim {_LONE_OVERHEAD_MS} ms)"] = (
        f"{gap:.1f} ms ({min(gaps):.1f} to {max(gaps):.1f}), {'met' if gap <= _LONE_OVERHEAD_MS else '**missed**'}"
    )
    starts = []
    for _ in range(3):
        with ours(work) as fresh:
            starts.append((fresh.server.ready_s, fresh.server.memory_mb()))
    ready_s, memory_mb = np.median(starts, axis=0)
    facts["Default model, from the cache (aim 3 s, 400 MB)"] = f"ready in {ready_s:.1f} s, {memory_mb:.0f} MB when idle"


def bench_tiny(bench: Bench, folder: Path) -> None:
    # Even the slowest server answers thousands of these in that time.
    bench = dataclasses.replace(bench, seconds=min(bench.seconds, 2))
    work = workloads.tiny(folder)
    expected = measures.direct_model(work, 1)(work.samples)
    server = bench.start(ours(work))
    _enter(bench, "opserve", server, expected)
    for name in ("mosec", "mlserver", "litserve"):
        _enter(bench, name, _best(bench, name, work), expected)
    bench.add("AsyncClient", lambda: measures.by_async_client(server, work.samples[0], bench.seconds), server.server)
    bench.add("our unary calls", lambda: measures.by_unary_calls(server, work.samples[0], bench.seconds), server.server)
    bench.compare(
        Row("Tiny, JSON", "opserve", "mosec", 0.5),
        Row("Tiny, JSON", "opserve", "mlserver", 4),
        Row("Tiny, JSON", "opserve", "litserve"),
        Row("Tiny, AsyncClient", "AsyncClient", "our unary calls", 6),
    )


def bench_image(bench: Bench, folder: Path) -> None:
    work = workloads.image(folder)
    expected = measures.direct_model(work, 1)(work.samples)
    server = bench.start(ours(work))
    _enter(bench, "our JSON route", server, expected)
    _enter(bench, "mosec", _best(bench, "mosec", work), expected)
    _enter(bench, "binary", dataclasses.replace(server, path="/v2/models/image/infer", binary=True), expected)
    mlserver = bench.start(peer("mlserver", work, {"workers": 0}))
    for name, target, model in (("gRPC", server, "image"), ("mlserver", mlserver, "model")):
        run = functools.partial(measures.by_open_inference_grpc, target, model, expected[0], bench.seconds)
        bench.add(name, run, target.server)
    bench.compare(
        Row("Image, JSON", "our JSON route", "mosec", 2),
        Row("Image, binary HTTP", "binary", "our JSON route"),
        Row("Image, gRPC", "gRPC", "mlserver"),
    )


def bench_growth(bench: Bench, folder: Path) -> None:
    bench.results.facts |= measure_growth(folder, min(bench.rounds, 3))


PARTS = {
    "text": bench_text,
    "tiny": bench_tiny,
    "image": bench_image,
    "rerank": bench_rerank,
    "on-demand": bench_on_demand,
    "keys": bench_keys,
    "growth": bench_growth,
}


def _best(bench: Bench, name: str, work: Workload, variant: str = "") -> Contender:
    def score(server: Contender) -> float:
        server.load(1)
        return server.load(min(bench.seconds, 2)).per_second

    title = f"{name}, {work.name}{variant}"
    return bench.start_best(title, _TRIALS[name, work.name], functools.partial(peer, name, work), score)


def _enter(bench: Bench, name: str, server: Contender, expected: Any) -> None:
    np.testing.assert_allclose(_add(bench, name, server), expected, atol=1e-4, err_msg=f"{name} gives other answers")


def _enter_int8(bench: Bench, name: str, server: Contender, expected: Any) -> float:
    """Gives the mean cosine of its answers to those expected."""
    cosines = (_add(bench, name, server) * expected).sum(1)
    bench.results.facts[f"{name}, cosine to fp32"] = f"mean {cosines.mean():.4f}, least {cosines.min():.4f}"
    return float(cosines.mean())


def _add(bench: Bench, name: str, server: Contender) -> Any:
    """Warm a server up, have it timed under wrk as `name`, and give its answers."""
    bench.add(name, lambda: server.load(bench.seconds), server.server)
    with server.server.resumed():
        server.load(1)
        return server.answers()

"""Compares opserve with its peers in interleaved rounds, and writes the figures into docs/performance.md."""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import generation, measures, workloads
from benchmarks.contenders import CORES, Contender, Sample, ours, peer
from benchmarks.generation import EXPORTS, Engine, Job
from benchmarks.growth import measure_growth
from benchmarks.processes import Running
from benchmarks.report import Comparison, Results, publish
from benchmarks.workloads import Workload

# Each peer gets a short trial of these settings, and runs with its best.
_ONE_PER_CORE, _BATCHED = {"workers": CORES}, {"workers": 1, "batch": 32}
_TRIALS: dict[tuple[str, str], list[Mapping[str, object]]] = {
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
# Each keeps 8 sentences under way.
_CTRANSLATE2_TRIALS = [
    {"workers": 1, "threads": CORES, "batch": 8},
    {"workers": CORES, "threads": 1, "batch": 4},
]


@dataclass
class Bench:
    """Holds one workload's servers. All are paused except the one being timed."""

    rounds: int
    seconds: int
    results: Results
    _stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _runs: dict[str, Callable[[], Sample]] = field(default_factory=dict)
    _memory_mb: dict[str, float] = field(default_factory=dict)

    @contextlib.contextmanager
    def workload(self) -> Iterator[None]:
        self._runs, self._memory_mb = {}, {}
        with self._stack:
            yield

    def start(self, starting: Any) -> Contender:
        server: Contender = self._stack.enter_context(starting)
        self._hold(server.server)
        return server

    def _hold(self, process: Running) -> None:
        self._stack.callback(process.resume)
        process.pause()

    def enter(self, name: str, starting: Any, expected: Any, *, exact: bool = True) -> Contender:
        """Start a server, check its answers, and time it under wrk as `name`."""
        server = self.start(starting)
        server.server.resume()
        answers = server.answers()
        if exact:
            np.testing.assert_allclose(answers, expected, atol=1e-4, err_msg=f"{name} gives other answers")
        else:
            cosines = (answers * expected).sum(1)
            self.results.facts[f"{name}, cosine to fp32"] = f"mean {cosines.mean():.4f}, least {cosines.min():.4f}"
        server.load(1)
        server.server.pause()
        self.add(name, lambda: server.load(self.seconds), server.server)
        return server

    def enter_peer(self, name: str, work: Workload, expected: Any) -> Contender:
        def trial(settings: Mapping[str, object]) -> float:
            with peer(name, work, settings) as server:
                server.load(1)
                return server.load(2).per_second

        trials = _TRIALS[name, work.name]
        best = max(trials, key=trial) if len(trials) > 1 else trials[0]
        self.results.facts[f"{name}'s best settings, {work.name}"] = ", ".join(f"{k} {v}" for k, v in best.items())
        return self.enter(name, peer(name, work, best), expected)

    def enter_engine(self, starting: Any, jobs: Mapping[str, Job]) -> list[Any]:
        """Start an engine, time it on each job under that job's name, and give its answers to the first."""
        engine: Engine = self._stack.enter_context(starting)
        answers = engine.generate(next(iter(jobs.values()))).answers
        self._hold(engine.process)
        for name, job in jobs.items():
            self.add(name, functools.partial(engine.time, job), engine.process)
        return answers

    def check_answers(self, title: str, answers: list[Any], expected: list[Any], *, exact: bool) -> None:
        same = sum(own == other for own, other in zip(answers, expected, strict=True))
        self.results.facts[title] = f"{same} of {len(expected)}"
        if exact and same < len(expected):
            raise RuntimeError(f"{title}: only {same} of {len(expected)}\n{answers}\n{expected}")

    def add(self, name: str, run: Callable[[], Sample], server: Running | None = None) -> None:
        def timed() -> Sample:
            if server is None:
                return run()
            server.resume()
            sample = run()
            self._memory_mb[name] = server.memory_mb()
            server.pause()
            return sample

        self._runs[name] = timed

    def compare(self, *rows: tuple[str, str, str, float | None]) -> dict[str, list[Sample]]:
        """Each row is a title, our contender, the other, and the ratio that we aim for."""
        samples: dict[str, list[Sample]] = {name: [] for name in self._runs}
        for number in range(self.rounds):
            # Every other round runs backwards, so that a drift in the machine favours nobody.
            for name in list(self._runs)[:: -1 if number % 2 else 1]:
                samples[name].append(self._runs[name]())
        for title, own, other, target in rows:
            memory = self._memory_mb.get(own), self._memory_mb.get(other)
            self.results.add(Comparison(title, other, samples[own], samples[other], memory, target))
        return samples


def bench_text(bench: Bench, folder: Path) -> None:
    work = workloads.text()
    narrow, wide = measures.direct_model(work, 1), measures.direct_model(work, CORES)
    expected = np.concatenate([narrow([text]) for text in work.samples])
    server = bench.enter("opserve", ours(work), expected)
    bench.enter_peer("mosec", work, expected)
    bench.enter("opserve int8", ours(work, "--precision", "int8"), expected, exact=False)
    bench.enter_peer("litserve", work, expected)
    per_tensor = peer("mosec", workloads.text("onnx/model_quantized.onnx"), _ONE_PER_CORE)
    bench.enter("mosec, per-tensor int8", per_tensor, expected, exact=False)
    bench.add("in-process limit", functools.partial(measures.in_process_limit, narrow, work))
    bench.add("one connection", lambda: server.load(bench.seconds, 1), server.server)
    bench.add("a direct call", functools.partial(measures.direct_latency, wide, work))
    samples = bench.compare(
        ("Text, fp32", "opserve", "mosec", 1.1),
        ("Text, fp32", "opserve", "litserve", 1.4),
        ("Text, fp32", "opserve", "in-process limit", 0.85),
        ("Text, int8", "opserve int8", "mosec", 2),
        ("Text, int8", "opserve int8", "mosec, per-tensor int8", None),
        ("Text, one connection", "one connection", "a direct call", None),
    )
    pairs = zip(samples["one connection"], samples["a direct call"], strict=True)
    gaps = [(own.p50_ms or 0) - (direct.p50_ms or 0) for own, direct in pairs]
    facts = bench.results.facts
    facts["One connection, median over a direct call (aim 2.5 ms)"] = (
        f"{statistics.median(gaps):.1f} ms ({min(gaps):.1f} to {max(gaps):.1f})"
    )
    starts = []
    for _ in range(3):
        with ours(work) as fresh:
            starts.append((fresh.server.ready_s, fresh.server.memory_mb()))
    ready_s, memory_mb = np.median(starts, axis=0)
    facts["Default model, from the cache (aim 3 s, 400 MB)"] = f"ready in {ready_s:.1f} s, {memory_mb:.0f} MB when idle"


def bench_tiny(bench: Bench, folder: Path) -> None:
    work = workloads.tiny(folder)
    expected = measures.direct_model(work, 1)(work.samples)
    server = bench.enter("opserve", ours(work), expected)
    for name in ("litserve", "mlserver", "mosec"):
        bench.enter_peer(name, work, expected)
    bench.add("AsyncClient", lambda: measures.by_async_client(server, work.samples[0], bench.seconds), server.server)
    bench.add("our unary calls", lambda: measures.by_unary_calls(server, work.samples[0], bench.seconds), server.server)
    bench.compare(
        ("Tiny, JSON", "opserve", "litserve", 2.2),
        ("Tiny, JSON", "opserve", "mlserver", 1.3),
        ("Tiny, JSON", "opserve", "mosec", None),
        ("Tiny, AsyncClient", "AsyncClient", "our unary calls", 3),
    )


def bench_image(bench: Bench, folder: Path) -> None:
    work = workloads.image(folder)
    expected = measures.direct_model(work, 1)(work.samples)
    server = bench.enter("our JSON route", ours(work), expected)
    bench.enter_peer("mosec", work, expected)
    binary = dataclasses.replace(server, path="/v2/models/image/infer", binary=True)
    bench.enter("binary", contextlib.nullcontext(binary), expected)
    mlserver = bench.start(peer("mlserver", work, {"workers": 0}))
    for name, target, model in (("gRPC", server, "image"), ("mlserver", mlserver, "model")):
        run = functools.partial(measures.by_open_inference_grpc, target, model, expected[0], bench.seconds)
        bench.add(name, run, target.server)
    bench.compare(
        ("Image, JSON", "our JSON route", "mosec", 1.8),
        ("Image, binary HTTP", "binary", "our JSON route", 4),
        ("Image, gRPC", "gRPC", "mlserver", 1),
    )


def bench_growth(bench: Bench, folder: Path) -> None:
    bench.results.facts |= measure_growth(folder, bench.rounds)


def bench_translation(bench: Bench, folder: Path) -> None:
    job = generation.translating()

    def ctranslate2(precision: str, settings: Mapping[str, object]) -> Any:
        files = {"model": EXPORTS / "t5-small-ctranslate2", "tokenizer": EXPORTS / "t5-small/tokenizer.json"}
        return generation.library("ctranslate2", {**files, "precision": precision, **settings})

    def enter_ctranslate2(name: str, precision: str) -> list[Any]:
        def trial(settings: Mapping[str, object]) -> float:
            with ctranslate2(precision, settings) as engine:
                engine.generate(dataclasses.replace(job, prompts=job.prompts[:1]))
                return float(engine.time(dataclasses.replace(job, prompts=job.prompts[: job.callers])).per_second)

        best = max(_CTRANSLATE2_TRIALS, key=trial)
        bench.results.facts[f"{name}'s best settings"] = ", ".join(f"{key} {value}" for key, value in best.items())
        return bench.enter_engine(ctranslate2(precision, best), {name: job})

    expected = enter_ctranslate2("CTranslate2", "float32")
    answers = bench.enter_engine(generation.served("t5-small"), {"opserve": job})
    bench.check_answers("t5-small: our translations that equal CTranslate2's", answers, expected, exact=True)
    answers = bench.enter_engine(generation.served("t5-small-int8"), {"opserve int8": job})
    bench.check_answers("Ours at int8 that equal those at fp32", answers, expected, exact=False)
    answers = enter_ctranslate2("CTranslate2 int8", "int8")
    bench.check_answers("CTranslate2's at int8 that equal those at fp32", answers, expected, exact=False)
    bench.compare(
        ("t5-small, fp32", "opserve", "CTranslate2", 1.1),
        ("t5-small, int8", "opserve int8", "CTranslate2 int8", None),
    )


def bench_chat(bench: Bench, folder: Path) -> None:
    job = generation.continuing()
    alone = dataclasses.replace(job, prompts=job.prompts[:1], callers=1)
    rows: list[tuple[str, str, str, float | None]] = []
    for export, precision in (("smollm2", "fp32"), ("smollm2-int4", "int4")):
        title, exact = f"SmolLM2, {precision}", precision == "fp32"
        single, other = f"our one stream, {precision}", f"onnxruntime-genai, {precision}"
        answers = bench.enter_engine(generation.served(export), {title: job, single: alone})
        genai = generation.library("genai", {"model": EXPORTS / export, "threads": CORES})
        expected = bench.enter_engine(genai, {other: job})
        bench.check_answers(f"{title}: our answers that equal onnxruntime-genai's", answers, expected, exact=exact)
        rows += [(title, title, single, 4 if exact else None), (title, title, other, 1.1 if exact else None)]
    bench.compare(*rows)


# The blocks of figures in the docs, each with its parts.
_BLOCKS = {
    "serving": {"text": bench_text, "tiny": bench_tiny, "image": bench_image, "growth": bench_growth},
    "generation": {"translation": bench_translation, "chat": bench_chat},
}
_ROUNDS = {"serving": 5, "generation": 3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        choices=[name for block, parts in _BLOCKS.items() for name in (block, *parts)],
        action="append",
        help="run some blocks or parts; only a whole block is written into the docs",
    )
    parser.add_argument("--rounds", type=int, help="5 for serving and 3 for generation, unless given")
    parser.add_argument("--seconds", type=int, default=3, help="how long each run under wrk lasts")
    arguments = parser.parse_args()
    for block, parts in _BLOCKS.items():
        chosen = [part for name, part in parts.items() if not arguments.only or {block, name} & {*arguments.only}]
        bench = Bench(arguments.rounds or _ROUNDS[block], arguments.seconds, Results(block))
        for part in chosen:
            with tempfile.TemporaryDirectory() as folder, bench.workload():
                part(bench, Path(folder))
        if chosen:
            print(bench.results.markdown())
        if len(chosen) == len(parts):
            publish(bench.results)


if __name__ == "__main__":
    main()

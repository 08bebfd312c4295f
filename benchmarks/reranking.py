"""The part of the benchmark that ranks passages for queries."""

import contextlib
import dataclasses
import json
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.contenders import CORES, Contender, Sample, ours
from benchmarks.processes import fetch
from benchmarks.rounds import Bench, Row
from benchmarks.workloads import Workload

_ROOT = Path(__file__).parents[1]
_REPOSITORY, _EXPORT = "cross-encoder/ms-marco-MiniLM-L6-v2", _ROOT / ".exports/ms-marco"
_QUERIES, _PASSAGES, _MAX_ROUNDS = 2, 25, 3
# CrossEncoder's default, and those that are tried for its best.
_DEFAULT_BATCH, _SMALLER_BATCHES = 32, (4, 8)


def bench_rerank(bench: Bench, folder: Path) -> None:
    """Its rates count passages. Each query has a caller of its own."""
    bench = dataclasses.replace(bench, rounds=min(bench.rounds, _MAX_ROUNDS))
    work = Workload("ms-marco", _EXPORT, "documents", "results", _searches())
    with _cross_encoder(work) as library:
        server = bench.start(ours(work))
        expected = library(_DEFAULT_BATCH)[1]
        with server.server.resumed():
            np.testing.assert_allclose(_ask(server)[1], expected, atol=1e-3)
        best = max(_SMALLER_BATCHES, key=lambda size: library(size)[0].per_second)
        bench.results.facts["Best settings of CrossEncoder"] = f"batch_size {best}"
        bench.add("opserve", lambda: _ask(server)[0], server.server)
        bench.add("CrossEncoder", lambda: library(_DEFAULT_BATCH)[0])
        bench.add("CrossEncoder, tuned", lambda: library(best)[0])
        bench.compare(
            Row("Reranking, passages", "opserve", "CrossEncoder", 1.5),
            Row("Reranking, passages", "opserve", "CrossEncoder, tuned"),
        )


def _searches() -> list[tuple[str, list[str]]]:
    """Queries of 6 words, each with passages of Python's documentation whose lengths have a median of 50 words."""
    chance = random.Random(0)
    words = [word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word))]

    def text(length: float) -> str:
        start = chance.randrange(len(words) - 200)
        return " ".join(words[start : start + min(round(length), 200)])

    return [
        (text(6), [text(chance.lognormvariate(np.log(50), 0.4)) for _ in range(_PASSAGES)]) for _ in range(_QUERIES)
    ]


def _ask(server: Contender) -> tuple[Sample, Any]:
    def scores(search: tuple[str, list[str]]) -> list[float]:
        body = {"model": server.workload.name, "query": search[0], "documents": search[1], "raw_scores": True}
        results = json.loads(fetch(f"{server.server.url}/v1/rerank", json.dumps(body).encode()))["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]

    with ThreadPoolExecutor(_QUERIES) as threads:
        began = time.perf_counter()
        answers = list(threads.map(scores, server.workload.samples))
        return Sample(_QUERIES * _PASSAGES / (time.perf_counter() - began)), answers


@contextlib.contextmanager
def _cross_encoder(work: Workload) -> Iterator[Callable[[int], tuple[Sample, Any]]]:
    """Gives a function that ranks every search at one batch size. The library times itself."""
    script = Path(__file__).with_name("peers") / "on_cross_encoder.py"
    command = [str(_ROOT / ".venv-reference/bin/python"), "-P", str(script), _REPOSITORY, str(CORES)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def rank(batch_size: int) -> tuple[Sample, Any]:
            assert process.stdout
            print(json.dumps({"searches": work.samples, "batch_size": batch_size}), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            return Sample(_QUERIES * _PASSAGES / answer["seconds"]), answer["scores"]

        yield rank

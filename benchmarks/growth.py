"""What ten times the rows, the tensor's size or the connections costs in time and memory."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import orjson

from benchmarks import workloads
from benchmarks.contenders import Contender, ours
from benchmarks.processes import fetch

_SCALE = "(float[N, M] x) => (float[N, M] y) { y = Mul(x, w) }"
# Less than this is noise in a process's size.
_LEAST_MB = 5


def measure_growth(folder: Path, rounds: int) -> dict[str, str]:
    tiny = workloads.tiny(folder)
    wide = workloads.Workload("wide", workloads.save_model(folder / "wide.onnx", _SCALE, (1,)), "x", "y", [])
    chance = np.random.default_rng(0)
    cases: dict[str, tuple[workloads.Workload, int, Callable[[Contender, int], float]]] = {
        "rows": (tiny, 5_000, lambda server, rows: _post(server, [{"x": tiny.samples[0].tolist()}] * rows)),
        "floats": (wide, 200_000, lambda server, size: _post(server, {"x": chance.random(size).tolist()})),
        "connections": (tiny, 32, lambda server, count: server.load(1, count).p50_ms or 0),
    }
    facts = {}
    for name, (work, size, run) in cases.items():
        costs = []
        for scaled in (size, 10 * size):
            with ours(work, "--proxy-processes", 1) as server:
                idle_mb = _peak_mb(server)
                took = statistics.median(run(server, scaled) for _ in range(rounds))
                costs.append((took, max(_peak_mb(server) - idle_mb, _LEAST_MB)))
        time_ratio, memory_ratio = np.divide(costs[1], costs[0])
        facts[f"From {size:,} to {10 * size:,} {name} (aim 12x)"] = (
            f"{time_ratio:.1f}x the time, {memory_ratio:.1f}x the added memory"
        )
    return facts


def _post(server: Contender, feed: object) -> float:
    body = orjson.dumps({"feed": feed})
    began = time.perf_counter()
    fetch(server.server.url + server.path, body)
    return time.perf_counter() - began


def _peak_mb(server: Contender) -> float:
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in server.server.family())
    return sum(int(size) for status in statuses for size in re.findall(r"VmHWM:\s*(\d+)", status)) / 1000

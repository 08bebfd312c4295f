"""SmolLM2 whole and on 2 and 3 ranks, in one run: each process's memory, and tokens a second. It needs root."""

import argparse
import contextlib
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.generation import EXPORTS, Engine, continuing, served
from benchmarks.processes import leave_the_network
from opserve_server.generation.sharding.plan import Plan, stored_bytes
from opserve_server.runtime.graph import Graph

_MODEL, _HEAD_SIZE, _SIZES = "smollm2", 64, (1, 2, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one that has opserve with its mpi extra")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    python = Path(options.python).absolute()
    leave_the_network()
    batch = continuing()
    batch = replace(batch, parameters={**batch.parameters, "max_tokens": options.tokens})
    jobs = [replace(batch, prompts=batch.prompts[:1], callers=1), batch]

    with contextlib.ExitStack() as stack:
        engines = {
            size: stack.enter_context(served(_MODEL, "--tensor-parallel-size", size, python=python)) for size in _SIZES
        }
        # Before any request has touched the cache.
        _report_memory(engines, _empty_rank_mb(python))
        answers = [engine.generate(jobs[0]).answers for engine in engines.values()]
        if any(answer != answers[0] for answer in answers):
            sys.exit(f"the answers differ: {answers}")
        rates: dict[tuple[int, int], list[float]] = defaultdict(list)
        for turn in range(options.rounds):
            for job in jobs:
                for size in sorted(engines, reverse=turn % 2 == 1):
                    rates[size, job.callers].append(engines[size].time(job).per_second)

    print(f"\n| Ranks | Tokens/s, one caller | Ratio | Tokens/s, {batch.callers} callers | Ratio |\n{'|---' * 5}|")
    for size in _SIZES:
        cells = []
        for job in jobs:
            own, whole = rates[size, job.callers], rates[1, job.callers]
            ratio = statistics.median(a / b for a, b in zip(own, whole, strict=True))
            cells += [f"{statistics.median(own):.0f}", f"{ratio:.2f}"]
        print(f"| {size} | {' | '.join(cells)} |")


def _report_memory(engines: dict[int, Engine], empty_mb: float) -> None:
    graph = Graph(EXPORTS / _MODEL / "model.onnx")
    layers_mb = sum(stored_bytes(graph.constants[name]) for name in Plan(graph, 1, _HEAD_SIZE).cuts) / 1e6
    print(f"The attention and MLP weights are {layers_mb:.0f} MB. A rank with no model takes {empty_mb:.0f} MB.\n")
    print(f"| Ranks | Worker, MB | Each rank, MB | Less an empty rank, as a share of those weights |\n{'|---' * 4}|")
    for size, engine in engines.items():
        [worker] = [each for each in engine.process.family() if "opserve_server.worker.main" in each.cmdline()]
        ranks = [_private_mb(rank) for launcher in worker.children() for rank in launcher.children()]
        shares = ", ".join(f"{(rank - empty_mb) / layers_mb:.2f}" for rank in ranks)
        print(f"| {size} | {_private_mb(worker):.0f} | {', '.join(f'{rank:.0f}' for rank in ranks)} | {shares} |")


def _empty_rank_mb(python: Path) -> float:
    command = [
        str(python),
        "-c",
        "import mpi4py.MPI, opserve_server.generation.sharding.shard; print(flush=True); input()",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as empty:
        assert empty.stdout is not None
        empty.stdout.readline()
        size_mb = _private_mb(psutil.Process(empty.pid))
        empty.communicate(b"\n")
    return size_mb


def _private_mb(process: psutil.Process) -> float:
    return float(process.memory_full_info().uss / 1e6)


if __name__ == "__main__":
    main()

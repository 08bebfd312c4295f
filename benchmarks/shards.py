"""SmolLM2 whole and on 2 and 3 ranks, in one run: each process's memory, and tokens a second. It needs root."""

import argparse
import contextlib
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.generation import EXPORTS, Engine, Job, served
from benchmarks.processes import leave_the_network
from benchmarks.prompts import CALLERS, continuing, continuing_alone
from opserve_server.generation.sharding.plan import Plan, stored_bytes
from opserve_server.runtime.graph import Graph

_MODEL, _HEAD_SIZE, _SIZES = "smollm2", 64, (1, 2, 3)
# Keys and values, for 30 layers of 3 heads, at fp32.
_CACHE_BYTES_PER_TOKEN = 2 * 30 * 3 * _HEAD_SIZE * 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one that has opserve with its mpi extra")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    python = Path(options.python).absolute()
    leave_the_network()

    def jobs(run: int) -> list[Job]:
        return [continuing_alone(run, options.tokens), continuing(run, options.tokens)]

    with contextlib.ExitStack() as stack:
        length = len(jobs(0)[0].prompts[0]) + options.tokens
        flags = "--max-num-seqs", CALLERS, "--max-model-len", length, "--tensor-parallel-size"
        engines = {size: stack.enter_context(served(_MODEL, *flags, size, python=python)) for size in _SIZES}
        _report_memory(engines, _empty_rank_mb(python), CALLERS * length * _CACHE_BYTES_PER_TOKEN / 1e6)
        answers = [engine.generate(jobs(0)[0]).answers for engine in engines.values()]
        if any(answer != answers[0] for answer in answers):
            sys.exit(f"the answers differ: {answers}")
        rates: dict[tuple[int, int], list[float]] = defaultdict(list)
        for turn in range(options.rounds):
            for job in jobs(1 + turn):
                for size in sorted(engines, reverse=turn % 2 == 1):
                    rates[size, job.callers].append(engines[size].time(job)[0].per_second)

    print(f"\n| Ranks | Tokens/s, one caller | Ratio | Tokens/s, {CALLERS} callers | Ratio |\n{'|---' * 5}|")
    for size in _SIZES:
        cells = []
        for callers in (1, CALLERS):
            own, whole = rates[size, callers], rates[1, callers]
            ratio = statistics.median(a / b for a, b in zip(own, whole, strict=True))
            cells += [f"{statistics.median(own):.0f}", f"{ratio:.2f}"]
        print(f"| {size} | {' | '.join(cells)} |")


def _report_memory(engines: dict[int, Engine], empty_mb: float, cache_mb: float) -> None:
    graph = Graph(EXPORTS / _MODEL / "model.onnx")
    layers_mb = sum(stored_bytes(graph.constants[name]) for name in Plan(graph, 1, _HEAD_SIZE).cuts) / 1e6
    print(f"The attention and MLP weights are {layers_mb:.0f} MB, and the cache is {cache_mb:.0f} MB.")
    print(f"A rank with no model takes {empty_mb:.0f} MB.\n")
    print(
        f"| Ranks | Worker, MB | Each rank, MB | Less an empty rank, as a share of weights and cache |\n{'|---' * 4}|"
    )
    for size, engine in engines.items():
        [worker] = [each for each in engine.server.family() if "opserve_server.worker.main" in each.cmdline()]
        ranks = [_private_mb(rank) for launcher in worker.children() for rank in launcher.children()]
        shares = ", ".join(f"{(rank - empty_mb) / (layers_mb + cache_mb):.2f}" for rank in ranks)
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

"""What a call costs on Ray and on local workers, in one run, and each process's CPU time for it. It needs root."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.contenders import CORES, Contender
from benchmarks.processes import Running, free_port, leave_the_network, running
from benchmarks.workloads import Workload

_PLACEMENTS = {"local": (), "on Ray": ("--ray", "local")}
_ROLES = ("Proxy", "Server", "Worker")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one that has opserve with its ray extra")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        works = [workloads.tiny(Path(folder)), workloads.text()]
        leave_the_network()
        servers = {
            name: stack.enter_context(_serving(Path(options.python).absolute(), works, flags))
            for name, flags in _PLACEMENTS.items()
        }
        print(f"| Workload | Workers | One caller: p50, µs | Requests/s | {', µs | '.join(_ROLES)}, µs |")
        print("|---" * (4 + len(_ROLES)) + "|")
        for work in works:
            sides = {name: Contender(server, work, f"/{work.name}/prediction", "") for name, server in servers.items()}
            _compare(sides, options.rounds, options.seconds)
        for name, server in servers.items():
            before = _cpu_seconds(server)
            time.sleep(options.seconds)
            cores = (sum(_cpu_seconds(server).values()) - sum(before.values())) / options.seconds
            memory = f"{len(server.family())} processes, {server.memory_mb():.0f} MB"
            print(f"{name}: ready in {server.ready_s:.0f} s; {memory}; {cores:.2f} cores when idle")


def _serving(python: Path, works: list[Workload], flags: tuple[str, ...]) -> contextlib.AbstractContextManager[Running]:
    port = free_port()
    models = [word for work in works for word in ("--model", work.model, "--name", work.name)]
    command = [python, "-m", "opserve_server", "serve", "--port", port, "--grpc-port", 0, "--thread", CORES]
    return running([*command, *models, *flags], port, "/health/ready", {"RAY_USAGE_STATS_ENABLED": "0"})


def _compare(sides: dict[str, Contender], rounds: int, seconds: int) -> None:
    local, on_ray = sides.values()
    np.testing.assert_allclose(on_ray.answers(), local.answers(), atol=1e-5)
    figures: dict[str, list[list[float]]] = defaultdict(list)
    for turn in range(rounds):
        for name in sorted(sides, reverse=turn % 2 == 1):
            figures[name].append(_measure(sides[name], seconds))
    medians = {name: [statistics.median(column) for column in zip(*figures[name], strict=True)] for name in sides}
    for name, row in medians.items():
        print(f"| {local.workload.name} | {name} | {' | '.join(f'{figure:,.0f}' for figure in row)} |")
    ratios = np.median(np.divide(figures["on Ray"], figures["local"]), axis=0)
    print(f"| {local.workload.name} | ratio | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |")


def _measure(side: Contender, seconds: int) -> list[float]:
    alone = side.load(seconds, connections=1)
    before = _cpu_seconds(side.server)
    busy = side.load(seconds)
    after = _cpu_seconds(side.server)
    per_request_us = [1e6 * (after[role] - before[role]) / (busy.per_second * seconds) for role in _ROLES]
    return [1000 * (alone.p50_ms or 0), busy.per_second, *per_request_us]


def _cpu_seconds(server: Running) -> dict[str, float]:
    spent: dict[str, float] = defaultdict(float)
    for process in server.family():
        with contextlib.suppress(psutil.Error):
            spent[_role(process, server)] += sum(process.cpu_times()[:2])
    return spent


def _role(process: psutil.Process, server: Running) -> str:
    if process == server.process:
        return "Server"
    if any("opserve_proxy" in " ".join(each.cmdline()) for each in (process, *process.parents())):
        return "Proxy"
    return "Worker" if any(word.endswith(".worker.main") for word in process.cmdline()) else "Ray"


if __name__ == "__main__":
    main()

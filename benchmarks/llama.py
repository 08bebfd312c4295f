"""Runs llama.cpp's llama-server, and finds out which of the processor's instructions its build uses."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.contenders import CORES
from benchmarks.generation import EXPORTS, Engine, Job, Outcome, chat, over_http
from benchmarks.processes import Running, free_port, running
from benchmarks.prompts import CALLERS

INSTALLED = Path(__file__).parents[1] / ".tools/llama.cpp/bin/llama-server"
_SLOT_TOKENS = 1280


@contextlib.contextmanager
def served(program: Path, precision: str, settings: Mapping[str, object]) -> Iterator[Engine]:
    port = free_port()
    flags = {
        "model": EXPORTS / f"smollm2-{precision}.gguf",
        "host": "127.0.0.1",
        "port": port,
        "threads": CORES,
        "parallel": CALLERS,
        "ctx-size": CALLERS * _SLOT_TOKENS,
        "fit": "off",
        **settings,
    }
    command = [program, "--offline", *(word for flag, value in flags.items() for word in (f"--{flag}", value))]
    with running(command, port, "/health", {"OMP_NUM_THREADS": str(CORES)}) as server:
        yield Engine(server, functools.partial(_generate, server.url))


def features(server: Running) -> list[str]:
    """What its CPU kernels were compiled with, as it logs them at the start."""
    line = re.search(r"system_info: .*CPU : (.*)", server.log)
    if line is None:
        raise RuntimeError(f"llama-server did not log its system_info, so its build is unknown:\n{server.log[-2000:]}")
    return re.findall(r"(\w+) = 1", line[1])


def caveat(server: Running) -> str:
    """Empty if the build is a fair peer on this processor."""
    unused = [name for name in machine.instruction_sets() if name not in features(server)]
    return f"unfair: its build lacks {', '.join(unused)}" if unused else ""


def _generate(url: str, job: Job) -> Outcome:
    if job.chat:
        return chat(url, "smollm2", job)

    def body(ids: list[int]) -> dict[str, Any]:
        # Greedy search needs none of its chain of samplers but this one.
        return {"prompt": ids, **job.parameters, "samplers": ["top_k"], "top_k": 1, "return_tokens": True}

    return over_http(f"{url}/completion", job, body, lambda event: [] if event["stop"] else event["tokens"])

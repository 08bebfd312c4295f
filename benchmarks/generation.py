"""Runs opserve or a peer on a fixed amount of generating."""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.contenders import Sample
from benchmarks.processes import Running, events, opserve
from opserve_client import AsyncClient

_ROOT = Path(__file__).parents[1]
EXPORTS = _ROOT / ".exports"
# One for every run, since gRPC goes on waking a loop that it has used.
_LOOP = uvloop.new_event_loop()


@dataclass(frozen=True)
class Job:
    """Each caller takes the next prompt when it has its answer. Prompts are texts, lists of ids, or chats."""

    prompts: list[Any]
    callers: int
    parameters: Mapping[str, Any]
    chat: bool = False


@dataclass(frozen=True)
class Outcome:
    # For each prompt, a list of ids if the prompt is one, or else a text.
    answers: list[Any]
    tokens: int
    # The median, if tokens come one by one.
    first_token_ms: float | None = None


@dataclass(frozen=True)
class Engine:
    server: Running
    generate: Callable[[Job], Outcome]

    def time(self, job: Job) -> tuple[Sample, list[Any]]:
        """With its answers."""
        began = time.perf_counter()
        outcome = self.generate(job)
        per_second = outcome.tokens / (time.perf_counter() - began)
        return Sample(per_second, first_token_ms=outcome.first_token_ms), outcome.answers


@contextlib.contextmanager
def served(name: str, *flags: object, python: object = sys.executable) -> Iterator[Engine]:
    with opserve("--model", EXPORTS / name, *flags, python=python) as (server, address):

        def generate(job: Job) -> Outcome:
            return chat(server.url, name, job) if job.chat else _LOOP.run_until_complete(_call(address, job))

        yield Engine(server, generate)


@contextlib.contextmanager
def library(name: str, settings: Mapping[str, object]) -> Iterator[Engine]:
    python = _ROOT / ".venv-peers" / name / "bin/python"
    command = [str(python), "-m", f"benchmarks.peers.on_{name}", json.dumps(settings, default=str)]
    with subprocess.Popen(command, cwd=_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def generate(job: Job) -> Outcome:
            assert child.stdin is not None
            assert child.stdout is not None
            print(json.dumps(asdict(job)), file=child.stdin, flush=True)
            if not (line := child.stdout.readline()):
                raise RuntimeError(f"{name} ended with status {child.wait()}")
            return Outcome(**json.loads(line))

        yield Engine(Running(psutil.Process(child.pid), "", 0), generate)


def chat(url: str, model: str, job: Job) -> Outcome:
    """Through OpenAI's route, so that the time includes the chat template and the tokenizer."""

    def body(messages: Any) -> dict[str, Any]:
        return {"model": model, "messages": messages, **job.parameters}

    def texts(event: Any) -> list[str]:
        return [text for choice in event["choices"] if (text := choice["delta"].get("content"))]

    outcome = over_http(f"{url}/v1/chat/completions", job, body, texts)
    return replace(outcome, answers=["".join(parts) for parts in outcome.answers])


def over_http(
    url: str, job: Job, body: Callable[[Any], Mapping[str, Any]], new_in: Callable[[Any], Sequence[Any]]
) -> Outcome:
    """Streams each prompt's answer, which is the list of all that `new_in` finds in its events."""

    def stream(prompt: Any) -> tuple[list[Any], float]:
        request, began = json.dumps({**body(prompt), "stream": True}).encode(), time.perf_counter()
        parts = [(new, time.perf_counter()) for event in events(url, request) for new in new_in(event)]
        return [new for new, _ in parts], 1000 * (parts[0][1] - began)

    with ThreadPoolExecutor(job.callers) as callers:
        answers, waits_ms = zip(*callers.map(stream, job.prompts), strict=True)
    return Outcome(list(answers), sum(map(len, answers)), statistics.median(waits_ms))


async def _call(address: str, job: Job) -> Outcome:
    waiting, answers, counts, waits_ms = iter(enumerate(job.prompts)), list(job.prompts), [], []

    async def translate(client: AsyncClient, text: str) -> str:
        result = await client.predict({"words": text}, ["text", "completion_tokens"], parameters=job.parameters)
        counts.append(int(result["completion_tokens"][0]))
        return str(result["text"][0])

    async def stream(client: AsyncClient, prompt: list[int]) -> list[int]:
        began, ids = time.perf_counter(), list[int]()
        async for part in client.stream({"input_ids": prompt}, ["text", "ids"], parameters=job.parameters):
            if not ids:
                waits_ms.append(1000 * (time.perf_counter() - began))
            ids += part["ids"][0, 0].tolist()
        counts.append(len(ids))
        return ids

    async def caller(client: AsyncClient) -> None:
        for number, prompt in waiting:
            answers[number] = await (translate(client, prompt) if isinstance(prompt, str) else stream(client, prompt))

    async with AsyncClient(address) as client:
        await asyncio.gather(*(caller(client) for _ in range(job.callers)))
    return Outcome(answers, sum(counts), statistics.median(waits_ms) if waits_ms else None)

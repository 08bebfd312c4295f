"""Runs opserve or a peer library on a fixed amount of generating."""

import asyncio
import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil
import tokenizers
import uvloop

from benchmarks.contenders import Sample
from benchmarks.processes import Running, opserve
from opserve_client import AsyncClient

_ROOT = Path(__file__).parents[1]
EXPORTS = _ROOT / ".exports"
_CALLERS = 8
# One for every run, since gRPC goes on waking a loop that it has used.
_LOOP = uvloop.new_event_loop()


@dataclass(frozen=True)
class Job:
    """Each caller takes the next prompt when it has its answer. Prompts are texts, or lists of ids."""

    prompts: list[Any]
    callers: int
    parameters: Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    # For each prompt, a text or a list of ids, as the prompt is.
    answers: list[Any]
    tokens: int
    # The median, if tokens come one by one.
    first_token_ms: float | None = None


@dataclass(frozen=True)
class Engine:
    process: Running
    generate: Callable[[Job], Outcome]

    def time(self, job: Job) -> Sample:
        began = time.perf_counter()
        outcome = self.generate(job)
        return Sample(outcome.tokens / (time.perf_counter() - began), first_token_ms=outcome.first_token_ms)


def translating() -> Job:
    """Sentences of Python's documentation. With no length penalty, every engine looks for the same translation."""
    texts = [f"translate English to German: {sentence}" for sentence in _sentences()[:24]]
    return Job(texts, _CALLERS, {"beam_size": 4, "length_penalty": 0})


def continuing() -> Job:
    """Prompts of one length, so that an engine with static batches pads nothing."""
    encode = tokenizers.Tokenizer.from_file(str(EXPORTS / "smollm2/tokenizer.json")).compile().encode
    sentences = _sentences()
    prompts = [list(encode(" ".join(sentences[4 * row : 4 * row + 4])).ids)[:32] for row in range(_CALLERS)]
    return Job(prompts, _CALLERS, {"temperature": 0, "max_tokens": 128, "ignore_eos": True})


@contextlib.contextmanager
def served(name: str, *flags: object, python: object = sys.executable) -> Iterator[Engine]:
    with opserve("--model", EXPORTS / name, *flags, python=python) as (server, address):
        yield Engine(server, lambda job: _LOOP.run_until_complete(_call(address, job)))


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


def _sentences() -> Sequence[str]:
    """Those of 10 to 25 plain words."""
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){9,24}\.", text)))

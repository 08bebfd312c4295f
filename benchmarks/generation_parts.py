"""The parts of the benchmark that generate text."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from benchmarks import generation, llama, prompts
from benchmarks.contenders import CORES, Sample
from benchmarks.generation import EXPORTS, Engine, Job
from benchmarks.rounds import Bench, Row, Settings

_SMOLLM2 = {"fp32": "smollm2", "int4": "smollm2-int4"}
# Each keeps 8 sentences under way.
_CTRANSLATE2_TRIALS: list[Settings] = [
    {"workers": 1, "threads": CORES, "batch": 8},
    {"workers": CORES, "threads": 1, "batch": 4},
]
_F32_CACHE = {"cache-type-k": "f32", "cache-type-v": "f32", "flash-attn": "off"}
_LLAMA_TRIALS: list[Settings] = [_F32_CACHE, {"flash-attn": "on"}]


def bench_translation(bench: Bench, folder: Path) -> None:
    job = prompts.translating()
    warm_up = dataclasses.replace(job, prompts=job.prompts[:1])

    def ctranslate2(name: str, precision: str) -> Engine:
        files = {"model": EXPORTS / "t5-small-ctranslate2", "tokenizer": EXPORTS / "t5-small/tokenizer.json"}

        def score(engine: Engine) -> float:
            engine.generate(warm_up)
            return engine.time(dataclasses.replace(job, prompts=job.prompts[: job.callers]))[0].per_second

        def starting(settings: Settings) -> AbstractContextManager[Engine]:
            return generation.library("ctranslate2", {**files, "precision": precision, **settings})

        return bench.start_best(name, _CTRANSLATE2_TRIALS, starting, score)

    engines = {
        "opserve": bench.start(generation.served("t5-small")),
        "CTranslate2": ctranslate2("CTranslate2", "float32"),
        "opserve int8": bench.start(generation.served("t5-small-int8")),
        "CTranslate2 int8": ctranslate2("CTranslate2 int8", "int8"),
    }
    answers = {name: _answers(engine, job) for name, engine in engines.items()}
    _require_equal("CTranslate2", answers["CTranslate2"], answers["opserve"])
    for name, engine in engines.items():
        _add(bench, name, engine, lambda _: job)
        if name != "opserve":
            title = f"t5-small: translations by {name} that equal ours at fp32"
            bench.results.facts[title] = _count_equal(answers[name], answers["opserve"])
    bench.compare(
        Row("t5-small, fp32", "opserve", "CTranslate2"),
        Row("t5-small, int8", "opserve int8", "CTranslate2 int8", 1),
    )


def bench_streams(bench: Bench, folder: Path) -> None:
    answers: dict[str, list[Any]] = {}
    bench.compare(*(row for precision in _SMOLLM2 for row in _add_streams(bench, precision, answers)))
    asked = [ids for run in range(1, bench.rounds + 1) for ids in prompts.continuing(run).prompts]
    for precision in _SMOLLM2:
        own, facts = answers[f"SmolLM2, {precision}"], bench.results.facts
        for name in (f"onnxruntime-genai, {precision}", f"llama-server, {precision}"):
            facts[f"Answers of {name} that equal ours"] = _count_equal(answers[name], own)
        share = prompts.guessed_share([ids + new for ids, new in zip(asked, own, strict=True)], len(asked[0]))
        facts[f"SmolLM2, {precision}: our tokens that prompt lookup could guess"] = f"{share:.0%}"


def _add_streams(bench: Bench, precision: str, answers: dict[str, list[Any]]) -> list[Row]:
    export, warm_up = _SMOLLM2[precision], prompts.continuing(0, 12)
    title, single = f"SmolLM2, {precision}", f"our one stream, {precision}"
    genai, llama_cpp = f"onnxruntime-genai, {precision}", f"llama-server, {precision}"
    engines = {
        title: bench.start(generation.served(export)),
        genai: bench.start(generation.library("genai", {"model": EXPORTS / export, "threads": CORES})),
        llama_cpp: _best_llama(bench, precision, "streams", lambda engine: engine.time(warm_up)[0].per_second),
    }
    first = {name: _answers(engine, warm_up) for name, engine in engines.items()}
    for name, engine in engines.items():
        if precision == "fp32":
            _require_equal(name, first[name], first[title])
        answers[name] = _add(bench, name, engine, prompts.continuing)
    _add(bench, single, engines[title], prompts.continuing_alone)
    return [
        Row(title, title, genai, 1.2),
        Row(title, title, llama_cpp, 1.2, llama.caveat(engines[llama_cpp].server)),
        Row(title, title, single),
    ]


def bench_chat(bench: Bench, folder: Path) -> None:
    warm_up = prompts.chatting_warm(0)

    def score(engine: Engine) -> float:
        # The first question is cold, which the median leaves out.
        return -(engine.generate(warm_up).first_token_ms or 0)

    server, peer = bench.start(generation.served("smollm2")), _best_llama(bench, "fp32", "chat", score)
    _require_equal("llama-server", _answers(peer, warm_up), _answers(server, warm_up))
    _add(bench, "warm", server, prompts.chatting_warm)
    _add(bench, "llama-server, warm", peer, prompts.chatting_warm)
    _add(bench, "our cold prompt", server, prompts.chatting_cold)
    title = "Chat, first token, warm"
    bench.compare(
        Row(title, "warm", "our cold prompt", 8, by_first_token=True),
        Row(title, "warm", "llama-server, warm", 1, llama.caveat(peer.server), by_first_token=True),
    )


def bench_schema(bench: Bench, folder: Path) -> None:
    engine = bench.start(generation.served("smollm2", "--max-model-len", 256))
    for name, bound in (("our free generation", False), ("bound by a schema", True)):
        _answers(engine, prompts.continuing_in_json(0, 2, bound=bound))
        _add(bench, name, engine, functools.partial(prompts.continuing_in_json, tokens=48, bound=bound))
    bench.compare(Row("SmolLM2, JSON schema", "bound by a schema", "our free generation", 0.9))


PARTS = {"translation": bench_translation, "streams": bench_streams, "chat": bench_chat, "schema": bench_schema}


def _best_llama(bench: Bench, precision: str, part: str, score: Callable[[Engine], float]) -> Engine:
    starting = functools.partial(llama.served, bench.llama_server, precision)
    best = bench.start_best(f"llama-server, {precision}, {part}", _LLAMA_TRIALS, starting, score)
    bench.results.facts["llama-server's CPU kernels were built with"] = ", ".join(llama.features(best.server))
    return best


def _add(bench: Bench, name: str, engine: Engine, job_of_run: Callable[[int], Job]) -> list[Any]:
    """Have an engine timed as `name` on runs 1, 2 and so on. The list that it gives collects the answers."""
    runs, answers = itertools.count(1), list[Any]()

    def run() -> Sample:
        sample, new = engine.time(job_of_run(next(runs)))
        answers.extend(new)
        return sample

    bench.add(name, run, engine.server)
    return answers


def _answers(engine: Engine, job: Job) -> list[Any]:
    with engine.server.resumed():
        return engine.generate(job).answers


def _require_equal(name: str, answers: list[Any], ours: list[Any]) -> None:
    if answers != ours:
        raise RuntimeError(f"At fp32, {name} answers\n{answers}\nand we answer\n{ours}")


def _count_equal(answers: list[Any], ours: list[Any]) -> str:
    return f"{sum(other == own for other, own in zip(answers, ours, strict=True))} of {len(ours)}"

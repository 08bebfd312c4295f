"""The work that the engines generate for. Each run has prompts of its own, so that no cache has seen them."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pydoc_data.topics import topics
from typing import Any

import tokenizers

from benchmarks.generation import EXPORTS, Job

CALLERS = 8
SYSTEM_TOKENS = 1000
_TOKENS = 64
_WARM_QUESTIONS = 5
_TASK = "write a few paragraphs for a curious reader who knows nothing of the subject and its past."
# Each is one token for SmolLM2, so the prompts have one length, and an engine with static batches pads nothing.
_OPENINGS = ("On", "About", "Regarding")
_SUBJECTS = """rivers bread chess bees glass jazz maps sleep bridges coffee whales money clocks deserts paper vaccines
    trains tea volcanoes poetry bicycles salt forests libraries ships cheese planets photography castles rice wolves
    electricity theatre cotton glaciers democracy radio chocolate birds medicine steel football islands painting
    computers honey storms farming""".split()  # noqa: SIM905


def translating() -> Job:
    """Sentences of Python's documentation. With no length penalty, every engine looks for the same translation."""
    texts = [f"translate English to German: {sentence}" for sentence in _sentences()[:16]]
    return Job(texts, CALLERS, {"beam_size": 4, "length_penalty": 0})


def continuing(run: int = 0, tokens: int = _TOKENS) -> Job:
    """Questions with long answers, in the chat template. Bare text sends a small model into loops."""
    ids = [_prompt_ids(number) for number in range(CALLERS * run, CALLERS * (run + 1))]
    return Job(ids, CALLERS, {"temperature": 0, "max_tokens": tokens, "ignore_eos": True})


def continuing_alone(run: int, tokens: int = _TOKENS) -> Job:
    """For opserve, whose speed would otherwise depend on how much the answer repeats itself."""
    return Job([_prompt_ids(-1 - run)], 1, {**continuing(run, tokens).parameters, "prompt_lookup": False})


def continuing_in_json(run: int, tokens: int = _TOKENS, *, bound: bool) -> Job:
    """With no schema, or with one too long to complete. Neither the cache nor a guess spares either side any work."""
    fact = {"title": {"type": "string", "maxLength": 40}, "year": {"type": "integer"}, "text": {"type": "string"}}
    item = {"type": "object", "properties": fact, "required": list(fact), "additionalProperties": False}
    schema = {"type": "array", "items": item, "minItems": tokens}
    job = continuing(run, tokens)
    parameters = {**job.parameters, "prefix_cache": False, "prompt_lookup": False}
    return replace(job, parameters=parameters | ({"json_schema": schema, "ignore_eos": False} if bound else {}))


def chatting_warm(run: int) -> Job:
    """New questions, one after another, under the system prompt that every run shares."""
    return _chat(0, range(_WARM_QUESTIONS * run, _WARM_QUESTIONS * (run + 1)))


def chatting_cold(run: int) -> Job:
    """One question under a system prompt that no other run has."""
    return _chat(1 + run, [run])


def guessed_share(sequences: Sequence[Sequence[int]], start: int) -> float:
    """The share of tokens, from `start` on, that repeat what last followed the two tokens before them."""
    hits = []
    for ids in sequences:
        followers: dict[tuple[int, ...], int] = {}
        for place in range(2, len(ids)):
            pair = tuple(ids[place - 2 : place])
            if place >= start:
                hits.append(followers.get(pair) == ids[place])
            followers[pair] = ids[place]
    return sum(hits) / len(hits)


def _chat(passage: int, questions: Sequence[int]) -> Job:
    ids = _encode(" ".join(_sentences()[passage:]))[:SYSTEM_TOKENS]
    system = {"role": "system", "content": _tokenizer().decode(ids)}
    chats = [[system, {"role": "user", "content": _question(number)}] for number in questions]
    return Job(chats, 1, {"temperature": 0, "max_tokens": 4}, chat=True)


def _question(number: int) -> str:
    opening, subject = list(itertools.product(_OPENINGS, _SUBJECTS))[number]
    return f"{opening} {subject}: {_TASK}"


def _prompt_ids(number: int) -> list[int]:
    return _encode(f"<|im_start|>user\n{_question(number)}<|im_end|>\n<|im_start|>assistant\n")


def _encode(text: str) -> list[int]:
    return list(_tokenizer().encode(text).ids)


@functools.cache
def _tokenizer() -> Any:
    return tokenizers.Tokenizer.from_file(str(EXPORTS / "smollm2/tokenizer.json")).compile()


def _sentences() -> Sequence[str]:
    """Those of 10 to 25 plain words."""
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){9,24}\.", text)))

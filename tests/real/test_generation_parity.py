"""t5-small, flan-t5-small and SmolLM2 with no configuration, against transformers."""

import functools
import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.searches import unpadded
from tests.support.servers import ROOT

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]
SENTENCES = [
    "Hello.",
    "Thank you very much!",
    "The house is wonderful.",
    "Where is the nearest railway station?",
    "I would like a cup of coffee with milk.",
    "It rained all day, so we stayed at home.",
    "The committee will meet on Tuesday to discuss the new proposal.",
    "She has lived in Zürich since 1998.",
    "How much does this cost?",
    "Children under six travel free.",
    "Please close the door when you leave.",
    "We have never seen such a beautiful garden.",
    "Prices rose by 3.5% last year.",
    "My brother plays the piano.",
    "Do not touch the glass.",
    "The river flows through four countries before it reaches the sea.",
    "Why is the sky blue?",
    "Good night",
    "Nobody knew what the letter said.",
    "The server reads a long prompt in parts, so that the others need not wait for it. " * 6,
]
LANGUAGES = ["German", "French", "Romanian", "German"] * 5
SOURCES = [f"translate English to {language}: {text}" for language, text in zip(LANGUAGES, SENTENCES, strict=True)]
CHATS = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in SENTENCES]
CHATS[0] = [{"role": "user", "content": "Say 你好 and 🙂"}]
# Each model's repository, prompts, most tokens and beam sizes.
JOBS = {
    "t5-small": ("google-t5/t5-small", SOURCES, 20, (1, 4)),
    "flan-t5-small": ("google/flan-t5-small", SOURCES, 20, (1, 4)),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", CHATS, 10, (1, 2)),
}


def generated_by_transformers(name):
    command = [ROOT / ".venv-reference/bin/python", Path(__file__).with_name("reference_generation.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps({name: JOBS[name]}), text=True))


def feed(prompt):
    return {"words": prompt} if isinstance(prompt, str) else {"messages": json.dumps(prompt)}


@pytest.mark.parametrize(
    "name", ["smollm2", *(pytest.param(name, marks=pytest.mark.release) for name in ("t5-small", "flan-t5-small"))]
)
def test_outputs_equal_transformers_alone_and_among_callers_that_come_and_go(serve, name):
    expected = generated_by_transformers(name)
    _, prompts, max_tokens, beam_sizes = JOBS[name]
    end = json.loads((ROOT / ".exports" / name / "generation_config.json").read_text())["eos_token_id"]
    calls = [
        (prompt, beams, (unpadded(ids, end), text))
        for beams, answers in zip(beam_sizes, expected[name], strict=True)
        for prompt, (ids, text) in zip(prompts, answers, strict=True)
    ]
    random.Random(0).shuffle(calls)
    server = serve("--model", ROOT / ".exports" / name, "--no-proxy", "--max-num-seqs", "6")

    def ask(call):
        prompt, beams, _ = call
        method = {"beam_size": beams, "length_penalty": 0} if beams > 1 else {"temperature": 0}
        parts = list(client.stream(feed(prompt), parameters={"max_tokens": max_tokens, **method}))
        ids = [id for part in parts for id in part["ids"][0, 0]]
        return unpadded(ids, end), "".join(part["text"][0] for part in parts)

    def leave_and_ask(number):
        if number % 4 == 0:
            parts = client.stream(feed(prompts[1]), parameters={"temperature": 1, "ignore_eos": True})
            next(parts)
            parts.close()
        return ask(calls[number])

    with server.client() as client, ThreadPoolExecutor(8) as threads:
        answers = [answer for *_, answer in calls]
        assert list(map(ask, calls)) == answers
        assert list(threads.map(leave_and_ask, range(len(calls)))) == answers


@pytest.mark.release
def test_the_int4_export_answers_and_scores_alike_alone_and_in_company(serve):
    server = serve("--model", ROOT / ".exports/smollm2-int4", "--no-proxy")
    question = json.dumps([{"role": "user", "content": "What is the capital of France?"}])
    with server.client() as client:
        texts = client.predict({"messages": [question] * 3}, parameters={"max_tokens": 16})["text"]
        stories = [
            json.dumps([{"role": "user", "content": f"Tell a story about {topic}."}]) for topic in ("a cat", "rain")
        ]
        tell = functools.partial(client.predict, fetch=["scores"], parameters={"max_tokens": 48, "ignore_eos": True})
        alone = [tell({"messages": [story]})["scores"][0].tolist() for story in stories * 2]
        together = tell({"messages": stories})["scores"].tolist()
    assert ["Paris" in text for text in texts] == [True] * 3
    assert alone == together * 2

"""Answers and zero-shot labels against transformers, and published search models against sentence-transformers."""

import json
import os
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

from opserve.testing import LocalPipeline
from tests.support.openai_api import connect
from tests.support.servers import FREE_PORTS, ROOT, Server, write_config

pytestmark = pytest.mark.real
PYTHON = ROOT / ".venv-reference/bin/python"
ANSWERING, ZERO_SHOT = "question-answering", "zero-shot-classification"
FACT = "Zoë Ångström (née O'Neill) has lived in São Paulo since 1987, where she repairs  harpsichords."
LONG = " ".join([*topics["while"].split(), *topics["for"].split(), FACT, *topics["if"].split()])
QUESTIONS = [
    ("Where is Zoë?", FACT, {}),
    ("Since when?", FACT, {"top_k": 3, "handle_impossible_answer": True}),
    ("Zoë repairs what?", LONG, {}),
    ("Zoë repairs what?", LONG, {"top_k": 4, "doc_stride": 7, "max_length": 50, "max_answer_len": 4}),
    ("Who?", LONG, {"top_k": 2, "align_to_words": False}),
]
# A byte-level tokenizer and a sentencepiece one, and texts in which they find other words than BERT's does.
FAMILIES = [f"{ANSWERING} FacebookAI/{name}" for name in ("roberta-base", "xlm-roberta-base")]
WORDY = [
    {"question": "Who?", "context": context, "top_k": 5, "max_answer_len": longest}
    for context in ("It's $3.50... don't ask; R2D2's x86-64 runs 😀 at 北京大学, in ﬁne form.", LONG[:700])
    for longest in (2, 15)
]
TEXT = "The phone's screen went dark, and I need it today"
CANDIDATES = [
    (TEXT, {"candidate_labels": ["urgent", "cooking", "a repair"]}),
    (TEXT, {"candidate_labels": "urgent, cooking", "multi_label": True, "hypothesis_template": "It is {}!"}),
    ("Café?", {"candidate_labels": ["food"]}),
]
PUBLISHED = {
    ANSWERING: ("distilbert/distilbert-base-cased-distilled-squad", "squad"),
    ZERO_SHOT: ("facebook/bart-large-mnli", "mnli"),
}


def reference(job):
    command = [PYTHON, Path(__file__).with_name("reference_heads.py")]
    older = os.environ | {"PYTHONPATH": str(ROOT / ".tools/exporters/optimum")}
    return json.loads(subprocess.check_output(command, input=json.dumps(job), text=True, env=older))


@pytest.fixture(scope="module", params=["tiny", pytest.param("published", marks=pytest.mark.release)])
def heads(request, tmp_path_factory):
    """For each task: the model's folder, and transformers' answers."""
    folder = tmp_path_factory.mktemp("heads")
    sources = {task: (str(folder / task), folder / task) for task in PUBLISHED}
    if request.param == "published":
        sources = {task: (name, ROOT / ".exports" / export) for task, (name, export) in PUBLISHED.items()}
    questions = [
        {"question": question, "context": context}
        | {key.replace("max_length", "max_seq_len"): value for key, value in parameters.items()}
        for question, context, parameters in QUESTIONS
    ]
    calls = {ANSWERING: questions, ZERO_SHOT: [{"sequences": text, **parameters} for text, parameters in CANDIDATES]}
    answers = reference({task: (sources[task][0], calls[task]) for task in calls})
    return {task: (str(sources[task][1]), answers[task]) for task in calls}


def test_answers_are_those_of_transformers(heads):
    source, expected = heads[ANSWERING]
    with LocalPipeline(source=source) as model:
        for (question, context, parameters), answers in zip(QUESTIONS, expected, strict=True):
            answers = answers if isinstance(answers, list) else [answers]
            result = model.predict({"question": question, "context": context}, None, parameters)
            for key in ("answer", "start", "end"):
                assert result[f"{key}s"].tolist() == [[answer[key] for answer in answers]], (question, parameters)
            np.testing.assert_allclose(result["scores"], [[answer["score"] for answer in answers]], atol=1e-4)


@pytest.mark.release
@pytest.mark.parametrize("family", FAMILIES)
def test_answers_widen_to_the_tokenizers_own_words(tmp_path, family):
    """transformers also keeps the space before a word."""
    source = str(tmp_path / "model")
    expected = reference({family: (source, WORDY)})[family]
    with LocalPipeline(source=source) as model:
        for call, answers in zip(WORDY, expected, strict=True):
            feed = {key: call[key] for key in ("question", "context")}
            result = model.predict(feed, None, {key: call[key] for key in call.keys() - feed.keys()})
            assert result["answers"].tolist() == [[answer["answer"].lstrip() for answer in answers]]
            assert result["ends"].tolist() == [[answer["end"] for answer in answers]]
            np.testing.assert_allclose(result["scores"], [[answer["score"] for answer in answers]], atol=1e-4)


def test_candidates_get_the_scores_of_transformers(heads):
    source, expected = heads[ZERO_SHOT]
    with LocalPipeline(source=source) as model:
        for (text, parameters), ranking in zip(CANDIDATES, expected, strict=True):
            # Beside a text of another length. transformers cuts a long text without being asked.
            result = model.predict({"words": [text, "a"]}, None, parameters | {"truncate": True})
            assert result["labels"][0].tolist() == ranking["labels"]
            np.testing.assert_allclose(result["scores"][0], ranking["scores"], atol=1e-4)


SEARCH = """
import json, sys, torch
from sentence_transformers import CrossEncoder, SentenceTransformer
query, documents = json.load(sys.stdin)
cross, pairs = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"), [(query, each) for each in documents]
e5 = SentenceTransformer("intfloat/e5-small-v2", prompts={"query": "query: ", "passage": "passage: "})
json.dump({
    "raw": cross.predict(pairs),
    "relevance": cross.predict(pairs, activation_fn=torch.nn.Sigmoid()),
    "query": e5.encode([query], prompt_name="query", truncate_dim=64, normalize_embeddings=True),
    "passage": e5.encode(documents, prompt_name="passage"),
}, sys.stdout, default=lambda array: array.tolist())
"""


@pytest.mark.release
def test_published_search_models_equal_sentence_transformers(tmp_path):
    query, documents = "where does Zoë live?", [TEXT, FACT, LONG, ""]
    job = json.dumps([query, documents])
    expected = json.loads(subprocess.check_output([PYTHON, "-c", SEARCH], input=job, text=True))
    models = {name: {"source": str(ROOT / ".exports" / name), "truncate": True} for name in ("ms-marco", "e5")}
    models["e5"] |= {"prompts": {"query": "query: ", "passage": "passage: "}, "default_prompt_name": "passage"}
    server = Server("serve", *FREE_PORTS, "--config", write_config(tmp_path, models))
    try:
        server.ready()
        for key in ("raw", "relevance"):
            body = {"query": query, "texts": documents, "raw_scores": key == "raw"}
            ranks = json.loads(server.request("POST", "/rerank", json.dumps(body).encode()).body)
            assert [rank["index"] for rank in ranks] == np.argsort(expected[key])[::-1].tolist()
            np.testing.assert_allclose([rank["score"] for rank in ranks], sorted(expected[key])[::-1], atol=1e-4)
        with connect(server) as api:
            asked = api.embeddings.create(model="e5", input=query, dimensions=64, extra_body={"prompt_name": "query"})
            stored = api.embeddings.create(model="e5", input=documents)
        for key, reply in (("query", asked), ("passage", stored)):
            np.testing.assert_allclose([item.embedding for item in reply.data], expected[key], atol=1e-5)
    finally:
        server.stop()

"""/v1/rerank, /v2/rerank and /rerank."""

import json
import subprocess

import pytest
from scipy.special import expit

from tests.support.models import save_encoder
from tests.support.servers import FREE_PORTS, ROOT, Server, write_config
from tests.support.text_heads import save_reranker

pytestmark = pytest.mark.slow
# The last two have the same probability at float32.
DOCUMENTS, LOGITS = ["c", "a", "", "b", "b a"], [-2.0, 1.0, 0.0, 20.0, 21.0]
ORDER = [4, 3, 1, 2, 0]
LONG = "a " * 20
COHERE = """
import cohere, json, sys
url, documents = sys.argv[1], json.loads(sys.argv[2])
asked = {"model": "rerank", "query": "d", "documents": documents, "top_n": 2}
first = cohere.Client("unused", base_url=url).rerank(**asked, return_documents=True)
second = cohere.ClientV2("unused", base_url=url).rerank(**asked, max_tokens_per_doc=4000)
print(json.dumps([
    [[each.index, each.relevance_score, each.document.text] for each in first.results],
    [[each.index, each.relevance_score] for each in second.results],
    second.meta.tokens.input_tokens,
]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rerank")
    models = {
        "rerank": {"source": save_reranker(folder / "cross")},
        "text": {"source": str(save_encoder(folder / "e"))},
    }
    server = Server("serve", *FREE_PORTS, "--config", write_config(folder, models, max_body_size="1MiB"))
    try:
        yield server.ready()
    finally:
        server.stop()


def post(server, path, **body):
    return server.request("POST", path, json.dumps(body).encode())


def test_documents_come_back_best_first_with_their_probabilities(server):
    reply = post(server, "/v1/rerank", model="rerank", query="d", documents=DOCUMENTS)
    expected = [{"index": n, "relevance_score": pytest.approx(expit(LOGITS[n]), rel=1e-12)} for n in ORDER]
    assert reply.json["results"] == expected
    assert (reply.json["id"], reply.json["usage"]) == (reply.headers["X-Request-Id"], {"total_tokens": 5 * 4 + 5})


def test_top_n_keeps_the_best_and_a_document_comes_back_as_it_was_sent(server):
    documents = [{"text": "c"}, {"text": "a", "title": "b"}]
    body = {"query": "d", "documents": documents, "raw_scores": True, "return_documents": True, "rank_fields": ["text"]}
    assert post(server, "/v1/rerank", **body, top_n=1).json["results"] == [
        {"index": 1, "relevance_score": 1, "document": documents[1]}
    ]
    assert len(post(server, "/v1/rerank", **body, top_n=9).json["results"]) == 2


def test_text_embeddings_inference_names_no_model_and_gets_the_only_reranker(server):
    body = {"query": "d", "texts": DOCUMENTS, "truncate": False, "truncation_direction": "Right"}
    assert post(server, "/rerank", **body).json == [
        {"index": n, "score": pytest.approx(expit(LOGITS[n]))} for n in ORDER
    ]
    assert post(server, "/rerank", **body, raw_scores=True, return_text=True, top_n=1).json == [
        {"index": 4, "score": 21, "text": "b a"}
    ]
    assert post(server, "/rerank", query="d", texts=["c", LONG], raw_scores=True, truncate=True).json == [
        {"index": 1, "score": 16 - 4, "truncated": True},
        {"index": 0, "score": -2},
    ]
    reply = post(server, "/rerank", query="d", texts=[])
    assert (reply.status, reply.json["error_type"]) == (400, "Validation")
    assert reply.json["error"] == "texts is empty; expected a list of one or more texts"


def test_max_tokens_per_doc_cuts_the_document_and_says_so(server):
    reply = post(server, "/v2/rerank", query="d d d", documents=["c", LONG], max_tokens_per_doc=2, raw_scores=True).json
    assert (reply["results"][0], reply["truncated_rows"]) == ({"index": 1, "relevance_score": 2}, [1])


def test_a_model_named_rerank_keeps_its_own_routes(server):
    assert post(server, "/rerank", data={"text": ["d"], "text_pair": ["a"]}).result["confidence"] == [1]
    assert "unknown input" in server.predict("rerank", {"query": "d"}).error(400)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"documents": []}, 400, "documents is empty"),
        ({"documents": "a"}, 400, "expected a list of one or more texts"),
        ({"documents": ["a", {"image": "a"}]}, 400, "documents[1] is an object; expected a text, or an object with"),
        ({"documents": ["a"] * 10_001}, 400, "the limit is 10000"),
        ({"documents": ["a", LONG]}, 400, "documents[1] has 24 tokens with the query, but the limit is 16"),
        ({"query": " "}, 400, "not blank"),
        ({"query": "a" * 2000, "documents": ["a"] * 1000}, 413, "the query takes 2000000 bytes"),
        ({"top_n": 0}, 400, "top_n is 0"),
        ({"top_k": 1}, 400, 'did you mean "top_n"'),
        ({"rank_fields": ["title"]}, 400, '"rank_fields", except as ["text"]'),
        ({"model": "text"}, 400, 'model "text" does not rerank'),
        ({"model": "rerankk"}, 404, 'did you mean "rerank"'),
    ],
)
def test_a_bad_request_names_its_cause(server, body, status, cause):
    reply = post(server, "/v1/rerank", **{"query": "d", "documents": ["a"]} | body)
    assert reply.status == status
    assert cause in reply.json["error"]["message"]


@pytest.mark.real
def test_coheres_own_clients(server):
    command = [ROOT / ".venv-reference/bin/python", "-c", COHERE, f"http://{server.http}", json.dumps(DOCUMENTS)]
    first, second, tokens = json.loads(subprocess.check_output(command))
    assert first == [[n, pytest.approx(expit(LOGITS[n]), rel=1e-12), DOCUMENTS[n]] for n in ORDER[:2]]
    assert (second, tokens) == ([each[:2] for each in first], 25)

"""SimpleServer: a user's server.py, and its request body on any text model."""

import contextlib
import http.client
import json
import os

import numpy as np
import pytest
from scipy.special import expit, softmax

from opserve_server.base.config.loading import load_config
from opserve_server.base.errors import StartupError
from opserve_server.compat.formats import FORMATS
from tests.support.docs import code_blocks, run_block
from tests.support.models import VOCABULARY, build, direct, embedding, random, save, token_feed
from tests.support.servers import FREE_PORTS, Server, write_config

ROUTE = "models/cls_hierarchical"
TEXTS = {"hello world": ["hello", "world"], "你好": ["你", "好"], "a": ["a"], "x y z !": [*"xyz!"]}
TABLES = {"words": random(len(VOCABULARY), 4, seed=1), "segments": random(2, 4, seed=2)}
_SIGNATURE = "(int64[N, L] input_ids, int64[N, L] token_type_ids) => (float[{}] out)"
_TOKENS = "a = Gather(words, input_ids)  b = Gather(segments, token_type_ids)"
# As PaddleNLP exports them: no mask, and an output with no telling name.
CLASSIFIER = build(
    f"{_SIGNATURE.format('N, 4')} {{ {_TOKENS}  c = Add(a, b)  out = ReduceMean<keepdims = 0>(c, one) }}",
    one=[1],
    **TABLES,
)
TAGGER = build(
    "(int64[N, L] input_ids) => (float[N, L, 2] out) { out = Gather(words, input_ids) }",
    words=np.float32([[0, 9] if token == "world" else [9, 0] for token in VOCABULARY]),
)
# Its start logit is high at "hello", and its end logit at "world".
READER = build(
    "(int64[N, L] input_ids, int64[N, L] token_type_ids) => (float[N, L] tmp_0, float[N, L] tmp_1)"
    "{ tmp_0 = Gather(starts, input_ids)  tmp_1 = Gather(ends, input_ids) }",
    starts=np.float32([9 * (token == "hello") for token in VOCABULARY]),
    ends=np.float32([9 * (token == "world") for token in VOCABULARY]),
)
IMPORTS = "from opserve_server.simple_server import *\n"
MORE = """
import os
from opserve_server.simple_server import *
app.register("/cls", "export", "export/vocab.txt", CustomModelHandler, MultiClassificationPostHandler)
app.register("ner", "tagger", "export", TokenClsModelHandler, None, device_id=[-1])
app.register("qa", "reader", "export", QAModelHandler, None)
open("importer", "a").write(f"{os.getpid()}\\n")

class Windows(BasePostHandler):
    @classmethod
    def process(cls, data, parameters):
        found = []
        windows = zip(data["logits"], data["logits_1"], data["data"]["offset_mapping"])
        for starts, ends, offsets in windows:
            first, last = starts.index(max(starts)), ends.index(max(ends))
            found.append(data["data"]["context"][offsets[first][0] : offsets[last][1]])
        return {"answers": found, "pid": os.getpid(), "pad": len(starts)}

app.register("qa/windows", "reader", "export", QAModelHandler, Windows)
"""


def logits(first, second=()):
    feed = token_feed(first, second)
    return direct(CLASSIFIER, {name: feed[name] for name in ("input_ids", "token_type_ids")})["out"][0]


def above(rows, limit=0.5):
    scores = [expit(logits(row)) for row in rows]
    return {
        "label": [np.flatnonzero(row > limit).tolist() for row in scores],
        "confidence": [pytest.approx(row[row > limit].tolist(), abs=1e-5) for row in scores],
    }


def save_export(folder):
    save(CLASSIFIER, folder / "model.onnx")
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simple")
    save_export(folder / "export")
    save(TAGGER, folder / "tagger/model.onnx")
    save(READER, folder / "reader/model.onnx")
    (folder / "tagger/label.txt").write_text("O\nB-PLACE\n")
    (folder / "server.py").write_text("".join(code_blocks("docs/simple-server.md", "python")) + MORE)
    server = Server("serve", *FREE_PORTS, "--app", "server:app", "--proxy-processes", 1, cwd=folder)
    server.folder = folder
    try:
        yield server.ready()
    finally:
        server.stop()


def call(server, name, text, pair=None, **parameters):
    body = {"data": {"text": text, "text_pair": pair}, "parameters": parameters}
    return server.request("POST", f"/{name}", json.dumps(body))


def test_the_example_in_the_docs_runs_outside_the_server_process(server):
    reply = run_block(["sh", "-c"], code_blocks("docs/simple-server.md", "sh")[0], server)
    assert json.loads(reply) == {"result": above([["hello", "world"], ["你", "好"]])}
    assert int((server.folder / "importer").read_text().split()[0]) != server.process.pid


def test_a_thousand_calls_of_a_multi_label_classifier_give_one_answer(server, background):
    sent = json.dumps({"data": {"text": ["a"]}, "parameters": {"max_seq_len": 128, "batch_size": 2}})

    def many():
        with contextlib.closing(http.client.HTTPConnection(server.http, timeout=90)) as connection:
            return {connection.request("POST", f"/{ROUTE}", sent) or connection.getresponse().read() for _ in range(50)}

    [body] = set.union(*(future.result() for future in [background(many) for _ in range(20)]))
    expected = above(["a"])
    assert json.loads(body) == {"result": expected}
    assert any(expected["label"])


@pytest.mark.parametrize("limit", [0, 0.3, 0.5, 0.7, 1])
def test_prob_limit_picks_the_labels_of_texts_of_any_lengths(server, limit):
    assert call(server, ROUTE, [*TEXTS], prob_limit=limit).result == above(TEXTS.values(), limit)
    assert call(server, ROUTE, [*"abcdef"], prob_limit=limit).result == above("abcdef", limit)


def test_a_second_registration_has_its_own_route_and_one_label_for_each_text(server):
    scores = softmax([logits(row) for row in TEXTS.values()], 1)
    expected = {"label": scores.argmax(1).tolist(), "confidence": pytest.approx(scores.max(1).tolist(), abs=1e-5)}
    assert call(server, "cls", [*TEXTS], prob_limit=0.99).result == expected
    assert call(server, "cls", [*TEXTS], top_k=2).result["label"] == np.sort(np.argsort(scores)[:, 2:]).tolist()


def test_one_string_a_pair_and_max_seq_len(server):
    pair = expit(logits(["hello"], ["a", "b"])).tolist()
    assert call(server, ROUTE, "hello", "a b", prob_limit=0).result["confidence"] == [pytest.approx(pair, abs=1e-5)]
    assert call(server, ROUTE, "x y z !", max_seq_len=4, prob_limit=0).result == above(["xy"], 0)
    assert call(server, ROUTE, "a " * 600, max_seq_len=9999, prob_limit=0).result == above(["a" * 510], 0)


def test_a_token_classifier_gives_spans_with_no_padding(server):
    for other in ("a", "a b"):
        result = call(server, "ner", ["hello world", other]).result
        assert result.pop("scores") == [[pytest.approx(expit(9))], []]
        assert result == {"spans": [["world"], []], "labels": [["PLACE"], []], "starts": [[6], []], "ends": [[11], []]}
    assert call(server, "ner", "world a world", max_seq_len=4).result["starts"] == [[0]]


def test_a_text_may_come_split_into_words(server):
    assert call(server, "ner", [["a", "world"], ["world"]], is_split_into_words=True).result["starts"] == [[2], [0]]
    assert call(server, ROUTE, ["x", "y"], is_split_into_words=True, max_seq_len=9.0).result == above(["xy"])


def post(server, name, data, **parameters):
    return server.request("POST", f"/{name}", json.dumps({"data": data, "parameters": parameters}))


def test_the_handlers_in_the_docs_take_their_own_data_and_give_their_own_result(server):
    rows = softmax([logits(["hello"], ["a", "b"]), logits(["你", "好"], ["x"])], 1)
    result = post(server, "match", [{"query": "hello", "title": "a b"}, {"query": "你好", "title": "x"}]).result
    assert result == {"similar": pytest.approx(rows[:, 1].tolist(), abs=1e-5)}
    assert "Pairs.process failed: KeyError: 'title'" in post(server, "match", [{"query": "a"}]).error(500)
    assert "a text is 7" in post(server, "match", [{"query": 7, "title": "a"}]).error(400)
    assert 'the body lacks "data"' in server.request("POST", "/match", "{}").error(400)
    assert "takes POST" in server.get("/match").error(405)


def test_a_post_handler_gets_each_window_of_a_context_in_a_worker(server):
    data = {"question": "a", "context": "x y z, Hello  world! x"}
    result = post(server, "qa/windows", data, max_seq_len=8, doc_stride=2).result
    assert result.pop("pid") in [worker.pid for worker in server.workers()]
    assert result == {"answers": ["", "Hello  world", "Hello  world"], "pad": 8}
    assert 'data lacks "context"' in post(server, "qa/windows", {"question": "a"}).error(400)
    assert "leaves none of 5" in post(server, "qa/windows", data | {"question": "a b"}, max_seq_len=5).error(400)
    assert "doc_stride is 0" in post(server, "qa/windows", data, doc_stride=0).error(400)


def test_question_answering_with_no_post_handler_gives_the_answers(server):
    data = {"question": ["a", "b c"], "context": ["x Hello  world y", "x " * 20 + "hello world"]}
    result = post(server, "qa", data, max_seq_len=16, doc_stride=4, batch_size=2).result
    assert len(result.pop("scores")) == 2
    assert result == {"answers": [["Hello  world"], ["hello world"]], "starts": [[2], [40]], "ends": [[14], [51]]}


def test_any_text_model_has_the_route_and_gives_its_outputs(zoo):
    pooled = call(zoo, "text", ["world", "a b"]).result["pooled_output"]
    np.testing.assert_allclose(pooled, [embedding(["world"]), embedding("ab")], atol=1e-5)
    assert call(zoo, "echo", ["one", "two"]).result == {"out_string": ["one", "two"]}


def test_a_model_that_takes_no_text_says_so(zoo):
    assert "It has no tokenizer" in call(zoo, "house", "a").error(400)
    assert "try POST /<model>/prediction" in zoo.get("/house").error(404)


def test_a_registered_model_also_takes_feed_and_fetch(server):
    counts = [len(row) for row in above(TEXTS.values())["label"]]
    assert server.predict(ROUTE, {"words": [*TEXTS]}, "label_counts").result == {"label_counts": counts}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("", 400, "the body is empty"),
        ("{}", 400, 'the body lacks "data"'),
        ('{"data": "a"}', 400, 'data is "a"; expected an object'),
        ('{"data": {"text": "a"}, "parameter": {}}', 400, 'did you mean "parameters"'),
        ('{"data": {"text": "a", "text_pairs": "b"}}', 400, 'did you mean "text_pair"'),
        ('{"data": {"text": null}}', 400, 'data lacks "text"'),
        ('{"data": {"text": []}}', 400, "a list of one or more"),
        ('{"data": {"text": [["a"]]}}', 400, "data.text has shape [1, 1]"),
        ('{"data": {"text": ["a", 1]}}', 400, "data.text[1] is 1"),
        ('{"data": {"text": ["a", "b"], "text_pair": "c"}}', 400, '"text_pair" has 1 row but "text" has 2'),
        ('{"data": {"text": "a"}, "parameters": [1]}', 400, "parameters is a list"),
        ('{"data": {"text": "a"}, "parameters": {"prob_limit": 50}}', 400, "prob_limit is 50"),
        ('{"data": {"text": "a"}, "parameters": {"max_seq_len": true}}', 400, "max_seq_len is true"),
        ('{"data": {"text": "a"}, "parameters": {"max_seq_len": 2}}', 400, "limits texts to 2 tokens"),
        ('{"data": {"text": "a"}, "parameters": {"is_split_into_words": "no"}}', 400, "expected true or false"),
        ('{"data": {"text": [["a"], [1]]}, "parameters": {"is_split_into_words": true}}', 400, "data.text[1][0] is 1"),
    ],
)
def test_a_bad_body_is_an_error_that_names_the_cause(server, body, status, cause):
    assert cause in server.request("POST", f"/{ROUTE}", body).error(status)


def test_only_a_loaded_name_is_a_route(server):
    for path in ("/models", f"/{ROUTE}/more", "/models/other", "/%ff%00"):
        for method in ("GET", "POST", "OPTIONS"):
            assert "there is nothing at" in server.request(method, path, "not JSON").error(404), (method, path)
    reply = server.get(f"/{ROUTE}")
    assert 'takes POST, not "GET"' in reply.error(405)
    assert reply.headers["Allow"] == "POST"


@pytest.fixture
def load_app(tmp_path, monkeypatch):
    save_export(tmp_path / "export")
    monkeypatch.chdir(tmp_path)

    def load(source, **flags):
        (tmp_path / "server.py").write_text(source)
        return load_config(None, [], [], {"app": "server:app"} | flags, FORMATS)

    return load


@pytest.mark.parametrize("app", ["server:app", "server.py"])
def test_a_registration_is_the_model_that_a_file_would_give(load_app, tmp_path, app):
    os.renames("export/model.onnx", "export/static/inference.pdmodel")
    config = load_app(code_blocks("docs/simple-server.md", "python")[0], app=app)
    steps = [{"op": "text_reader"}, {"op": "infer"}, {"op": "classify", "activation": "sigmoid", "threshold": 0.5}]
    model = {"source": f"{tmp_path}/export/static", "tokenizer": f"{tmp_path}/export/vocab.txt", "pipeline": steps}
    assert config == load_config(write_config(tmp_path, {ROUTE: model}), [], [], {}, FORMATS)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("from paddlenlp import SimpleServer", r"server.py, line 3\); import SimpleServer and its handlers from"),
        ("Taskflow('ner')", r'Taskflow\("ner"\) is not supported.*server.py, line 3'),
        ("os._exit(3)", "exited with status 3"),
        (
            "class Mine(BasePostHandler): ...\napp.register('m', 'export', 'export', CustomModelHandler, Mine)",
            'the handler "Mine" has no process method',
        ),
        ("app.register('m', '.', 'ernie-3.0', CustomModelHandler, None)", '"ernie-3.0" needs a vocabulary'),
        ("app.register('m', 'export', 'ernie-m', ERNIEMHandler, None)", "needs a tokenizer.json"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load_app, source, cause):
    with pytest.raises(StartupError, match=f"^server:app: .*{cause}"):
        load_app(f"{IMPORTS}import os; app = SimpleServer()\n{source}")

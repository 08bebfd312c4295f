"""Paddle models over sequences with offsets, against what Paddle Inference computes. They need no paddle extra."""

import itertools
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from opserve.testing import LocalPipeline
from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from tests.real.test_paddle_clients import GENERAL_CLIENTS, Served, as_arrays, run
from tests.support.docs import code_blocks, run_block
from tests.support.servers import FREE_PORTS, ROOT, Server

pytestmark = pytest.mark.real
LAC = ROOT / ".tools/lac/LAC"
SOURCES = {"sentiment": "sentiment", "options": "options"} | {
    name: str(LAC / name / "model") for name in ("lac_model", "seg_model", "rank_model")
}
REMOTE_PIPELINE = """
import json, sys
import numpy as np
from opserve_server.paddle_serving import Op, WebService

class Cnn(Op):
    def preprocess(self, input_dicts, data_id, log_id):
        ids = json.loads(input_dicts["@DAGExecutor"]["words"])
        return {"words": np.reshape(ids, (-1, 1)), "words.lod": np.array([0, len(ids)])}, False, None, ""

    def postprocess(self, input_dicts, fetch_dict, data_id, log_id):
        return {"scores": str(fetch_dict["cnn"].tolist())}, None, ""

class Service(WebService):
    def get_pipeline_response(self, read_op):
        return Cnn("cnn", [read_op], client_config=sys.argv[1], server_endpoints=sys.argv[2:], fetch_list=["cnn"])

service = Service("imdb")
service.prepare_pipeline_config(yml_dict={})
service.run_service()
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lod")
    script = Path(__file__).with_name("paddle_lod_exports.py")
    subprocess.run([ROOT / ".tools/paddle-2/bin/python", script, folder, LAC], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def expected(exports):
    return json.loads((exports / "expected.json").read_text())


@pytest.fixture(scope="module")
def sentiment(exports):
    with LocalPipeline(exports, source="sentiment") as model:
        yield model


def samples(record):
    columns = record["sequences"] | record["dense"]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def offsets(record):
    return np.cumsum([0, *map(len, next(iter(record["sequences"].values())))]).tolist()


def assert_paddles(result, names, outputs):
    for name, values in zip(names, outputs, strict=True):
        assert np.shape(result[name]) == np.shape(values), name
        np.testing.assert_allclose(result[name], values, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", SOURCES)
def test_a_batch_gives_paddles_answers_and_so_does_each_part_of_it(exports, expected, name):
    record, feed = expected[name], samples(expected[name])
    spans = list(itertools.pairwise(offsets(record)))
    with LocalPipeline(exports, source=SOURCES[name]) as model:
        names, result = list(model.metadata.outputs), model.predict(feed)
        assert_paddles(result, names, record["outputs"])
        per_step = {name for name, values in zip(names, record["outputs"], strict=True) if len(values) != len(feed)}
        assert {key: result[key].tolist() for key in result.keys() - names} == {
            f"{name}.lod": offsets(record) for name in per_step
        }
        # Rows of one length need no offsets, and run as one batch.
        for rows in ([1], [2], [0, 4] if name.endswith("_model") else [0, 3]):
            parts = [
                [values[slice(*spans[row])] if name in per_step else values[row] for row in rows]
                for name, values in zip(names, record["outputs"], strict=True)
            ]
            assert_paddles(model.predict([feed[row] for row in rows]), names, parts)


def test_an_empty_sequence_gives_paddles_answer(sentiment, expected):
    assert_paddles(
        sentiment.predict(samples(expected["empty"])), sentiment.metadata.outputs, expected["empty"]["outputs"]
    )


def test_an_empty_sentence_has_no_tags(exports, expected):
    with LocalPipeline(exports, source=SOURCES["seg_model"]) as model:
        tags, lod = model.predict([{"words": []}, samples(expected["seg_model"])[0]]).values()
    assert (tags.tolist(), lod.tolist()) == (expected["seg_model"]["outputs"][0][:10], [0, 0, 10])


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        ({"words": [1, 40]}, r"words\[1\] is 40; expected an id from 0 to 39"),
        ({"words": [-1, 2], "words.lod": [0, 2]}, r"words\[0\] is -1"),
        ({"words": [1, 2], "words.lod": [0, 3]}, "runs from 0 to 3; expected from 0 to 2"),
        ({"words": [1, 2], "words.lod": [0, 2, 1, 2]}, "falls from 2 to 1"),
    ],
)
def test_ids_and_offsets_are_checked_before_the_run(sentiment, feed, cause):
    with pytest.raises(InvalidArgument, match=cause):
        sentiment.predict(feed)
    assert not sentiment.steps


@pytest.mark.parametrize(
    ("name", "cause"),
    [("unsupported", 'uses 1 operator .*: "sequence_concat"'), ("across_rows", '"softmax" has axis 0')],
)
def test_what_cannot_be_rewritten_is_named(exports, name, cause):
    with pytest.raises(StartupError, match=cause):
        LocalPipeline(exports, source=name)


@pytest.fixture(scope="module")
def served(exports):
    config = exports / "imdb_client/serving_client_conf.prototxt"
    config.parent.mkdir()
    shutil.copy(exports / "sentiment/serving_server_conf.prototxt", config)
    server = Server("serve", *FREE_PORTS, "--brpc-port", 0, "--model", exports / "sentiment")
    try:
        yield Served(server.ready(), config)
    finally:
        server.stop()


def test_a_pipeline_op_calls_its_model_on_whichever_server_is_up(served, serve, expected, tmp_path):
    (tmp_path / "service.py").write_text(REMOTE_PIPELINE)
    # Bound and not listening, so that it refuses connections.
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        endpoints = f"127.0.0.1:{down.getsockname()[1]} {served.server.http}"
        server = serve("--app", f"service.py {served.config.parent} {endpoints}", cwd=tmp_path)

        def call(ids):
            return server.post("imdb", json.dumps({"key": ["words"], "value": [json.dumps(ids)]})).json

        for ids, scores in zip(
            *expected["sentiment"]["sequences"].values(), expected["sentiment"]["outputs"][1], strict=True
        ):
            np.testing.assert_allclose(json.loads(call(ids)["value"][0]), [scores], atol=1e-5)
        assert call([40])["err_no"] == 5000
        assert "answered 400: words[0][0] is 40; expected an id from 0 to 39" in call([40])["err_msg"]


def test_paddle_servings_clients_send_sequences_as_its_imdb_example_does(served, expected, tmp_path):
    record = expected["sentiment"]
    feed = {"words": [[id] for row in record["sequences"]["words"] for id in row], "words.lod": offsets(record)}
    calls = [served.call(client, feed, {"words": "int64"}, fetch=["cnn"], batch=True) for client in GENERAL_CLIENTS]
    for result in run(tmp_path, *calls):
        assert_paddles(as_arrays(result), ["cnn"], record["outputs"][1:2])


def test_the_web_service_in_the_docs_serves_a_model_over_sequences(launch, exports, expected, tmp_path):
    page, words = "docs/paddle-services.md", [f"w{number}" for number in range(40)]
    shutil.copytree(exports / "sentiment", tmp_path / "imdb_model")
    (tmp_path / "imdb.vocab").write_text("\n".join(words))
    (tmp_path / "service.py").write_text(code_blocks(page, "python")[0])
    start, curl = code_blocks(page, "sh")
    server = launch(*start.split()[1:], command=[sys.executable], cwd=tmp_path, env={"OPSERVE_PORT": "0"}).ready()
    assert len(json.loads(run_block(["sh", "-c"], curl, server))["result"]["positive"]) == 2
    feed = [{"words": " ".join(words[id] for id in row)} for row in expected["sentiment"]["sequences"]["words"]]
    positive = np.array(expected["sentiment"]["outputs"][4])[:, 1]
    assert_paddles(server.predict("imdb", feed, ["bilstm"]).result, ["positive"], [positive])

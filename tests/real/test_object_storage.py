"""One server on a real S3 server, through uploads, outages and restarts. The tests run in order."""

import hashlib
import json
import time

import numpy as np
import pytest

from benchmarks.seaweed import OPSERVE_WITH_STORAGE, SECRET_KEY, Seaweed
from opserve_client import Unavailable
from tests.support import models, triton
from tests.support.python_models import add_python
from tests.support.servers import FREE_PORTS, Server, wait_until, write_config

pytestmark = pytest.mark.real

X = models.random(1, 13)
QUICK = {"reload_interval": 0.4, "storage_settle_s": 0.5, "storage_timeout_s": 2, "thread": 1}
READS_DATA = """
def initialize(self, args):
    self.offset = int(open(__file__.replace("model.py", "offset.txt")).read())

def execute(self, requests):
    return [reply(read(request) + self.offset) for request in requests]
"""
SHOWS_OPTIONS = """
import numpy as np
from opserve_server.ops import Op, Signature, TensorSpec

class ShowsOptions(Op):
    def __init__(self, setup):
        self.options = [setup.options["source"], setup.options["out"]]

    def signature(self, incoming):
        return Signature([TensorSpec("x", "float32", (-1, 13))], [TensorSpec("options", "string", (-1, 2))])

    def run(self, inputs, ctx):
        return {"options": np.array([self.options], object)}
"""


def house(seed):
    return models.house(seed).SerializeToString()


def answer(server, name):
    with server.client(name) as client:
        return client.predict({"x": X})["y"]


def is_seed(server, name, seed):
    return np.allclose(answer(server, name), X @ models.random(13, 1, seed=seed) + models.random(1, seed=seed), 1e-4)


def error_of(server, name, version):
    status = server.statuses().get((name, version))
    return status.error if status else ""


def sums(**files):
    return "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files.items()).encode()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    s3, repository = Seaweed(folder / "weed").start(), folder / "repository"
    try:
        for name in ("plain", "growing", "overwritten", "labelled", "never_called", "large"):
            s3.put(f"repo/{name}/1/model.onnx", house(1))
        s3.put("repo/overwritten/1/config.json", b"{}")
        ends = triton.tensors("input", "FP32", "[-1, 13]", "x") + triton.tensors("output", "FP32", "[-1, 1]", "y")
        member = triton.add_model(repository, "member", ends.replace("[-1, 1]", '[-1, 1] label_filename: "names.txt"'))
        (member / "names.txt").write_text("price\n")
        models.save(models.house(2), member / "1/model.onnx", save_as_external_data=True, size_threshold=0)
        step = triton.step("member", {"x": "x"}, {"y": "y"})
        triton.add_model(repository, "both", f'platform: "ensemble"\n{ends}\nensemble_scheduling {{ step [{step}] }}')
        (add_python(repository, "python", READS_DATA) / "1/offset.txt").write_text("7")
        s3.put_folder("repo", repository)
        s3.put_folder("encoder", models.save_encoder(folder / "encoder"))
        s3.put("bare/encoder.onnx", models.encoder().SerializeToString())
        s3.put("bare/unrelated.onnx", b"not a model")
        s3.put("bare/names.txt", b"price\n")
        s3.put("words/vocab.txt", (folder / "encoder/vocab.txt").read_bytes())
        time.sleep(QUICK["storage_settle_s"])
        yield s3
    finally:
        s3.stop()


@pytest.fixture(scope="module")
def start(s3, tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("server"), []
    named = [{"op": "infer"}, {"op": "classify", "input": "z", "label_file": s3.url("bare/names.txt")}]
    configured = {
        "folder": {"source": s3.url("encoder/")},
        "file": {"source": s3.url("bare/encoder.onnx"), "tokenizer": s3.url("words/vocab.txt")},
        "named": {"source": s3.url("repo/plain"), "pipeline": named},
        "own": {"pipeline": [{"op": "own_op:ShowsOptions", "source": (url := s3.url("bare/names.txt")), "out": url}]},
    }
    (folder / "own_op.py").write_text(SHOWS_OPTIONS)
    config = write_config(folder, configured, model_repository=s3.url("repo"), memory_budget="1GB", **QUICK)
    homes = {"XDG_CACHE_HOME": str(folder / "cache"), "XDG_STATE_HOME": str(folder / "state")}

    def start(**env):
        env = s3.environment | homes | env
        started.append(Server("serve", *FREE_PORTS, "--config", config, command=OPSERVE_WITH_STORAGE, env=env))
        return started[-1]

    start.cache = folder / "cache/opserve/objects-1"
    yield start
    for server in started:
        server.process.terminate()
    for server in started:
        server.stop()


@pytest.fixture(scope="module")
def server(start):
    return start().ready()


def entries_with(start, contents):
    return [file for file in start.cache.iterdir() if not file.suffix and file.read_bytes()[64:] == contents]


def test_start_up_downloads_only_configuration_and_a_version_comes_at_its_first_call(server, start):
    assert not entries_with(start, house(1))
    assert entries_with(start, b"price\n")
    assert is_seed(server, "plain", 1)
    assert len(entries_with(start, house(1))) == 1
    assert server.metric("storage_ok") == 1


def test_tritons_ensembles_external_weights_and_python_models(server):
    assert is_seed(server, "both", 2)
    assert server.predict("python", {"x": [1, 2]}).result["y"] == [8, 9]


@pytest.mark.parametrize("name", ["folder", "file"])
def test_a_text_model_finds_its_tokenizer(server, name):
    reply = server.request("POST", "/v1/embeddings", json.dumps({"model": name, "input": "hello world"}))
    assert reply.status == 200, reply.body
    np.testing.assert_allclose(reply.json["data"][0]["embedding"], models.embedding(["hello", "world"]), atol=1e-5)


def test_an_op_reads_its_file(server):
    assert "price" in str(server.predict("named", {"x": X}).result)


def test_a_users_op_gets_its_urls_as_they_were_written(server, s3):
    assert server.predict("own", {"x": X}).result["options"] == [[s3.url("bare/names.txt")] * 2]


def test_an_upload_in_parts_is_served_and_a_broken_one_is_tried_once(server, s3):
    assert is_seed(server, "large", 1)
    s3.put("repo/large/2/model.onnx", b"not a model")
    wait_until(lambda: error_of(server, "large", "2"), 20)
    model, part = models.house(7), 8 * 2**20
    model.doc_string = "x" * part
    contents = model.SerializeToString()
    time.sleep(4 * QUICK["reload_interval"])
    assert server.log.count('"large" version 2 did not load') == 1, server.log
    s3.put_in_parts("repo/large/2/model.onnx", [contents[:part], contents[part:]])
    wait_until(lambda: is_seed(server, "large", 7), 20)


def test_a_version_waits_for_all_that_its_checksums_list(server, s3):
    assert is_seed(server, "growing", 1)
    s3.put("repo/growing/2/SHA256SUMS", sums(**{"model.onnx": house(3), "config.json": b"{}"}))
    s3.put("repo/growing/2/model.onnx", house(3))
    expected = 's3://models/repo/growing/2 does not match its SHA256SUMS: it lacks "config.json"'
    wait_until(lambda: error_of(server, "growing", "2") == expected, 20)
    assert is_seed(server, "growing", 1)
    s3.put("repo/growing/2/config.json", b"{}")
    wait_until(lambda: is_seed(server, "growing", 3), 20)


def test_a_partly_overwritten_version_does_not_serve(server, s3):
    assert is_seed(server, "overwritten", 1)
    s3.put("repo/overwritten/1/model.onnx", house(4))
    wait_until(lambda: "partly overwritten" in error_of(server, "overwritten", "1"), 20)
    assert is_seed(server, "overwritten", 1)
    s3.put("repo/overwritten/1/config.json", b"{ }")
    wait_until(lambda: is_seed(server, "overwritten", 4), 20)


def test_a_hang_and_an_empty_listing_unload_nothing(server, s3):
    with s3.frozen():
        wait_until(lambda: "no answer in 2 s" in server.statuses()["plain", "1"].note, 20)
        assert server.metric("storage_ok") == 0
        assert is_seed(server, "plain", 1)
        with pytest.raises(Unavailable, match="the cache lacks s3://models/repo/labelled/1/"):
            answer(server, "labelled")
    wait_until(lambda: server.statuses()["labelled", "1"].state == "ready", 20)
    wait_until(lambda: server.metric("storage_ok") == 1, 20)

    s3.put("repo/labelled/2/model.onnx", house(5))
    wait_until(lambda: is_seed(server, "labelled", 5), 20)
    for name in ("model.onnx", "vocab.txt"):
        s3.delete(f"encoder/{name}")
    wait_until(lambda: "s3://models/encoder lists no objects" in server.statuses()["folder", "1"].note, 20)
    assert server.metric("storage_ok") == 0
    assert server.statuses()["folder", "1"].state == "ready"


def test_a_second_server_fetches_a_damaged_entry_again_and_has_the_same_labels(server, start, launch):
    assert launch("promote", "labelled", "1", "--server", server.grpc).process.wait(60) == 0
    (entry,) = entries_with(start, house(3))
    entry.write_bytes(entry.read_bytes()[:64] + house(6))
    second = start().ready()
    assert is_seed(second, "growing", 3)
    assert "is damaged" in second.log
    assert entries_with(start, house(3))
    assert is_seed(second, "labelled", 1)
    second.process.terminate()


def test_a_restart_with_refused_credentials_serves_the_cache_and_shows_no_secret(server, start):
    restarted = start(AWS_SECRET_ACCESS_KEY="a-revoked-secret").ready()
    assert is_seed(restarted, "growing", 3)
    assert is_seed(restarted, "both", 2)
    note = restarted.statuses()["growing", "2"].note
    assert note.startswith("cannot list s3://models/repo: PermissionError")
    assert "in the cache keeps serving" in note
    assert restarted.metric("storage_ok") == 0
    with pytest.raises(Unavailable, match="the cache lacks"):
        answer(restarted, "never_called")
    assert "a-revoked-secret" not in restarted.log + note
    assert SECRET_KEY not in server.log
    restarted.process.terminate()


def test_an_outage_does_not_undo_another_servers_promotion(server, start, s3):
    assert is_seed(server, "labelled", 1)
    (file,) = start.cache.parents[2].glob("state/opserve/labelled-*.json")
    labels = json.loads(file.read_text())
    with s3.frozen():
        wait_until(lambda: "no answer" in server.statuses()["labelled", "1"].note, 20)
        # As a server that can still reach storage would, for a version that this one has not listed.
        file.write_text(json.dumps(labels | {"stable": 3, "revision": labels["revision"] + 1}))
        wait_until(lambda: "stable version, 3, is not in the last listing" in error_of(server, "labelled", "1"), 20)
        assert is_seed(server, "labelled", 1)
        assert json.loads(file.read_text())["stable"] == 3


def test_with_storage_down_what_is_loaded_serves_and_a_start_with_no_cache_says_why(server, start, s3, tmp_path):
    s3.stop()
    assert "cannot list s3://models/repo" in start(XDG_CACHE_HOME=str(tmp_path)).failure()
    wait_until(lambda: "cannot list" in server.statuses()["plain", "1"].note, 20)
    assert is_seed(server, "plain", 1)

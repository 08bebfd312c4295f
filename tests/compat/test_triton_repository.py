"""A Triton repository on a real server, through Triton's own client."""

import json
import re
import sys
import time

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from tests.support.docs import code_blocks, run_block
from tests.support.models import direct, house, random, save
from tests.support.servers import Server, wait_until
from tests.support.triton import SIMPLE, TWICE, add_house, add_model, add_simple, connect, inputs_for

pytestmark = pytest.mark.slow

A, B = np.int32([[1, 9, 4, 7], [8, 2, 3, 0]]), np.int32([[1, 1, 2, 2], [0, 0, 0, 9]])
BOTH = pytest.mark.parametrize("api", [triton_http, triton_grpc], ids=["http", "grpc"])


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton") / "models"
    add_simple(folder)
    add_model(folder, "twice", TWICE)
    add_house(folder, "max_batch_size: 1024")
    add_model(folder, "native", 'platform: "custom" max_batch_size: 1024 default_model_filename: "libnative.so"')
    add_model(folder.parent, "outside", None, house())
    return folder


@pytest.fixture(scope="module")
def server(repository):
    loaded = [argument for name in ("simple", "twice", "native") for argument in ("--load-model", name)]
    ports = ("--http-port=0", "--grpc-port=0")
    server = Server("serve", *ports, f"--model-repository={repository}", "--model-control-mode=explicit", *loaded)
    try:
        yield server.ready()
    finally:
        server.stop()


def failure_of(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as failure:
        call(*arguments, **options)
    return failure.value.message()


def index_of(server):
    with connect(triton_http, server) as client:
        return {entry.pop("name"): entry for entry in client.get_model_repository_index()}


@BOTH
def test_a_model_gives_its_listed_outputs_and_caps_rows(api, server):
    with connect(api, server) as client:
        result = client.infer("simple", inputs_for(api, INPUT0=A, INPUT1=B))
        nine = np.ones((9, 4), np.int32)
        refusal = failure_of(client.infer, "simple", inputs_for(api, INPUT0=nine, INPUT1=nine))
    assert np.array_equal(result.as_numpy("OUTPUT0"), A + B)
    assert np.array_equal(result.as_numpy("OUTPUT1"), A - B)
    assert result.as_numpy("UNLISTED") is None
    assert 'has 9 rows; model "simple" takes at most 8 in a request (max_batch_size)' in refusal


@BOTH
def test_an_ensemble_runs_and_its_classes_have_its_steps_labels(api, server):
    outputs = [api.InferRequestedOutput("twice_a", class_count=3), api.InferRequestedOutput("OUTPUT1")]
    with connect(api, server) as client:
        result = client.infer("twice", inputs_for(api, a=A, b=B), outputs=outputs)
    assert [[text.decode() for text in row] for row in result.as_numpy("twice_a")] == [
        ["18:1:great white shark", "14:3:café: au lait", "8:2"],
        ["16:0:tench", "6:2", "4:1:great white shark"],
    ]
    assert np.array_equal(result.as_numpy("OUTPUT1"), A - B)


def test_the_example_in_the_docs(server):
    [block] = code_blocks("docs/triton.md", "python")
    assert run_block([sys.executable, "-c"], block, server) == "[[2 4 6 8]]\n"


def test_the_configuration_comes_back_as_each_client_expects(server):
    with connect(triton_http, server) as http, connect(triton_grpc, server) as rpc:
        document, message = http.get_model_config("simple"), rpc.get_model_config("simple").config
        twice = rpc.get_model_config("twice").config
    assert (document["max_batch_size"], document["backend"]) == (message.max_batch_size, message.backend)
    assert (document["max_batch_size"], document["backend"]) == (8, "onnxruntime")
    assert document["version_policy"] == {"latest": {"num_versions": 1}}
    assert document["output"][0]["dims"] == message.output[0].dims == [4]
    assert document["output"][0]["label_filename"] == message.output[0].label_filename == "labels.txt"
    assert message.input[1].data_type == triton_grpc.model_config_pb2.TYPE_INT32
    assert (twice.platform, dict(twice.ensemble_scheduling.step[1].input_map)) == (
        *("ensemble", {"INPUT0": "a", "INPUT1": "b"}),
    )


def test_statistics_count_requests_rows_and_runs(server):
    began_ms = time.time() * 1000 - 1
    with connect(triton_http, server) as http, connect(triton_grpc, server) as rpc:
        [before] = http.get_inference_statistics("simple")["model_stats"]
        rpc.infer("simple", inputs_for(triton_grpc, INPUT0=A, INPUT1=B))
        failure_of(rpc.infer, "simple", inputs_for(triton_grpc, INPUT0=A))
        [after] = rpc.get_inference_statistics("simple", "1").model_stats
        assert [stats["name"] for stats in http.get_inference_statistics()["model_stats"]] == ["simple", "twice"]
    assert (after.inference_count, after.execution_count) == (
        before["inference_count"] + 2,
        before["execution_count"] + 1,
    )
    assert after.last_inference >= began_ms
    assert 2 in [batches.batch_size for batches in after.batch_stats]
    for key in ("success", "fail", "queue", "compute_infer"):
        assert getattr(after.inference_stats, key).count == before["inference_stats"][key]["count"] + 1
    assert after.inference_stats.compute_infer.ns > before["inference_stats"]["compute_infer"]["ns"]


def test_what_cannot_run_is_refused_alone_and_what_is_ignored_is_named_once(server):
    index = index_of(server)
    assert index["simple"] == {"version": "1", "state": "READY"}
    assert index["native"]["state"] == "UNAVAILABLE"
    assert index["native"]["reason"].startswith('config.pbtxt: platform "custom" is not supported')
    assert "Python op" in server.request("POST", "/v2/models/native/infer", b'{"inputs": []}').json["error"]
    assert server.get("/v2/health/ready").status == 200
    assert server.metric("storage_ok") == 1
    [warning] = [line for line in server.log.splitlines() if "no effect" in line]
    assert warning.endswith("no effect: instance_group.count, dynamic_batching.preferred_batch_size")


def test_load_reload_and_unload(server, repository):
    x = random(2, 13)
    with connect(triton_http, server) as http, connect(triton_grpc, server) as rpc:

        def answers_as(model):
            y = http.infer("house", inputs_for(triton_http, x=x)).as_numpy("y")
            return np.allclose(y, direct(model, {"x": x})["y"], atol=1e-5)

        assert index_of(server)["house"] == {"state": "UNAVAILABLE", "reason": "unloaded"}
        rpc.load_model("house")
        assert answers_as(house())

        (repository / "house/config.pbtxt").write_text("max_batch_sise: 4")
        assert 'did you mean "max_batch_size"' in failure_of(http.load_model, "house")
        assert answers_as(house())

        (repository / "house/config.pbtxt").write_text("max_batch_size: 4")
        save(house(seed=1), repository / "house/2/model.onnx")
        http.load_model("house")
        assert answers_as(house(seed=1))
        assert http.get_model_metadata("house")["versions"] == ["2"]

        http.unload_model("house")
        assert failure_of(answers_as, house()).startswith("Request for unknown model")
        rpc.unload_model("house")
    wait_until(lambda: len(server.workers()) == 2)


@BOTH
def test_a_load_cannot_leave_the_repository_or_upload_to_it(api, server, repository):
    with connect(api, server) as client:
        for name in ("../outside", "simple/../../outside", str(repository.parent / "outside")):
            assert re.match("Request for unknown model|there is nothing at", failure_of(client.load_model, name))
        files = {"file:1/model.onnx": house().SerializeToString()}
        assert "no uploaded files" in failure_of(client.load_model, "new", config="{}", files=files)
        for config, key in [
            ('{"backend": "python", "default_model_filename": "other.py"}', "backend"),
            ('{"model_operations": {"op_library_filename": ["1/ops.so"]}}', "model_operations"),
            ('{"output": [{"name": "OUTPUT0", "label_filename": "config.pbtxt"}]}', "label_filename"),
        ]:
            assert f"may not change {key}" in failure_of(client.load_model, "simple", config=config)
    assert list(index_of(server)) == ["house", "native", "simple", "twice"]


def test_a_load_may_bring_a_configuration_which_lasts_until_the_next_load(server):
    with connect(triton_http, server) as client:
        client.load_model("simple", config=json.dumps(client.get_model_config("simple") | {"max_batch_size": 1}))
        assert "at most 1" in failure_of(client.infer, "simple", inputs_for(triton_http, INPUT0=A, INPUT1=B))
        client.load_model("simple")
        assert client.get_model_config("simple")["max_batch_size"] == 8


def test_polling_reloads_a_model_whose_configuration_or_labels_change(serve, tmp_path):
    folder = add_simple(tmp_path)
    server = serve("--model-repository", tmp_path, "--reload-interval", 0.1)
    with connect(triton_http, server) as client:

        def best():
            inputs = inputs_for(triton_http, INPUT0=A[:1], INPUT1=B[:1])
            result = client.infer(
                "simple", inputs, outputs=[triton_http.InferRequestedOutput("OUTPUT0", class_count=1)]
            )
            return result.as_numpy("OUTPUT0").item()

        assert best() == b"10:1:great white shark"
        (folder / "new.txt").write_text("a\nb\n")
        (folder / "config.pbtxt").write_text(SIMPLE.replace("labels.txt", "new.txt").replace("size: 8", "size: 1"))
        wait_until(lambda: best() == b"10:1:b")
        assert "at most 1" in failure_of(client.infer, "simple", inputs_for(triton_http, INPUT0=A, INPUT1=B))

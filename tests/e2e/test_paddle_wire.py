"""Paddle Serving's wire formats. tests/real/test_paddle_clients.py has its own clients call them."""

import ast
import contextlib
import json
import random as stdlib_random
import socket

import grpc
import numpy as np
import pytest
from google.protobuf.json_format import MessageToJson

from opserve_protos.paddle import general_model_pb2 as general
from opserve_protos.paddle import pipeline_pb2 as pipeline
from opserve_protos.paddle.general_model_pb2_grpc import GeneralModelServiceStub
from opserve_protos.paddle.pipeline_pb2_grpc import PipelineServiceStub
from tests.e2e.test_properties import with_a_value_changed
from tests.support import baidu_std
from tests.support.baidu_std import frame, mutated
from tests.support.docs import code_blocks, run_block
from tests.support.models import assert_same, direct, embedding, house, random, save, token_feed
from tests.support.servers import FREE_PORTS, Server, read_reply, wait_until, write_config
from tests.support.zoo import MODELS

X = random(2, 13)
EXPECTED = direct(house(), {"x": X})
FIRST_ROW = {name: array[:1] for name, array in EXPECTED.items()}
TENSOR = {"alias_name": "x", "elem_type": 1, "shape": [2, 13], "float_data": X.ravel().tolist()}
CALL = general.Request(tensor=[TENSOR]).SerializeToString()
SWELLING = general.Request(tensor=[{"name": "x", "shape": [100, 13], "int64_data": [1] * 1300}]).SerializeToString()


@pytest.fixture
def channel(zoo):
    with grpc.insecure_channel(zoo.grpc, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def arrays(response):
    return {tensor.alias_name: np.reshape(tensor.float_data, tensor.shape) for tensor in response.outputs[0].tensor}


def post_general(server, model, *tensors, **keys):
    body = json.dumps({"tensor": tensors, **keys})
    return server.request("POST", "/GeneralModelService/inference", body, {"X-Model": model})


def values(reply):
    assert (reply["err_no"], reply["err_msg"]) == (0, "")
    return dict(zip(reply["key"], map(ast.literal_eval, reply["value"]), strict=True))


def test_general_model_over_grpc(channel):
    stub = GeneralModelServiceStub(channel)
    for method in (stub.inference, stub.debug):
        assert_same(arrays(method(general.Request(tensor=[TENSOR]), metadata=[("x-model", "house")])), EXPECTED)
    with pytest.raises(grpc.RpcError, match="name a model") as failure:
        stub.inference(general.Request(tensor=[TENSOR], log_id=77))
    assert failure.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert ("opserve-request-id", "77") in failure.value.trailing_metadata()


def test_general_model_over_http(zoo):
    headers = {"X-Model": "house", "Content-Type": "application/proto"}
    reply = zoo.request("POST", "/GeneralModelService/inference", CALL, headers)
    assert reply.headers["Content-Type"] == "application/proto"
    assert_same(arrays(general.Response.FromString(reply.body)), EXPECTED)
    assert "0.7 to 0.9" in zoo.request("POST", "/GeneralModelService/inference", b"\xff", headers).error(400)

    (tensor,) = post_general(zoo, "house", TENSOR, fetch_var_names=["z"]).json["outputs"][0]["tensor"]
    assert tensor.pop("float_data") == pytest.approx(EXPECTED["z"].ravel(), abs=1e-5)
    assert tensor == {"name": "z", "alias_name": "z", "elem_type": 1, "shape": [2, 1]}


@pytest.mark.parametrize("shape", [[2, 13], [-1, 13], [2, 1, 13], [2, 13, 1]])
def test_a_shape_may_differ_in_axes_of_1_and_the_name_may_stand_for_the_alias(zoo, shape):
    reply = post_general(zoo, "house", TENSOR | {"shape": shape, "name": "x", "alias_name": "old"})
    assert reply.json["outputs"][0]["tensor"][0]["float_data"] == pytest.approx(EXPECTED["y"].ravel(), abs=1e-5)


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        ("int64", {"elem_type": 0, "int64_data": [2**63 - 1, -1]}),
        ("int32", {"elem_type": 2, "int_data": [1, -2]}),
        ("float64", {"elem_type": 3, "float64_data": [0.1, "-Infinity"]}),
        ("float16", {"elem_type": 5, "tensor_content": "ADwAwA=="}),
        ("uint8", {"elem_type": 7, "tensor_content": "AP8="}),
        ("bool", {"elem_type": 9, "bool_data": [True, False]}),
        ("complex64", {"elem_type": 10, "complex64_data": [1, 2, 3, 4]}),
        ("string", {"elem_type": 20, "data": ["你好", ""]}),
    ],
)
def test_each_type_comes_back_as_it_went(zoo, dtype, fields):
    name = f"out_{dtype}"
    reply = post_general(zoo, "echo", {"name": dtype, "shape": [1, 2], **fields})
    assert reply.json["outputs"][0]["tensor"] == [{"name": name, "alias_name": name, "shape": [1, 2], **fields}]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [3, 13]}, 'tensor "x" has 26 values, which do not fill its shape [3, 13]'),
        ({"shape": [13, 2]}, 'input "x" has shape [13, 2]; model "house" expects [-1, 13]'),
        ({"shape": [-1, -1]}, "at most one size can be -1"),
        ({"shape": [2**31 - 1, 0], "float_data": []}, "the limit is 268435456 elements"),
        ({"alias_name": "X"}, 'unknown input "X" (did you mean "x"?)'),
        ({"int_data": [1]}, 'has values in each of "float_data", "int_data"'),
        ({"float_data": ["1.5"]}, 'tensor[0].float_data[0] is "1.5"; expected a number'),
        ({"float_data": [1, True]}, "tensor[0].float_data[1] is true; expected a number"),
        ({"float_data": [10**39]}, "expected a number that fits float32"),
        ({"float_data": [[1]]}, "expected a flat list"),
        ({"float_data": None, "floats": [1], "shape": None}, 'tensor "x" has no values'),
        ({"float_data": [], "tensor_content": "AA$CAPw=="}, "expected bytes in base64"),
        ({"alias_name": None}, "a tensor has no name"),
        ({"shape": [None]}, "shape"),
        ({"float_data": [], "tensor_content": "AA=="}, "has 1 byte, but each float32 takes 4"),
        ({"lod": [0, 3]}, "runs from 0 to 3; expected from 0 to 2"),
        ({"lod": [0, 2, 0, 1, 2]}, "only one level"),
    ],
)
def test_a_bad_tensor_is_a_400_that_names_the_fault(zoo, change, cause):
    assert cause in post_general(zoo, "house", TENSOR | change).error(400, "INVALID_ARGUMENT")


def test_json_as_protobuf_writes_it(zoo):
    numbers = [2**63 - 1, -1]
    message = general.Request(tensor=[{"alias_name": "int64", "int64_data": numbers, "shape": [1, 2]}], log_id=2**63)
    reply = zoo.request("POST", "/GeneralModelService/inference", MessageToJson(message), {"X-Model": "echo"})
    assert reply.json["outputs"][0]["tensor"][0]["int64_data"] == numbers


def test_any_mutation_of_a_json_body_gets_an_answer_or_a_400(zoo):
    changes, statuses = stdlib_random.Random(12), set()
    small = {"name": "x", "elem_type": 1, "shape": [1, 2], "float_data": [1, 2], "lod": [], "tensor_content": ""}
    general_body = {"tensor": [small], "fetch_var_names": ["y"], "log_id": 1}
    for path, body in [
        ("/GeneralModelService/inference", general_body),
        ("/wide/prediction", {"key": ["x"], "value": ["1, 2"], "tensors": [], "logid": 1}),
        ("/wide/prediction", {"tensors": [small]}),
        ("/wide/prediction", {"x": [1, 2], "fetch": ["y"]}),
    ] * 150:
        changed = json.dumps(with_a_value_changed(body, changes))
        reply = zoo.request("POST", path, changed, {"X-Model": "wide"})
        assert reply.status in (200, 400), (changed, reply.body)
        statuses.add(reply.status)
    assert statuses == {200, 400}


def test_values_are_never_cast_with_loss(zoo):
    reply = post_general(zoo, "echo", {"name": "int64", "elem_type": 1, "float_data": [1.5]})
    assert "int64[0] is 1.5; expected an integer" in reply.error(400)


@pytest.mark.parametrize(
    "body",
    [
        {"key": ["x"], "value": [", ".join(map(str, X[0]))], "clientip": "", "other": 1},
        {"key": ["x", "pipeline.profile"], "value": [repr(X[:1]), "1"]},
        {"tensors": [{"name": "x", "elem_type": 1, "shape": [1, 13], "float_data": X[0].tolist()}]},
    ],
)
def test_the_pipeline_body(zoo, body):
    assert_same(values(zoo.post("house", json.dumps(body)).json), FIRST_ROW)


@pytest.mark.parametrize("shape", [[8], [8, 1], [1, -1], [1, 8, 1]])
def test_sequences_go_and_come_back_with_their_lod_in_every_body(zoo, shape):
    ids, lod = [2, 13, 3, 2, 14, 15, 16, 3], [0, 3, 8]
    alone = [direct(MODELS["tokens"], token_feed(row))["last_hidden_state"][0] for row in ("a", "bcd")]
    expected = {"last_hidden_state": np.concatenate(alone), "last_hidden_state.lod": lod}
    expected["pooled_output"] = [embedding("a"), embedding("bcd")]
    tensor = {"name": "input_ids", "int64_data": ids, "shape": shape, "lod": lod}

    hidden, pooled = post_general(zoo, "tokens", tensor).json["outputs"][0]["tensor"]
    found = [np.reshape(hidden["float_data"], hidden["shape"]), hidden["lod"], np.reshape(pooled["float_data"], (2, 8))]
    assert_same(dict(zip(expected, found, strict=True)), expected)
    assert "lod" not in pooled
    flat = {"input_ids": np.reshape(ids, shape).tolist(), "input_ids.lod": lod}
    assert_same(zoo.post("tokens", json.dumps(flat)).json, expected)
    for body in ({"tensors": [tensor]}, {"key": list(flat), "value": list(map(str, flat.values()))}):
        assert_same(values(zoo.post("tokens", json.dumps(body)).json), expected)


def test_the_pipeline_takes_raw_text(zoo):
    for text, rows in (("hello world", 1), (repr(np.array(["hello world"] * 2)), 2)):
        result = values(zoo.post("text", json.dumps({"key": ["words"], "value": [text]})).json)
        np.testing.assert_allclose(result["pooled_output"], [embedding(["hello", "world"])] * rows, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "body", "status", "number", "cause"),
    [
        ("hose", {"key": ["x"], "value": ["1"]}, 404, 3002, 'did you mean "house"'),
        ("house", {"key": ["x"], "value": []}, 400, 5000, "1 key but 0 values"),
        ("house", {"key": ["x"], "value": ["1, 2"]}, 400, 5000, "expects [-1, 13]"),
        ("house", {"key": ["x"], "value": ["exit()"]}, 400, 5000, 'the value of "x" holds "exit"'),
        ("house", {"key": ["x"], "value": ["/9j/4A"]}, 400, 5000, 'model "house" takes "x"'),
        ("house", {"key": ["x", "x"], "value": ["1", "1"]}, 400, 5000, "given twice"),
    ],
)
def test_a_pipeline_failure_has_its_number_on_both_transports(zoo, channel, model, body, status, number, cause):
    reply = zoo.post(model, json.dumps(body))
    assert (reply.status, reply.json["err_no"], reply.json["key"]) == (status, number, [])
    assert cause in reply.json["err_msg"]
    response = PipelineServiceStub(channel).inference(pipeline.Request(name=model, **body))
    assert (response.err_no, response.err_msg) == (number, reply.json["err_msg"])


def test_a_large_pipeline_call_over_grpc(channel):
    x = random(4, 5000)
    request = pipeline.Request(name="wide", key=["x"], value=[json.dumps(x.tolist())])
    response = PipelineServiceStub(channel).inference(request)
    np.testing.assert_array_equal(np.float32(json.loads(response.value[0])), -x)


def test_the_flat_body_is_one_sample_with_no_batch_axis(zoo):
    assert_same(zoo.post("house", json.dumps({"x": X[0].tolist(), "fetch": ["y"]})).json, {"y": EXPECTED["y"][0]})
    assert "unknown input" in zoo.post("house", json.dumps({"x": X[0].tolist(), "fetsh": ["y"]})).error(400)
    expected = direct(MODELS["detector"], {"scores": np.float32([[0, 1]])})
    assert_same(zoo.post("detector", '{"scores": [0, 1]}').json, expected)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A server with one model, as Paddle's clients expect."""
    folder = tmp_path_factory.mktemp("alone")
    models = {"uci": {"source": str(save(house(), folder / "house.onnx"))}}
    config = write_config(folder, models, max_body_size=4096, upload_timeout_s=1)
    server = Server("serve", *FREE_PORTS, "--brpc-port", 0, "--config", config)
    try:
        yield server.ready()
    finally:
        server.stop()


@contextlib.contextmanager
def connected(server):
    with baidu_std.connect(server) as connection, connection.makefile("rb") as replies:
        yield connection, replies


def assert_answered(reply, call_id):
    assert reply[:3] == (call_id, 0, "")
    assert_same(arrays(general.Response.FromString(reply[3])), EXPECTED)


def test_baidu_std_calls_share_a_connection_however_they_are_cut(alone):
    random_cuts, sent = stdlib_random.Random(9), b"".join(frame(CALL, call_id) for call_id in range(100))
    before = alone.metric("requests_total", model="uci", code="OK")
    with connected(alone) as (connection, replies):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while sent:
            cut = random_cuts.choice([1, 3, 11, 500])
            connection.sendall(sent[:cut])
            sent = sent[cut:]
        for call_id, reply in enumerate(sorted(baidu_std.read_reply(replies) for _ in range(100))):
            assert_answered(reply, call_id)
    assert alone.metric("requests_total", model="uci", code="OK") == before + 100


@pytest.mark.parametrize(
    ("bad", "code", "cause"),
    [
        (frame(b"\xff"), 1003, "0.7 to 0.9"),
        (frame(b""), 1003, 'lacks the input "x"'),
        (frame(bytes(100_000)), 1003, "max_body_size"),
        (frame(SWELLING), 1003, "5200 bytes as tensors"),
        (frame(CALL, compression=1), 1003, "send it uncompressed"),
        (frame(CALL, method="train"), 1002, 'unknown method "train"'),
    ],
    ids=["garbage", "empty", "large", "swelling", "compressed", "method"],
)
def test_a_bad_baidu_std_call_fails_alone(alone, bad, code, cause):
    with connected(alone) as (connection, replies):
        connection.sendall(bad + frame(CALL, 2))
        refusal, answer = sorted(baidu_std.read_reply(replies) for _ in range(2))
    assert (refusal[:2], refusal[3]) == ((1, code), b"")
    assert cause in refusal[2]
    assert_answered(answer, 2)


def test_a_stalled_frame_ends_its_connection_but_an_idle_one_stays(alone):
    with connected(alone) as (idle, idle_replies), connected(alone) as (stalled, stalled_replies):
        stalled.sendall(frame(CALL)[:-1])
        assert baidu_std.read_reply(stalled_replies) is None
        idle.sendall(frame(CALL))
        assert_answered(baidu_std.read_reply(idle_replies), 1)


def test_http_on_the_brpc_port_is_told_where_to_go(alone):
    connection = baidu_std.connect(alone)
    connection.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
    assert "send HTTP to --port" in read_reply(connection).json["error"]["message"]


def test_any_mutation_of_a_frame_gets_an_answer_an_error_or_a_closed_connection(alone):
    random_changes, outcomes = stdlib_random.Random(10), {}
    for _ in range(600):
        with connected(alone) as (connection, replies):
            # Cut or padded to the size that it claims, so that it is one whole frame where it can be.
            sent = mutated(frame(CALL), random_changes)
            size = 12 + int.from_bytes(sent[4:8])
            connection.sendall(sent[:size].ljust(min(size, 8192), b"\0"))
            if not 12 <= size <= 8192:
                connection.shutdown(socket.SHUT_WR)
            reply = baidu_std.read_reply(replies)
        outcomes[reply and reply[1]] = reply
        if reply and reply[1] == 0:
            assert arrays(general.Response.FromString(reply[3]))["y"].shape == (2, 1)
    assert set(outcomes) == {None, 0, 1002, 1003}, f"{outcomes}\n{alone.log}"
    assert "Traceback" not in alone.log


def test_the_brpc_port_must_be_its_own(launch, alone):
    taken = baidu_std.brpc_address(alone).rpartition(":")[2]
    server = launch("serve", *FREE_PORTS, "--brpc-port", taken, "--model", "builtin:example")
    assert "is already in use; choose another with --brpc-port" in server.failure()


def test_the_curl_lines_in_the_docs_run(alone):
    general_model, pipelined, flat = (
        json.loads(run_block(["sh", "-c"], block, alone)) for block in code_blocks("docs/paddle-wire.md", "sh")
    )
    y = direct(house(), {"x": np.float32([range(13)])})["y"]
    assert general_model["outputs"][0]["tensor"][0]["float_data"] == pytest.approx(y[0], abs=1e-4)
    assert values(pipelined)["y"][0] == flat["y"] == pytest.approx(y[0], abs=1e-4)


def test_a_stopping_server_answers_the_baidu_std_calls_that_it_has(launch, tmp_path):
    (tmp_path / "gated.py").write_text(
        "import pathlib, time\nfrom opserve_server.ops import Op\n"
        "class Gated(Op):\n"
        "    def run(self, inputs, ctx):\n"
        "        if ctx.request_id == '7':\n"
        "            pathlib.Path('started').touch()\n"
        "            while not pathlib.Path('gate').exists(): time.sleep(0.01)\n"
        "        return {}\n"
    )
    model = {
        "source": str(save(house(), tmp_path / "house.onnx")),
        "pipeline": [{"op": "infer"}, {"op": "gated:Gated"}],
    }
    config = write_config(tmp_path, {"uci": model}, no_proxy=True, grpc_port=0, brpc_port=0)
    server = launch("serve", "--config", config, cwd=tmp_path).ready()
    with connected(server) as (connection, replies), connected(server):
        connection.sendall(frame(general.Request(tensor=[TENSOR], log_id=7).SerializeToString()))
        wait_until((tmp_path / "started").exists)
        server.process.terminate()
        wait_until(lambda: "stopping" in server.log)
        (tmp_path / "gate").touch()
        assert_answered(baidu_std.read_reply(replies), 1)
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log

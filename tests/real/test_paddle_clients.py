"""paddle-serving-client 0.9.0, from its wheel, calls opserve."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.support.baidu_std import brpc_address
from tests.support.fit_a_line import PRICE
from tests.support.models import assert_same, build, direct, embedding, encoder, save, token_feed
from tests.support.servers import FREE_PORTS, ROOT, Server

pytestmark = pytest.mark.real

ENVIRONMENT = ROOT / ".tools/paddle-client"
FIT_A_LINE = ENVIRONMENT / "lib/python3.9/site-packages/paddle_serving_server/env_check/fit_a_line"
ROW = [0.0137, -0.1136, 0.2553, -0.0692, 0.0582, -0.0727, -0.1583, -0.0584, 0.6283, 0.4919, 0.1856, 0.0795, -0.0332]
GENERAL_CLIENTS = ["baidu_std", "proto", "json", "grpc"]


@dataclass
class Served:
    server: Server
    config: Path

    def call(self, client, feed, dtypes, **options):
        """One call for `run`. The inputs in `dtypes` are sent as arrays, and the rest as they are."""
        endpoints = {"baidu_std": brpc_address(self.server), "grpc": self.server.grpc, "pipeline": self.server.grpc}
        endpoint = endpoints.get(client, self.server.http)
        call = {"client": client, "endpoint": endpoint, "config": str(self.config)}
        return call | {"feed": feed, "dtypes": dtypes, "options": options}


def run(folder, *calls):
    libraries = {"LD_LIBRARY_PATH": str(ENVIRONMENT / "lib"), "LD_PRELOAD": str(ENVIRONMENT / "lib/dl_sym.so")}
    command = [ENVIRONMENT / "bin/python", Path(__file__).parent / "paddle_client/call.py"]
    env = os.environ | libraries | {"no_proxy": "127.0.0.1", "http_proxy": ""}
    subprocess.run(command, input=json.dumps(calls), text=True, cwd=folder, env=env, check=True, timeout=90)
    return json.loads((folder / "results.json").read_text())


def as_arrays(result):
    """`Client` gives arrays by name, and `HttpClient` gives the Response."""
    if "outputs" not in result:
        return result
    arrays = {}
    for tensor in result["outputs"][0]["tensor"]:
        values = tensor.get("float_data") or list(map(int, tensor["int64_data"]))
        arrays[tensor["alias_name"]] = np.reshape(values, tensor["shape"]).tolist()
        arrays |= {tensor["alias_name"] + ".lod": tensor["lod"]} if "lod" in tensor else {}
    return arrays


@pytest.fixture(scope="module")
def uci(fit_a_line_converted):
    server = Server("serve", *FREE_PORTS, "--brpc-port", 0, "--model", fit_a_line_converted, "--name", "uci")
    try:
        yield Served(server.ready(), FIT_A_LINE / "uci_housing_client")
    finally:
        server.stop()


@pytest.fixture
def price():
    return pytest.approx(PRICE, abs=1e-5)


@pytest.mark.parametrize("client", GENERAL_CLIENTS)
def test_fit_a_line(uci, price, client, tmp_path):
    floats = {"x": "float32"}
    *one_row, many_rows, wrong_size = run(
        tmp_path,
        uci.call(client, {"x": ROW}, floats, fetch=["price"]),
        uci.call(client, {"x": ROW}, {}, log_id=5),
        uci.call(client, {"x": [[ROW]]}, floats, batch=True),
        # Large enough for HttpClient to gzip, and to come in several reads.
        uci.call(client, {"x": [ROW] * 5000}, floats, fetch="price", batch=True),
        uci.call(client, {"x": ROW[1:]}, floats),
    )
    assert list(map(as_arrays, one_row)) == [{"price": [[price]]}] * 3
    assert as_arrays(many_rows) == {"price": [[price]] * 5000}
    assert wrong_size is None


def test_the_default_client_gives_its_variants_tag(uci, price, tmp_path):
    call = uci.call("baidu_std", {"x": ROW}, {"x": "float32"}, need_variant_tag=True)
    assert run(tmp_path, call) == [[{"price": [[price]]}, "only"]]


def test_the_pipeline_client(uci, price, tmp_path):
    floats = {"x": "float32"}
    *answers, refusal = run(
        tmp_path,
        uci.call("pipeline", {"x": ", ".join(map(str, ROW))}, {}),
        uci.call("pipeline", {"x": ROW}, {}, profile=True),
        uci.call("pipeline", {"x": [ROW]}, floats, fetch=["price"]),
        uci.call("pipeline", {"x": [ROW]}, {"x": "float64"}, pack_tensor_format=True),
        uci.call("pipeline", {"x": [ROW]}, floats, pack_tensor_format=True, use_tensor_bytes=True),
        uci.call("pipeline", {"x": [ROW]}, {"x": "object"}, pack_tensor_format=True, use_tensor_bytes=True),
    )
    assert [(answer["key"], json.loads(answer["value"][0])) for answer in answers] == [(["price"], [[price]])] * 5
    assert refusal["err_no"] == 5000
    assert "never unpickled" in refusal["err_msg"]


def test_paddle_servings_own_pipeline_runs_with_its_import_changed(serve, fit_a_line_converted, tmp_path):
    example = FIT_A_LINE.with_name("simple_web_service")
    script = (example / "web_service.py").read_text()
    (tmp_path / "web_service.py").write_text(
        script.replace("paddle_serving_server.web_service", "opserve_server.paddle_serving")
    )
    (tmp_path / "uci_housing_model").symlink_to(fit_a_line_converted)
    server = serve("--brpc-port", 0, "--app", f"web_service.py {example}/config_cpu.yml", cwd=tmp_path)
    served, row = Served(server, tmp_path), ", ".join(map(str, ROW))
    answer, failure = run(tmp_path, *(served.call("pipeline", {"x": x}, {}) for x in (f"{row}; {row}", "1, 2")))
    assert answer == {"key": ["price"], "value": [str(np.float32([[PRICE], [PRICE]]))]}
    assert failure["err_no"] == 10000
    assert "UciOp.preprocess failed: ValueError: cannot reshape" in failure["err_msg"]


def test_curl(uci, price):
    def curl(path, body):
        command = ["curl", "--silent", "--noproxy", "*", "-d", json.dumps(body), f"http://{uci.server.http}{path}"]
        return json.loads(subprocess.check_output(command))

    tensor = {"float_data": ROW, "elem_type": 1, "name": "x", "alias_name": "x", "shape": [1, 13]}
    general = curl("/GeneralModelService/inference", {"tensor": [tensor], "fetch_var_names": ["price"], "log_id": 0})
    assert as_arrays(general) == {"price": [[price]]}
    assert json.loads(curl("/uci/prediction", {"key": ["x"], "value": [str(ROW)[1:-1]]})["value"][0]) == [[price]]
    assert curl("/uci/prediction", {"x": ROW, "fetch": ["price"]}) == {"price": [price]}
    assert curl("/uci/prediction", {"feed": [{"x": ROW}], "fetch": ["price"]}) == {"result": {"price": [[price]]}}


def test_text_and_small_types_reach_a_model_from_the_default_client(serve, tmp_path):
    model = build(
        """(string[N] words, uint8[N, 3] pixels, int32[N, 1] count)
            => (float[N] number, uint8[N, 3] same, int64[N, 1] wide) {
            number = Cast<to = 1>(words)  same = Identity(pixels)  wide = Cast<to = 7>(count)
        }"""
    )
    variables = [("feed", "words", 20, 1), ("feed", "pixels", 7, 3), ("feed", "count", 2, 1)]
    variables += [("fetch", "number", 1, 1), ("fetch", "same", 7, 3), ("fetch", "wide", 0, 1)]
    (tmp_path / "serving_client_conf.prototxt").write_text(
        "".join(
            f'{side}_var {{ name: "graph_{name}" alias_name: "{name}" {side}_type: {code} shape: {size} }}\n'
            for side, name, code, size in variables
        )
    )
    served = Served(serve("--brpc-port", 0, "--model", save(model, tmp_path / "model.onnx")), tmp_path)
    # The client decodes a uint8 output as UTF-8, and so fails on most values from 128.
    feed = {"words": "2.5", "pixels": [1, 0, 127], "count": [-7]}
    call = served.call("baidu_std", feed, {"pixels": "uint8", "count": "int32"})
    assert run(tmp_path, call) == [{"number": [2.5], "same": [[1, 0, 127]], "wide": [[-7]]}]


def test_sequences_go_and_come_back_with_their_lod(serve, tmp_path):
    (tmp_path / "serving_client_conf.prototxt").write_text(
        'feed_var { name: "a" alias_name: "input_ids" is_lod_tensor: true feed_type: 0 shape: -1 }\n'
        'fetch_var { name: "b" alias_name: "last_hidden_state" is_lod_tensor: true fetch_type: 1 shape: -1 }\n'
        'fetch_var { name: "c" alias_name: "pooled_output" fetch_type: 1 shape: 8 }\n'
    )
    served = Served(serve("--brpc-port", 0, "--model", save(encoder(), tmp_path / "model.onnx")), tmp_path)
    ids, lod = [2, 13, 3, 2, 14, 15, 16, 3], [0, 3, 8]
    alone = [direct(encoder(), token_feed(row))["last_hidden_state"][0] for row in ("a", "bcd")]
    expected = {"last_hidden_state": np.concatenate(alone), "last_hidden_state.lod": lod}
    expected["pooled_output"] = [embedding("a"), embedding("bcd")]

    flat, column = ({"input_ids": each, "input_ids.lod": lod} for each in (ids, [[each] for each in ids]))
    integers = {"input_ids": "int64"}
    calls = [served.call(client, flat, {}) for client in GENERAL_CLIENTS]
    calls += [served.call(client, column, integers, batch=True) for client in GENERAL_CLIENTS]
    for result in run(tmp_path, *calls):
        assert_same(as_arrays(result), expected)
    calls = [served.call("pipeline", column, integers, pack_tensor_format=packed) for packed in (False, True)]
    for result in run(tmp_path, *calls):
        assert_same(dict(zip(result["key"], map(json.loads, result["value"]), strict=True)), expected)

"""Starting, and failing to start."""

import json
import re
import shlex
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_iris

from tests.support.models import assert_same, build, direct, house, random, save, save_encoder
from tests.support.servers import FREE_PORTS, free_port, wait_until, write_config

X = random(1, 13)


def test_the_built_in_model_tells_irises_apart_and_its_curl_line_works(serve):
    server = serve("--model", "builtin:example", env={"HF_HUB_OFFLINE": "1"})
    iris = load_iris()
    with server.client() as client:
        species = client.predict({"measurements": iris.data})["species"]
    assert np.mean(species == iris.target_names[iris.target]) > 0.9
    printed = subprocess.check_output([*shlex.split(re.search("curl .*", server.log)[0]), "-s", "--noproxy", "*"])
    assert len(json.loads(printed)["result"]["species"]) == 1


def test_models_share_a_server_under_their_own_names(serve, tmp_path):
    save(house(), tmp_path / "my prices.onnx")
    save(house(seed=1), tmp_path / "rents/onnx/model.onnx")
    server = serve("--model", "my prices.onnx", "--model", "rents/", cwd=tmp_path)
    assert_same(server.predict("my prices", {"x": X}).result, direct(house(), {"x": X}))
    assert_same(server.predict("rents", {"x": X}).result, direct(house(seed=1), {"x": X}))


def test_the_halves_start_apart_and_the_proxy_outlives_a_server(launch, tmp_path):
    port, file = free_port(), save(house(), tmp_path / "house.onnx")
    proxy = launch("proxy", "--port", 0, "--upstream", f"127.0.0.1:{port}").ready()
    for model, feed in ((house(), {"x": X}), (build("(int8[N] v) => (int8[N] w) { w = Neg(v) }"), {"v": np.int8([3])})):
        down = proxy.predict("house", feed)
        assert f"127.0.0.1:{port}" in down.error(503, "UNAVAILABLE")
        assert down.headers["Retry-After"] == "1"
        assert (proxy.get("/health/live").status, proxy.get("/health/ready").status) == (200, 503)

        server = launch("serve", "--no-proxy", "--grpc-port", port, "--model", save(model, file)).ready()
        assert not server.children("opserve_proxy")
        wait_until(lambda: proxy.get("/health/ready").status == 200)
        assert_same(proxy.predict("house", feed).result, direct(model, feed))
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_a_proxy_can_start_after_its_servers(launch, zoo):
    proxy = launch("proxy", "--port", 0, "--upstream", f"127.0.0.1:{free_port()},{zoo.grpc}").ready()
    assert_same(proxy.predict("house", {"x": X}).result, direct(house(), {"x": X}))


def test_an_optional_model_may_fail_and_ops_are_closed_at_exit(serve, tmp_path):
    save(house(), tmp_path / "house.onnx")
    steps = [{"op": "infer"}, {"op": "sample_ops:Closing", "file": "closed"}]
    models = {"house": {"source": "house.onnx", "pipeline": steps}, "lost": {"source": "no.onnx", "optional": True}}
    server = serve("--config", write_config(tmp_path, models))
    assert server.get("/health/ready").status == 200
    message = server.predict("lost", {"x": X}).error(503)
    assert "no.onnx" in message
    assert str(tmp_path) not in message
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_that_is_taken_stops_start_up(launch, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        message = launch("serve", "--model", "builtin:example", *FREE_PORTS, flag, port).failure()
    assert message == f"127.0.0.1:{port} is already in use; choose another with {flag}\n"


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: cut(folder / "model.onnx", 60), "model.onnx (60 bytes) is not a whole ONNX model"),
        (lambda folder: (folder / "weights.bin").unlink(), 'the weights file "weights.bin" is missing'),
        (lambda folder: cut(folder / "weights.bin", 8), 'the weights file "weights.bin" has 8 bytes'),
        (
            lambda folder: save(
                build("(float[N, 13] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=random(12, 1)),
                folder / "model.onnx",
            ),
            'cannot combine "x" of shape [-1, 13] with the weight "w" of shape [12, 1]',
        ),
    ],
    ids=["corrupt", "missing weights", "short weights", "misshapen weights"],
)
def test_a_broken_model_stops_start_up(launch, tmp_path, spoil, cause):
    save(house(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0, location="weights.bin")
    spoil(tmp_path)
    assert cause in launch("serve", *FREE_PORTS, "--no-proxy", "--model", tmp_path).failure()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"devise": "cpu"}, 'unknown key "devise" in models.house (did you mean "device"?)'),
        (
            {"inputs": {"x": {"shape": [-1, 12]}}},
            'input "x" of house.onnx has shape [-1, 13], but the configuration says [-1, 12]',
        ),
    ],
)
def test_a_wrong_setting_stops_start_up(launch, tmp_path, model, cause):
    save(house(), tmp_path / "house.onnx")
    config = write_config(tmp_path, {"house": {"source": "house.onnx", **model}})
    assert cause in launch("serve", *FREE_PORTS, "--no-proxy", "--config", config).failure()


def test_a_default_that_cannot_be_downloaded_points_to_the_built_in_model(launch, tmp_path):
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    message = launch("serve", *FREE_PORTS, "--no-proxy", env=offline).failure()
    assert "cannot download hf:Xenova/all-MiniLM-L6-v2" in message
    assert "opserve serve --model builtin:example" in message


def test_only_a_worker_loads_the_runtime_and_it_loads_no_cuda_or_telemetry(serve, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    server = serve("--model", save_encoder(tmp_path / "text"), env={"HOME": str(home), "ORT_DISABLE_TELEMETRY": "0"})
    assert server.predict("text", {"words": "hello"}).status == 200
    [worker] = server.workers()
    for pid in (server.process.pid, *(child.pid for child in server.children())):
        libraries = Path(f"/proc/{pid}/maps").read_text()
        assert ("onnxruntime" in libraries) == (pid == worker.pid)
        assert not re.search("libcu|providers_cuda", libraries)
    assert {child.environ()["ORT_DISABLE_TELEMETRY"] for child in server.children()} == {"1"}
    assert not list(home.iterdir())


# As sitecustomize, this holds a forked process at one moment of its start, until the test lets it go.
HOLD = """
import os, pathlib, signal, time

def hold(moment):
    if moment == os.environ["MOMENT"] and os.getpid() != first:
        held = pathlib.Path(__file__).with_name("held")
        held.touch()
        while held.exists():
            time.sleep(0.01)

def set_handler(number, handler, original=signal.signal):
    before = original(number, handler)
    if number == signal.SIGTERM and callable(handler):
        hold("handler")
    return before

first, signal.signal = os.getpid(), set_handler
os.register_at_fork(after_in_child=lambda: hold("fork"))
"""


@pytest.mark.parametrize("moment", ["fork", "handler"])
def test_a_signal_stops_a_proxy_process_that_is_still_starting(launch, tmp_path, moment):
    (tmp_path / "sitecustomize.py").write_text(HOLD)
    flags = ["--port", "0", "--proxy-processes", "1", "--drain-timeout-s", "600"]
    proxy = launch("proxy", *flags, env={"PYTHONPATH": str(tmp_path), "MOMENT": moment})
    wait_until((tmp_path / "held").exists)
    proxy.process.terminate()
    # For the signal to be passed on. If it takes longer, the test is only easier.
    time.sleep(0.5)
    (tmp_path / "held").unlink()
    assert proxy.process.wait(60) == 0

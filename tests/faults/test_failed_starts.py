"""Starts that fail, or are stopped."""

import socket
import time

import pytest

from tests.support.models import build, house, random, save
from tests.support.servers import FREE_PORTS, wait_until, write_config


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


# As sitecustomize, this holds a proxy process at one moment of its start, until the test lets it go.
HOLD = """
import os, pathlib, signal, time

def hold(moment):
    if moment == os.environ["MOMENT"] and "_OPSERVE_PROXY_SETTINGS" in os.environ:
        held = pathlib.Path(__file__).with_name("held")
        held.touch()
        while held.exists():
            time.sleep(0.01)

def set_handler(number, handler, original=signal.signal):
    before = original(number, handler)
    if number == signal.SIGTERM and callable(handler):
        hold("handler")
    return before

signal.signal = set_handler
hold("import")
"""


@pytest.mark.parametrize("moment", ["import", "handler"])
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

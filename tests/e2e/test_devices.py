"""Devices. The parity tests need an NVIDIA GPU and the `cuda` extra."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.models import VOCABULARY, build, direct, encoder, house, random, save, token_feed
from tests.support.servers import FREE_PORTS

NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
needs_gpu = pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="there is no NVIDIA GPU")
CONVOLUTION = build(
    "(float[N, 3, 16, 16] x) => (float[N, 4, 1, 1] y) { a = Conv(x, w)  b = Relu(a)  y = GlobalAveragePool(b) }",
    w=random(4, 3, 3, 3),
)


@pytest.mark.parametrize("device", ["gpu", "gpu:1"])
def test_a_gpu_that_is_not_usable_stops_start_up(launch, device):
    server = launch("serve", *FREE_PORTS, "--no-proxy", "--model", "builtin:example", "--device", device, env=NO_GPUS)
    assert f"device {device} is not usable: " in server.failure()
    assert "NVIDIA driver" in server.failure()


def test_auto_says_what_it_chose(serve):
    server = serve("--no-proxy", "--model", "builtin:example", "--device", "auto", env=NO_GPUS)
    assert "device auto chose cpu, because" in server.log
    with server.client() as client:
        assert client.metadata().device == "cpu"


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("device", ["gpu", "gpu:0", "auto"])
@pytest.mark.parametrize(
    ("model", "feed"),
    [(house(), {"x": random(5, 13)}), (CONVOLUTION, {"x": random(2, 3, 16, 16)}), (encoder(), token_feed("abc"))],
    ids=["linear", "convolution", "encoder"],
)
def test_the_gpu_gives_the_cpus_answers(serve, tmp_path, device, model, feed):
    server = serve("--no-proxy", "--model", save(model, tmp_path / "model.onnx"), "--device", device)
    expected = direct(model, feed)
    with server.client() as client:
        assert client.metadata().device == "gpu:0"
        for name, array in client.predict(feed, list(expected)).items():
            np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@needs_gpu
def test_a_bad_id_never_reaches_the_gpu(serve, tmp_path):
    server = serve("--model", save(encoder(), tmp_path / "model.onnx"), "--device", "gpu")
    assert server.predict("model", token_feed("a") | {"input_ids": [[2, len(VOCABULARY), 3]]}).error(400)
    assert server.predict("model", token_feed("a")).status == 200

"""Starting."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris

from tests.support.models import assert_same, build, direct, house, random, save, save_encoder
from tests.support.servers import free_port, wait_until, write_config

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
    proxy = launch("proxy", "--port", 0, "--proxy-processes", 3, "--upstream", f"127.0.0.1:{port}").ready()
    for model, feed in ((house(), {"x": X}), (build("(int8[N] v) => (int8[N] w) { w = Neg(v) }"), {"v": np.int8([3])})):
        down = proxy.predict("house", feed)
        assert f"127.0.0.1:{port}" in down.error(503, "UNAVAILABLE")
        assert down.headers["Retry-After"] == "1"
        assert proxy.get("/health/live").status == 200
        assert {proxy.get("/health/ready").status for _ in range(20)} == {503}

        server = launch("serve", "--no-proxy", "--grpc-port", port, "--model", save(model, file)).ready()
        assert not server.children("opserve_proxy")
        wait_until(lambda: proxy.get("/health/ready").status == 200)
        # Each connection reaches a process at random, and none may be behind the one that said ready.
        for _ in range(20):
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

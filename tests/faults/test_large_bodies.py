"""A large body is parsed in a process of its own, and its memory goes back."""

import gzip
import json

import numpy as np
import psutil
import pytest

from tests.support.models import assert_same, build, direct, house, save
from tests.support.servers import wait_until
from tests.support.traffic import ask, assert_right, obedient_config, runs

ROWS = [[0] * 13] * 30_000


def offload_process(server):
    return wait_until(lambda: server.children("opserve_proxy offload"))[0]


def test_nobody_waits_for_a_large_body_and_its_process_may_die(serve, background, tmp_path):
    server = serve("--config", obedient_config(tmp_path))
    gate = {"started": str(tmp_path / "started"), "wait_for": str(tmp_path / "gate")}
    large = background(lambda: server.predict("house", {"x": ROWS}, parameters=gate))
    parser = offload_process(server)
    parser.suspend()
    assert server.get("/health/ready").status == 200
    assert_right(ask(server))
    parser.kill()
    assert "process for large bodies ended" in large.result().error(503, "UNAVAILABLE")
    assert_same(server.predict("house", {"x": ROWS}).result, direct(house(), {"x": np.float32(ROWS)}))
    assert "ERROR" not in server.log


def test_a_hang_up_cancels_a_large_request(serve, tmp_path):
    server = serve("--config", obedient_config(tmp_path))
    gate = {"started": str(tmp_path / "started"), "wait_for": str(tmp_path / "gate")}
    body = json.dumps({"feed": {"x": ROWS}, "parameters": gate}).encode()
    with server.begin_upload("house", len(body), body):
        wait_until(lambda: runs(tmp_path / "started"))
    wait_until(lambda: server.metric("requests_total", model="house", code="CANCELLED") == 1)
    (tmp_path / "gate").touch()
    assert "ERROR" not in server.log


@pytest.mark.release
def test_the_memory_goes_back_in_the_proxy_and_the_server(serve, tmp_path):
    save(build("(float[N, M] x) => (float[N, M] y) { y = Neg(x) }"), tmp_path / "wide.onnx")
    server = serve("--config", obedient_config(tmp_path, others={"wide": {"source": "wide.onnx"}}))
    assert_right(ask(server))
    processes = [psutil.Process(server.process.pid), *server.children("opserve_proxy")]
    before = [process.memory_info().rss for process in processes]

    samples = gzip.compress(b'{"feed": [%s]}' % b",".join([b'{"x":[1,2,3,4]}'] * 4_000_000), 1)
    assert "65536 rows" in server.post("house", samples, {"Content-Encoding": "gzip"}).error(400)
    tensor = b'{"feed": {"x": [%s]}}' % b",".join([b"[%s]" % b",".join([b"0.125"] * 10_000)] * 1000)
    for _ in range(2):
        assert server.post("wide", tensor).body.count(b"-0.125") == 10**7
    assert len(server.predict("wide", [{"x": [1, 2, 3]}] * 60_000).result["y"]) == 60_000

    wait_until(lambda: not server.children("opserve_proxy offload"))
    wait_until(lambda: all(each.memory_info().rss - rss < 20e6 for each, rss in zip(processes, before, strict=True)))

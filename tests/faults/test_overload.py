"""More requests than a model can run, and stopping under load."""

import json
import signal
from concurrent.futures import as_completed

import pytest

from tests.support.servers import read_reply, wait_until
from tests.support.traffic import ask, assert_right, obedient_config, runs


def hold(server, background, folder):
    """Occupies a thread of `house` until the file `gate` exists."""
    held = background(ask, server, started=str(folder / "started"), wait_for=str(folder / "gate"))
    wait_until(lambda: runs(folder / "started"))
    return held


@pytest.mark.parametrize("bound", [{"max_queue_size": 3}, {"max_queue_bytes": 3 * 13 * 4}])
def test_a_full_queue_refuses_at_once_while_health_and_other_models_answer(serve, background, tmp_path, bound):
    other = {"other": {"source": "house.onnx"}}
    server = serve("--config", obedient_config(tmp_path, server={"thread": 1}, others=other, **bound))
    held = hold(server, background, tmp_path)
    calls = {background(ask, server, seed): seed for seed in range(40)}
    finished = as_completed(calls)
    for _ in range(37):
        refusal = next(finished).result()
        assert next(iter(bound)) in refusal.error(503, "OVERLOADED")
        assert refusal.headers["Retry-After"] == "1"
    assert server.metric("queue_depth", model="house") == 3
    wait_until(lambda: server.metric("requests_total", model="house", version="1", code="OVERLOADED") == 37)
    assert server.get("/health/ready").status == 200
    assert server.predict("other", {"x": [0] * 13}).status == 200

    (tmp_path / "gate").touch()
    assert_right(held.result())
    for call in finished:
        assert_right(call.result(), calls[call])


def test_a_model_whose_slots_are_full_leaves_the_idle_cores_to_others(serve, background, tmp_path):
    server = serve("--config", obedient_config(tmp_path, "ObeyInTurn", others={"other": {"source": "house.onnx"}}))
    held, queued = hold(server, background, tmp_path), background(ask, server, 1)
    wait_until(lambda: server.metric("queue_depth", model="house") == 1)
    for _ in range(2):
        assert server.predict("other", {"x": [0] * 13}, headers={"X-Request-Timeout": "20"}).status == 200
    (tmp_path / "gate").touch()
    assert_right(held.result())
    assert_right(queued.result(), 1)


ROW = [0] * 13
GOOD = json.dumps({"feed": {"x": ROW}}).encode()


def test_past_the_cap_a_request_is_refused_unparsed_while_health_and_other_models_answer(serve, tmp_path):
    config = obedient_config(tmp_path, others={"other": {"source": "house.onnx"}})
    server = serve("--config", config, "--max-in-flight", 8, "--upload-timeout-s", 100)
    stalled = [server.begin_upload("house", len(GOOD), GOOD[:-1]) for _ in range(4)]
    wait_until(lambda: server.post("house", "not JSON").status == 503)
    refusal = server.post("house", "not JSON")
    assert "max_in_flight" in refusal.error(503, "OVERLOADED")
    assert (refusal.headers["Retry-After"], refusal.headers["Connection"]) == ("1", None)
    assert "max_in_flight" in server.request("POST", "/v2/models/house/infer", "{}").json["error"]
    assert "max_in_flight" in server.request("POST", "/v1/embeddings", '{"model": "house"}').json["error"]["message"]
    wait_until(lambda: server.metric("requests_total", model="house", code="OVERLOADED") == 4)
    assert (server.get("/health/ready").status, server.post("other", GOOD).status) == (200, 200)
    for connection in stalled:
        connection.sendall(GOOD[-1:])
        assert read_reply(connection).status == 200
    assert_right(ask(server))


def test_the_cap_falls_to_what_a_full_queue_has_room_for(serve, background, tmp_path):
    server = serve("--config", obedient_config(tmp_path, server={"thread": 1}, max_queue_size=20))
    accepted = [hold(server, background, tmp_path), *(background(ask, server) for _ in range(20))]
    wait_until(lambda: server.metric("queue_depth", model="house") == 20)
    assert server.post("house", "not JSON").status == 400
    message = ask(server).error(503, "OVERLOADED")
    assert server.post("house", "not JSON").error(503, "OVERLOADED") == message
    (tmp_path / "gate").touch()
    for call in accepted:
        assert_right(call.result())
    assert server.post("house", "not JSON").status == 400


def test_a_request_waits_only_so_long(serve, background, tmp_path):
    server = serve("--config", obedient_config(tmp_path, server={"thread": 1}, max_queue_wait_s=0.2))
    held = hold(server, background, tmp_path)
    assert "kept the request waiting" in ask(server).error(503, "OVERLOADED")
    (tmp_path / "gate").touch()
    assert_right(held.result())
    assert_right(ask(server))


def test_the_proxy_holds_only_so_many_bytes_of_uploads(serve, tmp_path):
    server = serve("--config", obedient_config(tmp_path), "--upload-timeout-s", 100, "--proxy-processes", 1)
    size = 60 * 2**20
    stalled = [server.begin_upload("house", size + 1, b" " * size) for _ in range(4)]
    assert "proxy is overloaded" in server.post("house", b" " * size).error(503, "OVERLOADED")
    assert_right(ask(server))
    assert server.post("other", b" " * size).error(404)
    for connection in stalled:
        connection.sendall(b" ")
        assert "empty" in read_reply(connection).error(400)
    assert "empty" in server.post("house", b" " * size).error(400)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_makes_the_server_unready_then_drains_it(serve, background, tmp_path, number):
    server = serve("--config", obedient_config(tmp_path, server={"thread": 1}))
    held = hold(server, background, tmp_path)
    waiting = [background(ask, server, seed) for seed in range(10)]
    wait_until(lambda: server.metric("queue_depth") == 10)
    body = b'{"feed": {"x": [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]}}'
    uploading, children = server.begin_upload("house", len(body), body[:5]), server.children()

    server.process.send_signal(number)
    wait_until(lambda: server.get("/health/ready").status == 503)
    assert server.get("/health/live").status == 200
    (tmp_path / "gate").touch()
    assert_right(held.result())
    for seed, call in enumerate(waiting):
        assert_right(call.result(), seed)
    uploading.sendall(body[5:])
    assert read_reply(uploading).status == 200
    assert server.process.wait(60) == 0
    wait_until(lambda: not any(child.is_running() for child in children))
    assert "ERROR" not in server.log


def test_a_request_that_outlasts_the_drain_gets_an_error(serve, background, tmp_path):
    server = serve("--config", obedient_config(tmp_path), "--drain-timeout-s", 0.2)
    held = hold(server, background, tmp_path)
    server.process.terminate()
    assert "drain_timeout_s" in held.result().error(503)
    (tmp_path / "gate").touch()
    assert server.process.wait(60) == 0

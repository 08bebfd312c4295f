"""Requests that take too long, and callers that give up."""

import asyncio
import json

import pytest

from opserve_client import AsyncClient, DeadlineExceeded
from tests.support.models import build, random, save
from tests.support.servers import wait_until
from tests.support.traffic import ask, assert_right, good_traffic, obedient_config, runs

# Counts to n, one step at a time.
COUNTER = build(
    """(int64 n) => (int64 total) {
        total = Loop(n, yes, zero) <body = body (int64 i, bool go, int64 sum) => (bool on, int64 next) {
            on = Identity(go)
            next = Add(sum, one)
        }>
    }""",
    yes=True,
    zero=0,
    one=1,
)


@pytest.mark.parametrize(("action", "threads"), [("hang", 1), ("hang", 2), ("freeze", 2)])
def test_a_request_that_hangs_gets_504_and_its_neighbours_succeed(serve, tmp_path, action, threads):
    server = serve("--config", obedient_config(tmp_path, server={"thread": threads}, timeout_s=1))
    with good_traffic(server):
        assert "longer than the timeout_s" in ask(server, do=action).error(504, "DEADLINE_EXCEEDED")
        wait_until(lambda: server.metric("worker_restarts_total"))
    wait_until(lambda: len(server.workers()) == 1)


def test_a_request_is_not_blamed_for_a_neighbour_that_holds_the_interpreter(serve, background, tmp_path):
    server = serve("--config", obedient_config(tmp_path, timeout_s=1))
    started, gate = tmp_path / "started", tmp_path / "gate"
    innocent = background(ask, server, started=str(started), wait_for=str(gate))
    wait_until(lambda: runs(started))
    hog = background(ask, server, do="freeze", seconds=1.6, started=str(started))
    wait_until(lambda: len(runs(started)) > 2)
    gate.touch()
    assert_right(innocent.result())
    assert hog.result().error(504)


def test_timeout_s_does_not_count_waiting_or_a_bundles_other_requests(serve, tmp_path):
    server = serve("--no-proxy", "--config", obedient_config(tmp_path, server={"thread": 1}, timeout_s=1))
    feed = {"x": random(1, 13)}

    async def call():
        async with AsyncClient(server.grpc) as client:
            # Quick requests first, so that the slow ones are bundled.
            for _ in range(5):
                await client.predict(feed)
            slow = {"do": "nap", "seconds": 0.3}
            return await asyncio.gather(*(client.predict(feed, parameters=slow) for _ in range(5)))

    assert len(asyncio.run(call())) == 5


def test_a_running_model_is_stopped_without_a_restart(serve, tmp_path):
    file = save(COUNTER, tmp_path / "counter.onnx")
    server = serve("--model", file, "--model", file, "--name", "a", "--name", "b", "--thread", 1, "--timeout-s", 1)
    assert "timeout_s" in server.predict("a", {"n": 10**12}).error(504)
    assert "timeout passed" in server.predict("b", {"n": 10**12}, headers={"X-Request-Timeout": "0.2"}).error(504)
    assert [server.predict(model, {"n": 5}).result for model in "ab"] == [{"total": 5}] * 2
    assert server.metric("worker_restarts_total") == 0
    assert server.metric("requests_total", code="DEADLINE_EXCEEDED") == 2


def test_queued_work_is_dropped_when_its_caller_gives_up(serve, background, tmp_path):
    server = serve("--config", obedient_config(tmp_path, server={"thread": 1}))
    started, gate = tmp_path / "started", tmp_path / "gate"
    holder = background(ask, server, started=str(started), wait_for=str(gate))
    wait_until(lambda: runs(started))
    feed, noted = {"x": random(1, 13).tolist()}, {"started": str(started)}

    assert ask(server, headers={"X-Request-Timeout": "0.1"}, **noted).error(504)
    with server.client() as client, pytest.raises(DeadlineExceeded):
        client.predict(feed, parameters=noted, timeout_s=0.1)
    wait_until(lambda: not server.metric("queue_depth"))
    body = json.dumps({"feed": feed, "parameters": noted}).encode()
    with server.begin_upload("house", len(body), body):
        wait_until(lambda: server.metric("queue_depth"))
    wait_until(lambda: not server.metric("queue_depth"))

    gate.touch()
    assert_right(holder.result())
    assert_right(ask(server))
    assert len(runs(started)) == 1
    assert server.metric("requests_total", code="CANCELLED") == 1
    assert "expected a number of seconds" in ask(server, headers={"X-Request-Timeout": "soon"}).error(400)

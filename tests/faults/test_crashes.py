"""Processes that die."""

import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.servers import wait_until
from tests.support.traffic import ask, assert_right, good_traffic, obedient_config, runs


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_no_request_is_lost_when_workers_are_killed_under_load(serve, tmp_path):
    server = serve("--config", obedient_config(tmp_path))
    with good_traffic(server) as traffic:
        for _ in range(3):
            server.workers()[0].kill()
            traffic.flow()
    assert server.metric("worker_restarts_total") == 3


def test_a_request_that_crashes_its_worker_fails_alone(serve, tmp_path):
    server = serve("--config", obedient_config(tmp_path))
    with good_traffic(server):
        for _ in range(2):
            message = ask(server, do="crash", started=str(tmp_path / "started")).error(500, "INTERNAL")
            assert "running it alone, the worker was killed by SIGSEGV" in message
    assert len(runs(tmp_path / "started")) == 4
    assert server.get("/health/ready").status == 200


@pytest.mark.parametrize(("op", "status", "count"), [("Obey", 200, 2), ("ObeyOnce", 500, 1)])
def test_a_request_runs_again_only_if_its_ops_are_idempotent(serve, background, tmp_path, op, status, count):
    server = serve("--config", obedient_config(tmp_path, op, {"thread": 1}))
    started, gate = tmp_path / "started", tmp_path / "gate"
    running = background(ask, server, started=str(started), wait_for=str(gate))
    wait_until(lambda: runs(started))
    waiting = background(ask, server, 1)
    wait_until(lambda: server.metric("queue_depth"))
    [worker] = server.workers()
    worker.kill()
    wait_until(lambda: is_gone(worker))
    gate.touch()
    assert_right(waiting.result(), 1)
    assert (running.result().status, len(runs(started))) == (status, count)
    assert (b"not run again, since one of its ops is not idempotent" in running.result().body) == (op == "ObeyOnce")


def test_a_worker_that_cannot_stay_up_backs_off_and_the_model_recovers(serve, tmp_path):
    server = serve("--config", obedient_config(tmp_path, "Fragile"))
    (tmp_path / "doom").touch()
    server.workers()[0].kill()
    wait_until(lambda: server.log.count("starting another worker") >= 4)
    cause = "it cannot stay up: its worker exited with status 7"
    assert cause in server.get("/health/ready").error(503)
    assert cause in ask(server).error(503, "UNAVAILABLE")
    status = server.statuses()["house", "1"]
    assert (status.state, status.error) == ("failed", cause)
    delays = [float(delay) for delay in re.findall(r"starting another worker in (\S+) s", server.log)]
    assert delays == sorted(set(delays))

    (tmp_path / "doom").unlink()
    wait_until(lambda: server.get("/health/ready").status == 200)
    assert_right(ask(server))


def test_callers_are_answered_when_a_new_worker_never_loads(serve, tmp_path):
    server = serve("--config", obedient_config(tmp_path, "Fragile", max_queue_wait_s=1))
    (tmp_path / "stall").touch()
    server.workers()[0].kill()
    assert ask(server).error(503)
    wait_until(lambda: b"a new worker did not load" in server.get("/health/ready").body)


@pytest.mark.parametrize("count", [1, 2])
def test_the_port_stays_open_while_a_proxy_process_is_replaced(serve, tmp_path, count):
    server = serve("--config", obedient_config(tmp_path), "--proxy-processes", count)
    for _ in range(2):
        victim, *others = server.children("opserve_proxy")
        victim.kill()
        wait_until(lambda victim=victim: is_gone(victim))
        for seed in range(20):
            assert_right(ask(server, seed), seed)
        assert not any(map(is_gone, others))
        wait_until(lambda: len(server.children("opserve_proxy")) == count)
    assert server.metric("proxy_restarts_total") == 2


def test_nothing_outlives_a_server_that_is_killed(serve, tmp_path):
    shared_before = set(Path("/dev/shm").iterdir())
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    server = serve("--config", obedient_config(tmp_path), env={"TMPDIR": str(scratch)})
    assert server.predict("house", {"x": [[0] * 13] * 5000}, parameters={"do": "spawn"}).status == 200
    children, [left_behind] = server.children(), scratch.iterdir()
    assert server.children("sleep 600")
    server.process.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, children)))
    assert set(Path("/dev/shm").iterdir()) <= shared_before

    successor = serve("--no-proxy", "--model", "builtin:example", env={"TMPDIR": str(scratch)})
    assert not left_behind.exists()
    successor.stop()
    assert not list(scratch.iterdir())

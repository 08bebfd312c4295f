"""Metrics, logs and timings."""

import json

from tests.support.models import random
from tests.support.servers import wait_until
from tests.support.traffic import ask, obedient_config


def test_metrics_count_each_request_once_under_bounded_labels(serve, launch, tmp_path):
    server = serve("--config", obedient_config(tmp_path))
    for action in ("nothing", "nothing", "refuse", "fail"):
        ask(server, do=action)
    server.post("house", "not json")
    server.predict("house", {"x": [1]})
    for number in range(20):
        server.predict(f"stranger{number}", {"x": [1]})
        server.predict("house", {"x": [0] * 13}, version=f"stranger{number}")
    wait_until(lambda: server.metric("requests_total") == 46)

    codes = {"OK": 2, "INVALID_ARGUMENT": 3, "INTERNAL": 1, "NOT_FOUND": 20}
    assert {code: server.metric("requests_total", model="house", version="1", code=code) for code in codes} == codes
    assert server.metric("requests_total", model="", code="NOT_FOUND") == 20
    assert b"stranger" not in server.get("/metrics").body
    assert server.metric("request_seconds_count") == server.metric("queue_seconds_count") == 4
    assert server.metric("step_seconds_bucket", step="infer", le="+Inf") == 4
    assert server.metric("worker_memory_bytes") > 10**7

    other = serve("--no-proxy", "--model", "builtin:example")
    proxy = launch("proxy", "--port", 0, "--upstream", f"{server.grpc},{other.grpc}").ready()
    assert proxy.metric("requests_total", upstream=server.grpc) == 46
    assert proxy.metric("ready", upstream=other.grpc, model="example") == 1


def test_json_logs_follow_a_request_from_the_proxy_to_the_worker(serve, tmp_path):
    server = serve("--config", obedient_config(tmp_path), "--log-format", "json", "--log-level", "debug")
    ask(server, headers={"X-Request-Id": "mine"}, do="fail")
    wait_until(lambda: server.log.count('"mine"') == 4)
    banner = ("opserve is ready", "Try it:", "  ")
    events = [json.loads(line) for line in server.log.splitlines() if not line.startswith(banner)]
    mine = [event for event in events if event.get("request_id") == "mine"]
    assert {event["process"] for event in mine} == {"proxy", "server", "worker house"}
    assert any("FileNotFoundError" in event.get("traceback", "") for event in mine)


def test_a_callers_text_cannot_forge_a_log_line(serve, tmp_path):
    server = serve("--config", obedient_config(tmp_path), "--log-level", "debug")
    server.get("/a%0Aforged%1B/metadata")
    ask(server, do="x\nforged")
    assert "/a\\nforged\\x1b/metadata" in server.log
    assert not [line for line in server.log.splitlines() if line.startswith(("forged", "Traceback"))]
    assert "\n    Traceback (most recent call last):\n      File " in server.log


def test_an_ops_own_logging_is_shown_at_the_chosen_level(zoo):
    assert zoo.predict("obey", {"x": random(1, 13)}, parameters={"do": "log"}).status == 200
    assert "INFO worker obey: from the root logger" in zoo.log
    assert "INFO worker obey: from its own logger" in zoo.log
    assert "in detail" not in zoo.log


def test_a_caller_can_ask_for_its_own_timings(zoo):
    feed, steps = {"x": random(1, 13)}, ["queue", "reader", "infer", "Obey", "response"]
    timings = zoo.predict("obey", feed, parameters={"do": "nap", "seconds": 0.05}, timings=True).json["timings_ms"]
    assert list(timings) == steps
    assert timings["Obey"] >= 50
    assert "timings_ms" not in zoo.predict("obey", feed).json
    with zoo.client("obey") as client:
        assert list(client.predict(feed, timings=True).timings_ms) == steps
        assert client.predict(feed).timings_ms == {}

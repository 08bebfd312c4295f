"""Variants, the choice among endpoints, retries and hedging, against three real servers."""

import asyncio
import collections
import contextlib
import random as stdlib_random
import signal

import grpc
import numpy as np
import pytest

import opserve_client as opserve
from opserve_client.balancing import Pace, shares
from opserve_protos.v1.inference_pb2 import MetricsRequest
from opserve_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.models import assert_same, direct, house, random, save
from tests.support.servers import Server, free_port, wait_until, write_config
from tests.support.traffic import Traffic, runs

pytestmark = pytest.mark.slow

X = random(1, 13)
HOUSES = [house(seed) for seed in range(3)]
OPS = """
import pathlib, time
from sample_ops import Obey

class Lag(Obey):
    def run(self, inputs, ctx):
        if pathlib.Path("slow").exists():
            time.sleep(0.1)
        return super().run(inputs, ctx)
"""
CLIENT_CONFIG = """
feed_var { name: "x" alias_name: "x" is_lod_tensor: false feed_type: 1 shape: 13 }
fetch_var { name: "fc_0.tmp_1" alias_name: "z" is_lod_tensor: false fetch_type: 1 shape: 1 }
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Each has other weights, so an answer shows who gave it. The first two also have a model that runs once."""
    with contextlib.ExitStack() as started:
        three = []
        for seed in range(3):
            folder = tmp_path_factory.mktemp("server")
            (folder / "lag.py").write_text(OPS)
            source = str(save(HOUSES[seed], folder / "house.onnx"))
            ops = {"house": "lag:Lag"} | ({"once": "sample_ops:ObeyOnce"} if seed < 2 else {})
            models = {name: {"source": source, "pipeline": [{"op": "infer"}, {"op": op}]} for name, op in ops.items()}
            config = write_config(folder, models, no_proxy=True, grpc_port=0, thread=2)
            three.append(server := Server("serve", "--config", config, cwd=folder))
            server.folder = folder
            started.callback(server.stop)
        yield [server.ready() for server in three]


@pytest.fixture
def pair(servers):
    return [server.grpc for server in servers[:2]]


def who(result, x=X):
    """The number of the server whose right answer this is."""
    (seed,) = (seed for seed in range(3) if np.allclose(result["y"], direct(HOUSES[seed], {"x": x})["y"], atol=1e-5))
    return seed


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def paced(latency_s, *open_since):
    pace = Pace()
    if latency_s:
        pace.begin(0)
        pace.end(0, latency_s, answered=True)
    for began_at in open_since:
        pace.begin(began_at)
    return pace


@pytest.mark.parametrize(
    ("other", "share"),
    [
        (paced(1), 1),
        (paced(None), 1),
        (paced(2), 1 / 4),
        (paced(50), 0.02),
        (paced(1, 100, 100, 100), 1 / 4),
        (paced(1, 90), 1 / 20),
    ],
    ids=["equal", "untried", "slower", "never-zero", "busy", "overdue"],
)
def test_a_servers_share_beside_an_idle_one_that_takes_a_second(other, share):
    assert shares([paced(1), other], now=100) == pytest.approx([1, share])


def test_a_quick_failure_does_not_make_a_server_look_fast():
    pace = paced(1)
    pace.begin(5)
    pace.end(5, 5.001, answered=False)
    assert (pace.latency_s, pace.open_calls) == (1, (0, 0))


def test_a_slow_server_gets_few_calls_until_it_recovers(servers, pair):
    slow = servers[1].folder / "slow"
    with opserve.Client(pair, "house") as client:
        slow.touch()
        try:
            counts = collections.Counter(who(client.predict({"x": X})) for _ in range(200))
        finally:
            slow.unlink()
        assert 0 < counts[1] < 40
        wait_until(lambda: sum(who(client.predict({"x": X})) for _ in range(20)) >= 5)


def test_variants_share_calls_by_weight_and_say_which_answered(servers):
    stdlib_random.seed(11)
    with opserve.Client(model="house") as client:
        for server, tag, weight in zip(servers, "abc", (75, "25", 0), strict=True):
            client.add_variant(tag, [server.grpc], weight)
        client.connect()
        answers = [client.predict({"x": X}, need_variant_tag=True) for _ in range(200)]
    counts = collections.Counter((tag, who(result)) for result, tag in answers)
    assert counts.keys() == {("a", 0), ("b", 1)}
    assert 25 < counts["b", 1] < 75


def test_a_script_for_paddles_client_runs(servers, tmp_path):
    (tmp_path / "serving_client_conf.prototxt").write_text("\ufeff" + CLIENT_CONFIG, newline="\r\n")
    client = opserve.Client(model="house")
    client.load_client_config(str(tmp_path))
    client.set_rpc_timeout_ms(1_000_000)
    client.connect([servers[0].grpc])
    assert (client.get_feed_names(), client.get_fetch_names()) == (["x"], ["z"])
    assert_same(client.predict(feed={"x": X}, batch=True), {"z": direct(house(), {"x": X})["z"]})
    request_id, _, left_s = client.predict({"x": X}, "report", log_id=42, parameters={"do": "report"})["report"]
    assert request_id == "42"
    assert 900 < float(left_s) < 1100
    client.release()


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda client: client.connect(), "at least one endpoint"),
        (lambda client: client.add_variant("a", "127.0.0.1:1", -1), "has weight -1"),
        (lambda client: client.set_rpc_timeout_ms(0), "expected more than 0"),
        (lambda client: client.load_client_config(__file__), "is not a serving_client_conf.prototxt"),
        (lambda _: opserve.Client(retries=-1), "retries is -1"),
        (lambda _: opserve.Client(hedge_after_ms=-1), "hedge_after_ms is -1"),
    ],
)
def test_a_bad_setting_is_refused_at_once(misuse, cause):
    with pytest.raises(ValueError, match=cause):
        misuse(opserve.Client())


@pytest.mark.parametrize(("retries", "calls_that_fail"), [(0, {1, 2, 3}), (1, {0, 1}), (None, {0})])
def test_retries_bound_the_endpoints_that_one_call_tries(servers, retries, calls_that_fail):
    """A dead endpoint goes to the back of the line, so it costs a call only the first time."""
    endpoints, failed = [*(f"127.0.0.1:{free_port()}" for _ in range(3)), servers[0].grpc], set()
    for _ in range(20):
        with opserve.Client(endpoints, "house", retries=retries) as client:
            for failures in range(4):
                with contextlib.suppress(opserve.Unavailable):
                    assert who(client.predict({"x": X})) == 0
                    failed.add(failures)
                    break
    assert failed - {0} <= calls_that_fail
    assert (failed != {0}) == (retries is not None)


def test_hedging_hides_a_frozen_server_from_both_clients(servers, pair):
    async def call():
        async with opserve.AsyncClient(pair, "house", hedge_after_ms=10, timeout_s=60) as client:
            return [await client.predict({"x": X}) for _ in range(20)]

    with opserve.Client(pair, "house", hedge_after_ms=10, timeout_s=60) as client:
        wait_until(lambda: who(client.predict({"x": X})) == 1)
        with frozen(servers[1]):
            assert {who(client.predict({"x": X})) for _ in range(20)} == {0}
            assert set(map(who, asyncio.run(call()))) == {0}
            with pytest.raises(opserve.InvalidArgument, match="unknown output"):
                client.predict({"x": X}, "nothing")


@pytest.mark.parametrize(("model", "copies"), [("house", 2), ("once", 1)])
def test_only_an_idempotent_model_is_hedged(pair, tmp_path, background, model, copies):
    started, gate = tmp_path / "started", tmp_path / "gate"
    parameters = {"started": str(started), "wait_for": str(gate), "do": "nap", "seconds": 0.2}
    with opserve.Client(pair, model, hedge_after_ms=0) as client:
        answer = background(lambda: client.predict({"x": X}, parameters=parameters))
        wait_until(lambda: len(runs(started)) >= copies)
        gate.touch()
        assert who(answer.result()) in (0, 1)
    assert len(runs(started)) == copies


def cancelled_calls(server):
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        text = InferenceStub(channel).GetMetrics(MetricsRequest()).text
    return sum(float(line.split()[-1]) for line in text.splitlines() if 'code="CANCELLED"' in line)


def test_the_slower_of_two_hedged_calls_is_cancelled(servers, pair, background):
    """Each server looks for the files in its own folder."""
    parameters = {"started": "started", "wait_for": "gate"}
    started, gates = ([server.folder / name for server in servers[:2]] for name in ("started", "gate"))
    before = cancelled_calls(servers[1])
    with opserve.Client(pair, "house", hedge_after_ms=0) as client:
        answer = background(lambda: client.predict({"x": X}, parameters=parameters))
        wait_until(lambda: all(map(runs, started)))
        try:
            gates[0].touch()
            assert who(answer.result()) == 0
            wait_until(lambda: cancelled_calls(servers[1]) > before, 20)
        finally:
            gates[1].touch()


def test_killing_one_of_three_servers_under_load_fails_no_call(servers, launch):
    """Last in this file, since the third server does not come back."""
    endpoints, answered_by = [server.grpc for server in servers], collections.defaultdict(set)
    proxy = launch("proxy", "--port", 0, "--upstream", ",".join(endpoints)).ready()
    plain, hedged = opserve.Client(endpoints, "house"), opserve.Client(endpoints, "house", hedge_after_ms=15)

    def call(seed):
        x, slowly, way = random(1, 13, seed=seed), {"do": "nap", "seconds": 0.02}, seed % 3
        if way:
            result = (plain, hedged)[way - 1].predict({"x": x}, parameters=slowly)
        else:
            result = proxy.predict("house", {"x": x}, parameters=slowly).result
        answered_by[way].add(who(result, x))

    with plain, hedged, Traffic(call, callers=12) as traffic:
        wait_until(lambda: traffic.flow() or [answered_by[way] for way in range(3)] == [{0, 1, 2}] * 3)
        servers[2].process.kill()
        servers[2].process.wait()
        for _ in range(4):
            traffic.flow()

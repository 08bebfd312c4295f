"""Ops that yield their results in parts."""

import asyncio

import grpc
import numpy as np
import pytest

from opserve_client import AsyncClient, DeadlineExceeded, Internal, InvalidArgument
from opserve_protos.v1.inference_pb2 import MetricsRequest
from opserve_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.servers import FREE_PORTS, Server, wait_until, write_config

pytestmark = pytest.mark.slow

FEED = {"x": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    reader = {"op": "reader", "inputs": {"x": {"dtype": "int64"}}}
    counting = {"pipeline": [reader, {"op": "sample_ops:Count"}, {"op": "sample_ops:Double"}], "timeout_s": 3}
    config = write_config(
        tmp_path_factory.mktemp("streams"),
        {"count": counting, "plain": {"pipeline": [reader, {"op": "sample_ops:Echo"}]}},
    )
    server = Server("serve", *FREE_PORTS, "--no-proxy", "--config", config)
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture
def count(server):
    with server.client("count") as client:
        yield lambda **told: (int(part["n"][0]) for part in client.stream(FEED, "n", parameters=told))


def test_a_part_arrives_before_the_next_is_made_and_later_steps_run_on_each(count, tmp_path):
    parts = count(to=3, at=1, wait_for=str(tmp_path / "go"))
    assert next(parts) == 0
    (tmp_path / "go").touch()
    assert list(parts) == [2, 4]


def test_an_ops_own_metrics_are_current_during_its_stream(server, count, tmp_path):
    def counted():
        with grpc.insecure_channel(server.grpc) as channel:
            text = InferenceStub(channel).GetMetrics(MetricsRequest()).text
        return float(text.partition('opserve_op_parts_total{model="count",step="Count",version="1"}')[2].split()[0])

    before = counted()
    parts = count(to=3, at=2, wait_for=str(tmp_path / "go"))
    assert [next(parts), next(parts), counted()] == [0, 2, before + 2]
    (tmp_path / "go").touch()
    assert [*parts, counted()] == [4, before + 3]


def test_callers_and_models_that_do_not_stream_get_and_give_one_result(server):
    with server.client("count") as counting, server.client("plain") as plain:
        assert counting.predict(FEED, "n", parameters={"to": 3})["n"].tolist() == [0, 2, 4]
        assert [part["out_x"] for part in plain.stream(FEED)] == [1]
        assert (counting.metadata().streams, plain.metadata().streams) == (True, False)


def test_async_callers_each_get_their_own_parts(server):
    async def main():
        async with AsyncClient(server.grpc, "count") as client:

            async def collect(to):
                return [int(part["n"][0]) async for part in client.stream(FEED, "n", parameters={"to": to})]

            return await asyncio.gather(*map(collect, range(8)))

    assert asyncio.run(main()) == [list(range(0, 2 * to, 2)) for to in range(8)]


@pytest.mark.parametrize("streams", [False, True])
def test_tasks_that_share_an_array_each_send_what_they_put_in_it(server, streams):
    shared = np.zeros(1, np.int64)

    async def main():
        async with AsyncClient(server.grpc, "plain") as client:
            await client.predict(FEED)

            async def echo(value):
                shared[:] = value
                feed = {"x": shared}
                [part] = [part async for part in client.stream(feed)] if streams else [await client.predict(feed)]
                return [array.item() for array in part.values()]

            return await asyncio.gather(*map(echo, range(4)))

    assert asyncio.run(main()) == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("do", "kind", "cause"),
    [("refuse", InvalidArgument, "must be a house"), ("crash", Internal, "SIGSEGV after the stream had begun")],
)
def test_a_stream_that_fails_gives_its_parts_once_and_then_the_cause(count, do, kind, cause):
    parts = count(to=5, at=2, do=do)
    assert [next(parts), next(parts)] == [0, 2]
    with pytest.raises(kind, match=cause):
        next(parts)
    assert list(count(to=2)) == [0, 2]


def test_timeout_s_bounds_each_part_and_not_the_whole(count, background, tmp_path):
    slow = background(list, count(to=8, do="nap", seconds=0.5))
    stalled = count(to=3, at=1, wait_for=str(tmp_path / "go"))
    assert next(stalled) == 0
    with pytest.raises(DeadlineExceeded, match="timeout_s"):
        next(stalled)
    (tmp_path / "go").touch()
    assert slow.result() == list(range(0, 16, 2))


def test_a_caller_that_leaves_closes_the_generator(count, tmp_path):
    parts = count(to=10**9, closed=str(tmp_path / "closed"))
    assert next(parts) == 0
    parts.close()
    wait_until((tmp_path / "closed").exists)


def test_an_op_waits_for_its_caller_to_read(count, tmp_path):
    closed = tmp_path / "closed"
    assert list(count(to=40, size=2**17)) == list(range(0, 80, 2))
    unread = count(to=1000, size=2**17, closed=str(closed))
    next(unread)
    assert int(wait_until(lambda: closed.exists() and closed.read_text())) < 100

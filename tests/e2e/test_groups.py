"""Small requests that arrive together travel as one, and each still gets what it would have got alone."""

import asyncio
import json

import aiohttp
import grpc
import numpy as np
import pytest

from opserve_client import AsyncClient, InvalidArgument
from opserve_protos.errors import SendAlone
from opserve_protos.messages import Request
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.models import assert_same, direct, house, random

CALLERS = 24


def post_together(server, model, bodies):
    """The status, request id and JSON of each reply. Three rounds open the connections and warm the proxy."""

    async def post(session, number, body):
        url, headers = f"http://{server.http}/{model}/prediction", {"X-Request-Id": f"id-{number}"}
        async with session.post(
            url, data=body if isinstance(body, str) else json.dumps(body), headers=headers
        ) as reply:
            return reply.status, reply.headers["X-Request-Id"], await reply.json()

    async def run():
        async with aiohttp.ClientSession() as session:
            return [await asyncio.gather(*(post(session, *item) for item in enumerate(bodies))) for _ in range(3)][-1]

    return asyncio.run(run())


def predict_together(server, model, calls):
    async def run():
        async with AsyncClient(server.grpc, model) as client:
            await client.metadata()
            return await asyncio.gather(*(client.predict(**call) for call in calls), return_exceptions=True)

    return asyncio.run(run())


def counts(server, model):
    metrics = server.get("/metrics")
    return np.array([metrics.metric("requests_total", model=model, code=code) for code in ("OK", "INVALID_ARGUMENT")])


@pytest.mark.parametrize("shape", [lambda x: {"x": x[0]}, lambda x: {"x": x}, lambda x: [{"x": row} for row in x]])
def test_each_caller_gets_its_own_rows_and_id_and_is_counted_once(zoo, shape):
    feeds, before = [shape(random(2, 13, seed=seed).tolist()) for seed in range(CALLERS)], counts(zoo, "house")
    for seed, (status, request_id, reply) in enumerate(post_together(zoo, "house", [{"feed": feed} for feed in feeds])):
        assert (status, request_id) == (200, f"id-{seed}")
        rows = len(reply["result"]["y"])
        assert rows == (1 if feeds[seed] == {"x": random(2, 13, seed=seed)[0].tolist()} else 2)
        assert_same(reply["result"], direct(house(), {"x": random(2, 13, seed=seed)[:rows]}))
    assert (counts(zoo, "house") - before).tolist() == [3 * CALLERS, 0]


def test_unusual_and_bad_members_get_what_they_would_alone(zoo):
    good = {"feed": {"x": random(13).tolist()}}
    odd = [
        "{",
        {"feed": {"x": [1, 2]}},
        {"feed": {"x": [True] * 13}},
        {"feed": {"x": ["NaN"] * 13}},
        {"feed": {"x": random(3, 13).tolist()}},
        good | {"fetch": ["z"]},
        good | {"fetch": ["nothing"]},
        good | {"version": 7},
    ]
    for unusual in odd:
        bodies = [good, unusual, good, good]
        for body, (status, request_id, reply) in zip(bodies, post_together(zoo, "house", bodies), strict=True):
            alone = zoo.post("house", body if isinstance(body, str) else json.dumps(body), {"X-Request-Id": request_id})
            assert status == alone.status
            if "NaN" in json.dumps(body) or status != 200:
                assert reply == alone.json
            else:
                assert_same(reply["result"], {name: np.float32(rows) for name, rows in alone.result.items()})


def test_calls_of_an_async_client_share_one_run(zoo):
    def runs():
        stats = zoo.get("/v2/models/house/stats").json["model_stats"][0]
        return stats["execution_count"]

    before, xs = runs(), [random(1, 13, seed=seed) for seed in range(CALLERS)]
    results = predict_together(zoo, "house", [{"feed": {"x": x}, "log_id": n + 1} for n, x in enumerate(xs)])
    for number, (x, result) in enumerate(zip(xs, results, strict=True)):
        assert_same(result, direct(house(), {"x": x}))
        assert (result.request_id, result.version) == (str(number + 1), "1")
    assert runs() - before == 1


def test_a_member_that_fails_inside_the_model_fails_alone_and_is_counted_once(zoo):
    def waits():
        return zoo.get("/metrics").metric("queue_seconds_count", model="quotient")

    before, waits_before = counts(zoo, "quotient"), waits()
    results = predict_together(zoo, "quotient", [{"feed": {"n": [n]}, "log_id": n + 1} for n in range(6)])
    assert isinstance(results[0], InvalidArgument)
    assert results[0].request_id == "1"
    assert [result["y"].item() for result in results[1:]] == [60 // n for n in range(1, 6)]
    assert (counts(zoo, "quotient") - before).tolist() == [5, 1]
    assert waits() - waits_before == 6


def test_a_ragged_list_among_arrays_fails_alone(zoo):
    x = random(2, 13)
    good, bad = predict_together(zoo, "house", [{"feed": {"x": x}}, {"feed": {"x": [[1, 2], [3]]}}])
    assert_same(good, direct(house(), {"x": x}))
    assert isinstance(bad, InvalidArgument)


def test_a_model_that_mixes_rows_takes_no_group(zoo):
    request = Request("fixed_mixing", inputs={"x": random(2, 3)}, member_ids=["a", "b"])
    with (
        grpc.insecure_channel(zoo.grpc, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        InferenceStub(channel).Predict(pb.PredictRequest.FromString(b"".join(request.to_wire())))
    assert dict(refusal.value.trailing_metadata())["opserve-reason"] == SendAlone.reason

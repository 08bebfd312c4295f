"""Batching, through a real server. `tests/server/test_batching.py` has the cases one by one."""

import asyncio

import numpy as np
import pytest

from opserve_client import AsyncClient, InvalidArgument
from tests.support.models import assert_same, build, direct, embedding, random, save
from tests.support.servers import wait_until


def call_together(server, model, feeds, fetch=None):
    async def call():
        async with AsyncClient(server.grpc, model) as client:
            return await asyncio.gather(*(client.predict(feed, fetch) for feed in feeds), return_exceptions=True)

    return asyncio.run(call())


@pytest.mark.parametrize(
    ("model", "merges", "why"),
    [
        ("house", True, "grouped by shape, never padded"),
        ("text", True, "padded under the mask"),
        ("fixed_mixing", False, "the Softmax node"),
        ("scalar", False, "no input has a batch axis"),
    ],
)
def test_metadata_says_whether_callers_are_merged_and_why(zoo, model, merges, why):
    metadata = zoo.get(f"/{model}/metadata").json
    assert metadata["merges_callers"] is merges
    assert why in metadata["batching"]


def test_texts_that_share_bundles_get_their_own_answers(zoo):
    rows = ["abcdefghijklm"[start : start + length] for start in range(6) for length in range(8)] * 4
    results = call_together(zoo, "text", [{"words": " ".join(row)} for row in rows], "pooled_output")
    for row, result in zip(rows, results, strict=True):
        assert_same(result, {"pooled_output": [embedding(row)]})
    assert zoo.metric("bundle_requests_sum", model="text") > zoo.metric("bundle_requests_count", model="text")


def test_max_wait_ms_gathers_a_full_batch_and_one_bad_request_in_it_fails_alone(serve, background, tmp_path):
    # Large enough that its two sessions share packed weights.
    model = build(
        "(int64[N, 1] i) => (float[N, 1, 1100] y) { j = Add(i, i)  x = Gather(table, j)  y = MatMul(x, w) }",
        table=random(100, 1000) / 30,
        w=random(1000, 1100),
    )
    flags = ("--max-wait-ms", 60_000, "--max-batch-size", 32, "--thread", 2)
    server = serve("--model", save(model, tmp_path / "lookup.onnx"), *flags)
    bad = background(call_together, server, "lookup", [{"i": 60}])
    wait_until(lambda: server.metric("queue_depth"))
    feeds = [{"i": np.array([[number]])} for number in range(31)]
    for feed, result in zip(feeds, call_together(server, "lookup", feeds), strict=True):
        assert_same(result, direct(model, feed))
    assert isinstance(bad.result()[0], InvalidArgument)
    assert server.metric("bundle_requests_count") == 1
    # A request that fills a batch by itself waits for nothing.
    assert server.predict("lookup", {"i": [[1]] * 32}, headers={"X-Request-Timeout": "10"}).status == 200
    assert "packed model cannot be saved" not in server.log

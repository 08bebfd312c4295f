import asyncio
import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

import opserve_client as opserve
from opserve_client.feed import feed_to_tensors
from tests.support.models import assert_same, direct, random
from tests.support.servers import free_port
from tests.support.zoo import MODELS

X = random(3, 13)
EXPECTED = direct(MODELS["house"], {"x": X})


@pytest.fixture
def house(zoo):
    with zoo.client("house") as client:
        yield client


@pytest.mark.parametrize("feed", [{"x": X}, {"x": np.float64(X)}, {"x": list(X)}, [{"x": row} for row in X]])
def test_rows_can_be_given_in_any_form(house, feed):
    assert_same(house.predict(feed), EXPECTED)


def test_one_row_keeps_its_batch_axis_and_is_the_callers_own(house):
    result = house.predict(feed={"x": X[0]}, fetch=["y"])
    assert_same(result, {"y": EXPECTED["y"][:1]})
    assert result["y"].flags.writeable


def test_batch_insists_on_full_rank(house):
    assert_same(house.predict({"x": X}, batch=True), EXPECTED)
    with pytest.raises(opserve.InvalidArgument, match=r"has shape \[13\].*expects \[-1, 13\]"):
        house.predict({"x": X[0]}, batch=True)


def test_an_array_is_never_cast_with_loss(zoo):
    with zoo.client("echo") as client:
        for feed in ({"int64": np.array([1.9])}, {"uint8": np.array([256])}, {"float16": np.array([1e6])}):
            with pytest.raises(opserve.InvalidArgument, match=r"\[0\] is "):
                client.predict(feed)


@pytest.mark.parametrize(
    "arguments",
    [
        {"feed": {"x": np.ma.masked_greater(X, 0)}},
        {"feed": {"x": X}, "fetch": "\ud800"},
        {"feed": {"x": X}, "parameters": {"p": float("inf")}},
        {"feed": {"x": X}, "parameters": {"p": b"bytes"}},
    ],
)
def test_what_cannot_travel_unchanged_is_refused(house, arguments):
    with pytest.raises(opserve.InvalidArgument):
        house.predict(**arguments)


def test_failures_are_typed_and_carry_the_request_id(zoo):
    with zoo.client("nobody") as client, pytest.raises(opserve.NotFound, match="house"):
        client.predict({"x": X})
    with zoo.client("obey") as client, pytest.raises(opserve.Internal) as failure:
        client.predict({"x": X}, parameters={"do": "fail"})
    assert f"request_id={failure.value.request_id}" in zoo.log


def test_an_oversize_request_is_too_large(zoo):
    with zoo.client("wide") as client, pytest.raises(opserve.TooLarge, match="max_body_size"):
        client.predict({"x": np.zeros(2**24 + 1, np.float32)})


def test_metadata_and_status(house):
    assert house.metadata().inputs == {"x": opserve.TensorSpec("x", "float32", (-1, 13))}
    status = house.status()
    assert status.ready
    assert opserve.ModelStatus("house", "1", "ready", "", False, default=True) in status.models


def test_endpoints_may_come_later_and_a_dead_one_is_skipped(zoo):
    with opserve.Client(model="house") as client:
        with pytest.raises(opserve.Unavailable, match="no endpoint"):
            client.predict({"x": X})
        client.connect([f"127.0.0.1:{free_port()}", zoo.grpc])
        for _ in range(4):
            assert_same(client.predict({"x": X}), EXPECTED)
    with pytest.raises(opserve.Unavailable, match="closed"):
        client.predict({"x": X})


def test_a_server_that_is_down_or_an_http_port_is_unavailable(zoo):
    for endpoint in (f"127.0.0.1:{free_port()}", zoo.http):
        with opserve.Client(endpoint) as client, pytest.raises(opserve.Unavailable, match=endpoint):
            client.predict({"x": X})


def test_a_proxy_variable_does_not_capture_the_call(zoo, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    with zoo.client("house") as client:
        assert_same(client.predict({"x": X}), EXPECTED)


def test_a_timeout_reaches_the_op(zoo):
    with zoo.client("obey", timeout_s=1000) as client:
        left = client.predict({"x": X}, "report", parameters={"do": "report"})["report"][2]
    # gRPC rounds a timeout up.
    assert 900 < float(left) < 1100


def test_both_clients_time_out(zoo, tmp_path):
    options = {"parameters": {"wait_for": str(tmp_path / "gate")}, "timeout_s": 0.2}

    async def call():
        async with opserve.AsyncClient(zoo.grpc, "obey") as client:
            await client.predict({"x": X}, **options)

    try:
        with zoo.client("obey") as client, pytest.raises(opserve.DeadlineExceeded):
            client.predict({"x": X}, **options)
        with pytest.raises(opserve.DeadlineExceeded):
            asyncio.run(call())
    finally:
        (tmp_path / "gate").touch()


def test_the_async_client_runs_many_calls_at_once(zoo):
    feeds = [{"x": random(1, 13, seed=seed)} for seed in range(200)]

    async def call():
        async with opserve.AsyncClient(zoo.grpc, "house") as client:
            assert (await client.metadata()).name == "house"
            bad = client.predict(feeds[0], "nothing")
            return await asyncio.gather(bad, *map(client.predict, feeds), return_exceptions=True)

    refusal, *results = asyncio.run(call())
    assert isinstance(refusal, opserve.InvalidArgument)
    for feed, result in zip(feeds, results, strict=True):
        assert_same(result, direct(MODELS["house"], feed))


@pytest.mark.parametrize("hedge_after_ms", [None, 0])
@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, list, np.ma.array], ids=lambda form: form.__name__)
def test_the_async_client_sends_what_it_was_given_at_the_call(zoo, form, hedge_after_ms):
    """One buffer is refilled for each call before any has run. The dead endpoint makes some of them retry."""

    async def first(parts):
        async with contextlib.aclosing(parts):
            return await anext(parts)

    async def call():
        endpoints = [f"127.0.0.1:{free_port()}", zoo.grpc, zoo.grpc]
        async with opserve.AsyncClient(endpoints, "obey", hedge_after_ms=hedge_after_ms) as client:
            buffer, calls = form(np.zeros((1, 13), np.float32)), []
            feed, fetch, parameters = {"x": buffer}, ["y"], {}
            for row in X:
                buffer[0][:] = row.tolist()
                calls.append(client.predict(feed, fetch, parameters=parameters))
                calls.append(asyncio.create_task(client.predict([feed], fetch, parameters=parameters)))
                calls.append(first(client.stream(feed, fetch, parameters=parameters)))
            buffer[0][:] = [0] * 13
            feed["x"], fetch[0], parameters["do"] = None, "nothing", "fail"
            return await asyncio.gather(*calls)

    assert_same({"y": np.concatenate([each["y"] for each in asyncio.run(call())])}, {"y": EXPECTED["y"].repeat(3, 0)})


def test_a_blocking_stream_sends_what_it_was_given_before_its_first_part(house):
    rows = X.copy()
    parts = house.stream({"x": rows})
    rows[:] = 0
    [part] = parts
    assert_same(part, EXPECTED)


def test_a_flat_list_for_a_column_is_one_row_for_each_value():
    model = SimpleNamespace(name="m", inputs={"age": opserve.TensorSpec("age", "float32", (-1, 1))})
    assert feed_to_tensors({"age": [70, 30]}, model)["age"].tolist() == [[70], [30]]
    assert feed_to_tensors([{"age": [70, 30]}, {"age": 5}], model)["age"].tolist() == [[70], [30], [5]]
    with pytest.raises(opserve.InvalidArgument, match=r"has shape \[2\]"):
        feed_to_tensors({"age": [70, 30]}, model, full_rank=True)


def test_a_column_of_ids_is_rows_when_the_other_inputs_have_as_many():
    specs = [opserve.TensorSpec("age", "float32", (-1, 1)), opserve.TensorSpec("user", "int64", (-1, 1), id_limit=9)]
    model = SimpleNamespace(name="m", inputs={spec.name: spec for spec in specs})
    assert_same(feed_to_tensors({"age": [70, 30], "user": [4, 7]}, model), {"age": [[70], [30]], "user": [[4], [7]]})
    assert feed_to_tensors({"age": 70, "user": [4, 7]}, model)["user.lod"].tolist() == [0, 2]

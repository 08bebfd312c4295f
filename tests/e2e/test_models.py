"""Models as exporters really write them, by every route."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_client import AsyncClient, InvalidArgument
from opserve_protos.dtypes import TO_NUMPY
from tests.support.models import assert_same, direct, random
from tests.support.zoo import MODELS, NARROW_FLOATS, NUMERIC, ODD_INPUTS, classifier


@pytest.fixture(params=["http", "client", "async client"])
def predict(request, zoo):
    def by_http(model, feed):
        return zoo.predict(model, feed).result

    def by_client(model, feed):
        with zoo.client(model) as client:
            return client.predict(feed)

    async def by_async_client(model, feed):
        async with AsyncClient(zoo.grpc, model) as client:
            return await client.predict(feed)

    routes = {"http": by_http, "client": by_client}
    return routes.get(request.param, lambda *arguments: asyncio.run(by_async_client(*arguments)))


@pytest.mark.parametrize(
    ("model", "feed"),
    [
        ("scalar", {"x": np.array(2, np.float32), "v": np.array([1, 2, 3])}),
        ("any_rank", {"x": np.array(2, np.float32)}),
        ("any_rank", {"x": random(2, 1, 3)}),
        ("fixed", {"x": random(4, 13)}),
        ("fixed_mixing", {"x": random(2, 3)}),
        ("optional", {"x": random(3, 2)}),
        ("optional", {"x": random(3, 2), "shift": random(2), "extra": random(3, 2)}),
        ("sequence", {"x": list(random(3, 2))}),
        ("org/odd", {name: random(2, 2, seed=seed) for seed, name in enumerate(ODD_INPUTS)}),
        ("detector", {"scores": np.float32([[0.1, 0.9, 0.7]])}),
        ("wide", {"x": random(5, 2**18)}),
        (
            "types",
            {dtype: np.array([[0, 1], [1, 100]]).astype(dtype) for dtype in NUMERIC}
            | {"string": np.array([["", "你好"], ["a\0b", "longer than the rest"]], object)},
        ),
    ],
)
def test_a_model_with_no_configuration_gives_the_runtimes_answer(predict, model, feed):
    assert_same(predict(model, feed), direct(MODELS[model], feed))


def test_types_that_numpy_lacks_cross_a_model(predict):
    values = [[0.5, -3.0, 96.0]]
    result = predict("narrow", dict.fromkeys(NARROW_FLOATS, values))
    assert {name: np.float32(array).tolist() for name, array in result.items()} == {
        f"out_{dtype}": values for dtype in NARROW_FLOATS
    }


def test_complex_numbers_travel_by_grpc_and_json_says_so(zoo):
    with zoo.client("echo") as client:
        result = client.predict({"complex64": [1 + 2j]})["out_complex64"]
    assert (result.dtype, result.tolist()) == (TO_NUMPY["complex64"], [1 + 2j])
    assert "use gRPC" in zoo.predict("echo", {"complex64": [1]}).error(501, "UNIMPLEMENTED")


@pytest.mark.parametrize("rows", [1, 3, 9])
def test_a_fixed_batch_size_is_met_by_looping_and_filling(predict, rows):
    x = random(rows, 13)
    assert_same(predict("fixed", {"x": x}), direct(MODELS["house"], {"x": x}))


def test_a_fixed_batch_is_not_filled_when_rows_mix(zoo):
    assert "expects [2, 3]" in zoo.predict("fixed_mixing", {"x": [1, 2, 3]}).error(400)


def test_a_scikit_learn_classifier_gives_labels_and_probabilities(predict):
    x, fitted = random(5, 4, seed=9), classifier()
    expected = {
        "output_label": fitted.predict(x),
        "output_probability": fitted.predict_proba(x),
        "output_probability.keys": fitted.classes_,
    }
    assert_same(predict("zipmap", {"X": x}), expected)


def test_aliases_replace_a_models_names(predict):
    result = predict("aliased", {"a": [5, 7], "b": [1, 2]})
    assert_same(result, {"head/scale_0.tmp_1": [[6.0, 9.0]], "difference": [[4.0, 5.0]]})


def test_external_weights_load_from_another_folder(predict):
    x = random(2, 13)
    assert_same(predict("external", {"x": x}), direct(MODELS["house"], {"x": x}))


def test_a_detector_that_finds_nothing_gives_an_empty_result(predict):
    assert len(predict("detector", {"scores": [0.1, 0.2]})["found"]) == 0


def test_the_same_input_gives_the_same_answer_1000_times(zoo):
    x = random(1, 13)
    with zoo.client("house") as client:
        answers = {client.predict({"x": x})["y"].tobytes() for _ in range(1000)}
    assert answers == {direct(MODELS["house"], {"x": x})["y"].tobytes()}


@pytest.mark.parametrize("route", ["http", "grpc"])
def test_32_threads_with_distinct_inputs_get_their_own_answers(zoo, route):
    def call(seed):
        feed = {"x": random(1 + seed % 3, 13, seed=seed)}
        result = zoo.predict("house", feed).result if route == "http" else client.predict(feed)
        assert_same(result, direct(MODELS["house"], feed))

    with zoo.client("house") as client, ThreadPoolExecutor(32) as threads:
        assert len(list(threads.map(call, range(640)))) == 640


def test_a_batch_of_no_rows_is_answered(zoo):
    with zoo.client("house") as client:
        assert client.predict({"x": random(0, 13)}, "y")["y"].shape == (0, 1)
    with zoo.client("fixed") as client, pytest.raises(InvalidArgument, match="no rows"):
        client.predict({"x": random(0, 13)})

"""The quick reader of large arrays agrees with the ordinary parser, or leaves the body to it."""

import json
import random

import numpy as np
import pytest

from opserve_proxy.json_arrays import parse_with_arrays

GOOD = {"feed": [{"x": [[0.5, 1, 2], [3, 4, 5.5]], "ids": [[1, 2], [3, 2**62]]}], "parameters": {"p": [1, 2.5]}}


def read(document):
    return parse_with_arrays(document if isinstance(document, bytes) else json.dumps(document).encode(), ["feed"])


def test_numbers_under_the_keys_become_arrays_and_integers_stay_exact():
    document = read(GOOD)
    [sample] = document["feed"]
    assert {name: (array.dtype, array.tolist()) for name, array in sample.items()} == {
        "x": (np.float64, GOOD["feed"][0]["x"]),
        "ids": (np.int64, GOOD["feed"][0]["ids"]),
    }
    assert repr(document["parameters"]) == repr(GOOD["parameters"])


@pytest.mark.parametrize(
    "value",
    [
        [[1, 2, 3], [4], [5, 6]],
        [1, [2], 3],
        [[1, 2], [3, [4]]],
        [1, [], [2, 3]],
        [1, True],
        [1, None],
        [1, "2"],
        [0.5, 2**53 + 1],
        [2**64],
        [1, {}],
        {"a\0b": 1},
    ],
)
def test_what_would_be_misread_is_left_alone(value):
    assert read({"feed": {"x": value}}) is None


def test_any_mutation_is_read_as_json_reads_it_or_left_alone():
    chance, taken = random.Random(5), 0
    for _ in range(20_000):
        body = bytearray(json.dumps(GOOD).encode())
        for _ in range(chance.randrange(1, 4)):
            place = chance.randrange(len(body))
            body[place : place + chance.randrange(3)] = chance.choices(b'[][],,"-.e19 x', k=chance.randrange(3))
        if (document := read(bytes(body))) is not None:
            taken += 1
            assert json.loads(json.dumps(document, default=np.ndarray.tolist)) == json.loads(body), body
    assert taken > 500

"""Seeded properties of the HTTP route."""

import json
import math
import random as stdlib_random

import numpy as np
import pytest

from opserve_protos.dtypes import TO_NUMPY
from tests.support.models import assert_same, direct
from tests.support.tensors import any_tensor
from tests.support.zoo import MODELS

GOOD = {"feed": [{"x": [round(0.3 * n - 2, 1) for n in range(13)]}] * 2, "fetch": ["y"], "parameters": {}}
ODD_VALUES = [None, True, "", "x", "NaN", "\ud800", -1, 0.5, 1e38, 1e300, 2**70, [], [[]], [None], {}, {"x": 1}]


def spelt(value):
    if isinstance(value, list):
        return [spelt(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


@pytest.mark.parametrize("dtype", [dtype for dtype in TO_NUMPY if "complex" not in dtype])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_any_tensor_survives_json_exactly(zoo, dtype):
    random = np.random.default_rng(2)
    for _ in range(25):
        array = any_tensor(dtype, random, least_size=1)
        wide = array.astype(np.float64) if "float" in dtype else array
        back = zoo.predict("echo", {dtype: spelt(wide.tolist())}).result[f"out_{dtype}"]
        if "float" in dtype:
            back = np.array(back, object).astype(np.float64).astype(array.dtype).astype(np.float64).tolist()
        # As text, which tells -0.0 from 0.0 and lets NaN equal itself.
        assert repr(back) == repr(wide.tolist())


def with_a_value_changed(value, random):
    if isinstance(value, dict | list) and value and random.random() < 0.85:
        changed = value.copy()
        key = random.choice(list(value)) if isinstance(value, dict) else random.randrange(len(value))
        if random.random() < 0.1:
            del changed[key]
        else:
            changed[key] = with_a_value_changed(value[key], random)
        return changed
    return random.choice([*ODD_VALUES, [value]])


def with_bytes_changed(body, random):
    place = random.randrange(len(body))
    inserted = random.choices(b'[]{}",:.-e0123456789 \\\0\xff', k=random.randrange(3))
    return body[:place] + bytes(inserted) + body[place + random.randrange(3) :]


def test_any_mutation_of_a_good_body_gets_the_right_answer_or_a_4xx(zoo):
    random, answered = stdlib_random.Random(3), 0
    for turn in range(1500):
        if turn % 2:
            body = with_bytes_changed(json.dumps(GOOD).encode(), random)
        else:
            body = json.dumps(with_a_value_changed(GOOD, random)).encode()
        reply = zoo.post("house", body)
        if reply.status != 200:
            assert reply.error(400), body
            continue
        answered += 1
        document = json.loads(body)
        rows = np.vstack([np.array(sample["x"], object) for sample in document["feed"]]).astype(np.float32)
        expected = direct(MODELS["house"], {"x": rows})
        result = {name: np.array(value, object).astype(np.float32) for name, value in reply.result.items()}
        assert_same(result, {name: expected[name] for name in np.ravel(document.get("fetch") or ["y", "z"])})
    assert 100 < answered < 1000

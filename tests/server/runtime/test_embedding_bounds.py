"""Finding the tables that ids index."""

import numpy as np
import pytest

from opserve_protos.errors import InvalidArgument
from opserve_server.runtime.embedding_bounds import position_limit
from opserve_server.runtime.graph import read_graph
from tests.support.models import build, random, save

WEIGHTS = {
    "table": random(7, 4),
    "small": random(3, 4),
    "tied": random(4, 7),
    "one": [1],
    "first": 0,
    "second": 1,
    "scale": random(4),
}


@pytest.fixture
def load(pipeline, tmp_path):
    def from_body(body):
        save(build(f"(int64[N, 2] ids) => (float[] y) {{ {body} }}", **WEIGHTS), tmp_path / "model.onnx")
        return pipeline(source="model.onnx")

    return from_body


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ("y = Gather(table, ids)", 7),
        ("a = Cast<to = 6>(ids)  b = Unsqueeze(a, one)  y = Gather(table, b)", 7),
        ("a = Transpose(tied)  y = Gather(a, ids)", 7),
        ("a = Gather(table, ids)  b = Gather(small, ids)  y = Add(a, b)", 3),
        ("a = Cast<to = 6>(ids)  y, m = com.microsoft.EmbedLayerNormalization(a, , table, small, , scale, scale)", 7),
        ("a = Abs(ids)  y = Gather(table, a)", None),
        ("y = Cast<to = 1>(ids)", None),
    ],
)
def test_the_limit_is_that_of_the_smallest_table_indexed(load, body, limit):
    assert load(body).inputs["ids"].id_limit == limit


def test_each_column_is_checked_against_its_own_table(load):
    model = load("""
        users = Gather<axis = 1>(ids, first)
        items = Gather<axis = 1>(ids, second)
        a = Gather(table, users)
        b = Gather(small, items)
        y = Add(a, b)
    """)
    np.testing.assert_allclose(model(ids=np.array([[6, 2]]))["y"], [WEIGHTS["table"][6] + WEIGHTS["small"][2]])
    with pytest.raises(InvalidArgument, match=r"the id -1 at \[0\]\[1\].* from 0 to 2"):
        model(ids=np.array([[6, -1]]))


@pytest.mark.parametrize(
    ("places", "limit"),
    [
        ("places = Slice(counting, zero, length, one)", 7),
        ("end = Squeeze(length)  places = Range(first, end, second)", 7),
        ("places = Slice(zeros, zero, length, one)", None),
        ("places = Range(first, second, second)", None),
    ],
)
def test_only_a_table_of_positions_limits_the_length(tmp_path, places, limit):
    text = f"(int64[N, L] ids) => (float[] y) {{ length = Shape<start = 1>(ids)  {places}  y = Gather(table, places) }}"
    stored = {"counting": np.arange(1000)[np.newaxis], "zeros": np.zeros((1, 1000), np.int64), "zero": [0]}
    assert position_limit(read_graph(save(build(text, **WEIGHTS, **stored), tmp_path / "model.onnx"))) == limit

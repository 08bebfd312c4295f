"""What comes back for rows that ran apart has one form, whatever their lengths and values."""

from types import SimpleNamespace

import numpy as np
import pytest

from opserve_client.feed import feed_to_tensors
from opserve_protos.errors import InvalidArgument
from tests.support.models import assert_same, build, save


@pytest.mark.parametrize("offsets", [[0, 1], [0, 4], [0, 1, 2], [0, 2, 4], [0, 1, 3], [0, 0, 1]])
def test_each_sequence_has_its_own_entry_and_its_offsets(pipeline, tmp_path, offsets):
    text = "(float[T, 2] x) => (float[T, 2] y, float[2] sum) { y = Neg(x)  sum = ReduceSum<keepdims = 0>(x, first) }"
    model = pipeline(source=str(save(build(text, first=[0]), tmp_path / "model.onnx")))
    x = np.ones((offsets[-1], 2), np.float32)
    expected = {"y": -x, "y.lod": offsets, "sum": [[length] * 2 for length in np.diff(offsets)]}
    assert_same(model(**{"x": x, "x.lod": np.array(offsets)}), expected)


@pytest.mark.parametrize("rows", [[[4, 7]], [[4], [7, 9]], [[4, 5], [7, 9]], [[4, 5, 6], [7]]])
def test_a_column_of_ids_takes_a_sequence_from_each_sample(pipeline, tmp_path, rows):
    body = "{ a = Gather(table, ids)  b = ReduceSum<keepdims = 0>(a, first)  y = Mul(b, weight) }"
    graph = build(
        f"(int64[T, 1] ids, float[N] weight) => (float[T, 1] a, float[1] y) {body}",
        table=np.arange(10, dtype=np.float32),
        first=[0],
    )
    model = pipeline(source=str(save(graph, tmp_path / "model.onnx")))
    metadata = SimpleNamespace(name="model", inputs=model.inputs)
    result = model(**feed_to_tensors([{"ids": row, "weight": 2} for row in rows], metadata))
    assert result["y"].ravel().tolist() == [2 * sum(row) for row in rows]
    assert np.diff(result["a.lod"]).tolist() == list(map(len, rows))
    with pytest.raises(InvalidArgument, match=r"ids has shape \[2\]"):
        feed_to_tensors({"ids": [4, 7], "weight": [2]}, metadata, full_rank=True)


@pytest.mark.parametrize(("model_type", "first"), [("bert", 0), ("roberta", 2)])
def test_positions_that_are_left_out_count_as_the_architecture_does(pipeline, tmp_path, model_type, first):
    text = "(int64[N, T] input_ids, int64[N, T] position_ids) => (int64[N, T] y) { y = Add(input_ids, position_ids) }"
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}", "pad_token_id": 1}}')
    model = pipeline(source=str(save(build(text), tmp_path / "model.onnx")))
    result = model(**{"input_ids": np.zeros(5, np.int64), "input_ids.lod": np.array([0, 3, 5])})
    assert result["y"].tolist() == [first + position for position in (0, 1, 2, 0, 1)]

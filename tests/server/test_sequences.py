"""What comes back for rows that ran apart has one form, whatever their lengths and values."""

import numpy as np
import pytest

from tests.support.models import assert_same, build, save


@pytest.mark.parametrize("offsets", [[0, 1], [0, 4], [0, 1, 2], [0, 2, 4], [0, 1, 3], [0, 0, 1]])
def test_each_sequence_has_its_own_entry_and_its_offsets(pipeline, tmp_path, offsets):
    text = "(float[T, 2] x) => (float[T, 2] y, float[2] sum) { y = Neg(x)  sum = ReduceSum<keepdims = 0>(x, first) }"
    model = pipeline(source=str(save(build(text, first=[0]), tmp_path / "model.onnx")))
    x = np.ones((offsets[-1], 2), np.float32)
    expected = {"y": -x, "y.lod": offsets, "sum": [[length] * 2 for length in np.diff(offsets)]}
    assert_same(model(**{"x": x, "x.lod": np.array(offsets)}), expected)

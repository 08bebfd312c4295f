"""`detect`, after a model that always sees the same things. tests/real compares it with transformers."""

import json

import numpy as np
import pytest
from PIL import Image

from opserve_protos.errors import InvalidArgument
from tests.support.images import image_file, noise
from tests.support.models import build, save

_GRAPH = """(float[N, 3, H, W] pixel_values) => (float[N, 3, 3] logits, float[N, 3, 4] pred_boxes) {
    mean = ReduceMean <keepdims = 0> (pixel_values, axes)
    column = Reshape(mean, shape)
    zeros = Sub(column, column)
    logits = Add(zeros, chances)
    pred_boxes = Add(zeros, places)
}"""


@pytest.fixture
def detector(pipeline, tmp_path):
    def make(model_type="detr", **reader):
        chances = np.log([[0.6, 0.1, 0.3], [0.1, 0.3, 0.6], [0.05, 0.9, 0.05]], dtype=np.float32)
        places = np.array([[0.5, 0.5, 1, 1], [0.5, 0.5, 0.1, 0.1], [0.25, 0.5, 0.5, 0.2]], np.float32)
        save(build(_GRAPH, axes=[1, 2, 3], shape=[-1, 1, 1], chances=chances, places=places), tmp_path / "model.onnx")
        config = {"model_type": model_type, "id2label": {0: "cat", 1: "dog"}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        processor = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 8, "longest_edge": 12}}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
        steps = [{"op": "image_reader", **reader}, {"op": "infer"}, {"op": "detect"}]
        return pipeline(source=".", pipeline=steps if reader else None)

    return make


def test_boxes_are_in_the_pixels_of_each_upright_image_best_first(detector):
    turned = Image.Exif()
    turned[0x0112] = 6
    result = detector().predict({"image": [image_file(noise(50, 200)), image_file(noise(50, 200), exif=turned)]})
    assert (result["labels"].tolist(), result["label_ids"].tolist()) == ([["dog", "cat"]] * 2, [[1, 0]] * 2)
    np.testing.assert_allclose(result["scores"], [[0.9, 0.6]] * 2, atol=1e-6)
    expected = [[[0, 20, 100, 30], [0, 0, 200, 50]], [[0, 80, 25, 120], [0, 0, 50, 200]]]
    np.testing.assert_allclose(result["boxes"], expected, atol=1e-4)


def test_a_crop_is_undone_and_ready_pixels_are_their_own_image(detector):
    boxes = detector(shortest_edge=10, crop=10).predict({"image": image_file(noise(50, 200))})["boxes"]
    np.testing.assert_allclose(boxes[0, 1], [75, 0, 125, 50], atol=1e-4)
    assert detector()(pixel_values=np.zeros((1, 3, 4, 6), np.float32))["boxes"][0, 1].tolist() == [0, 0, 6, 4]


def test_the_threshold_chooses_the_boxes_and_may_leave_none(detector):
    model, feed = detector(), {"image": image_file(noise(1, 900))}
    for threshold, count in [(0, 3), (0.7, 1), (0.95, 0)]:
        assert model.predict(feed, parameters={"threshold": threshold})["boxes"].shape == (1, count, 4)
    with pytest.raises(InvalidArgument, match="threshold is 50"):
        model.predict(feed, parameters={"threshold": 50})


def test_a_detector_that_scores_differently_gives_no_boxes(detector):
    with pytest.raises(InvalidArgument, match='model_type is "rt_detr"'):
        detector("rt_detr").predict({"image": image_file(noise(4, 4))}, ["boxes"])

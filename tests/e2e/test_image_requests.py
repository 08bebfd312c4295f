"""Image files through a real server."""

import json

import numpy as np
from scipy.special import softmax

from tests.support.images import image_file, in_base64, noise
from tests.support.models import build, save


def test_an_image_classifier_takes_bytes_from_python_and_base64_over_http(serve, tmp_path):
    text = "(float[N, 3, H, W] pixel_values) => (float[N, 3] logits)"
    save(build(text + "{ p = GlobalAveragePool(pixel_values)  logits = Flatten(p) }"), tmp_path / "model.onnx")
    config = {"architectures": ["ViTForImageClassification"], "id2label": {0: "red", 1: "green", 2: "blue"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    processor = {"image_processor_type": "ViTImageProcessor", "do_resize": False, "do_normalize": False}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    images = [noise(5, 7) * np.uint8([0, 0, 1]), noise(9, 3) * np.uint8([1, 0, 0])]
    files, scores = [*map(image_file, images)], [[softmax(image.mean((0, 1)) / 255).max()] for image in images]

    server = serve("--model", tmp_path, "--name", "colour")
    with server.client() as client:
        assert client.predict({"image": files[0]})["labels"].tolist() == [["blue"]]
        np.testing.assert_allclose(client.predict({"image": files})["scores"], scores, atol=1e-6)
    reply = server.predict("colour", [{"image": in_base64(file)} for file in files], "labels", parameters={"top_k": 2})
    assert reply.result == {"labels": [["blue", "red"], ["red", "green"]]}
    assert "is not an image" in server.predict("colour", {"image": "AAAA"}).error(400)

"""`image_reader` against the pixels of transformers' own image processors."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.server.conftest import LocalPipeline
from tests.support.images import image_file, in_base64, noise
from tests.support.models import build, save
from tests.support.servers import ROOT

pytestmark = pytest.mark.real
KINDS = (
    *("Beit", "Bit", "Blip", "ChineseCLIP", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Levit", "MobileNetV1"),
    *("MobileNetV2", "MobileViT", "PoolFormer", "Pvt", "Segformer", "Siglip", "ViT"),
)
# Each processor gets these in turn, though it reads only some of the fields.
CHANGES = {
    "defaults": {},
    "number": {"size": 31, "crop_size": 36, "resample": 1, "crop_pct": 0.7, "do_reduce_labels": True},
    "unscaled": {"size": {"shortest_edge": 30}, "crop_size": 21, "do_rescale": False, "do_normalize": False},
    "scaled": {
        **{"do_resize": False, "do_center_crop": True, "crop_size": {"height": 20, "width": 27}},
        **{"rescale_factor": 0.01, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6], "do_normalize": True},
        **{"rescale_offset": True, "do_flip_channel_order": False},
    },
}
CASES = {
    **{
        f"{kind}-{name}": {"image_processor_type": f"{kind}ImageProcessor", **change}
        for kind in KINDS
        for name, change in CHANGES.items()
    },
    "no type": {"size": 32},
    "null": {"image_processor_type": "BitImageProcessor", "size": 40, "do_center_crop": None, "do_normalize": None},
    "null share": {"image_processor_type": "PoolFormerImageProcessor", "size": 40, "crop_size": 30, "crop_pct": None},
    "null square": {"image_processor_type": "ViTImageProcessor", "size": 40, "default_to_square": None},
    "oblong": {"image_processor_type": "ViTImageProcessorFast", "size": {"height": 30, "width": 50}},
    "list": {"image_processor_type": "PoolFormerImageProcessor", "size": [30, 50], "crop_size": [20, 40]},
    "square": {"image_processor_type": "PoolFormerImageProcessor", "size": [30, 30], "crop_size": 30},
    "no top": {"image_processor_type": "EfficientNetImageProcessor", "size": 30, "include_top": False},
    "edge": {"image_processor_type": "ViTImageProcessor", "size": 30, "default_to_square": False},
    "detr": {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 50, "longest_edge": 61}},
    "detr roomy": {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 50, "longest_edge": 99}},
    "detr same": {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 50, "longest_edge": 58}},
    "detr old": {"feature_extractor_type": "DetrFeatureExtractor", "size": 30, "max_size": 37},
    "detr bare": {"image_processor_type": "DetrImageProcessor", "format": "coco_detection"},
    "old": {"feature_extractor_type": "CLIPFeatureExtractor", "size": 75, "crop_size": 64},
}


def files():
    picture, turned = Image.fromarray(noise(41, 58)), Image.Exif()
    turned[0x0112] = 6
    veiled = Image.fromarray(np.dstack([noise(41, 58), noise(41, 58, seed=1)[..., 0]]))
    return {
        "turned.jpg": image_file(picture, "JPEG", exif=turned),
        "cmyk.jpg": image_file(picture.convert("CMYK"), "JPEG"),
        "alpha.png": image_file(veiled),
        "gray_alpha.png": image_file(veiled.convert("LA")),
        "palette.gif": image_file(picture.convert("P"), "GIF", transparency=int(picture.convert("P").getpixel((0, 0)))),
        "bilevel.tiff": image_file(picture.convert("1"), "TIFF"),
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("processors")
    for name, content in files().items():
        (root / name).write_bytes(content)
    for name, config in CASES.items():
        (root / name).mkdir()
        (root / name / "preprocessor_config.json").write_text(json.dumps(config))
    (root / "no type/config.json").write_text('{"model_type": "swin"}')
    job = {"images": [root / name for name in files()], "folders": [root / name for name in CASES]}
    command = [ROOT / ".venv-reference/bin/python", Path(__file__).with_name("reference_images.py")]
    subprocess.run(command, input=json.dumps(job, default=str), text=True, check=True)
    return root


def assert_same_pixels(folder, expected):
    save(build("(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Identity(x) }"), folder / "model.onnx")
    model = LocalPipeline(folder, {"source": ".", "pipeline": [{"op": "image_reader"}, {"op": "infer"}]})
    for (name, content), pixels in zip(files().items(), np.load(expected / "expected.npz").values(), strict=True):
        actual = model(image=np.array([in_base64(content)], object))["y"]
        np.testing.assert_allclose(actual, pixels, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_a_processor_is_followed_as_written_and_as_transformers_saves_it(root, name):
    assert_same_pixels(root / name, root / name)
    assert_same_pixels(root / name / "saved", root / name)


def test_processor_config_json_is_followed(root):
    assert not (root / "old/nested/preprocessor_config.json").exists()
    assert_same_pixels(root / "old/nested", root / "old")

"""`image_reader`, before models that hand their pixels back. tests/real compares it with transformers."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

from opserve_protos.errors import InvalidArgument
from opserve_server.faults import StartupError
from tests.support.images import image_file, in_base64, noise
from tests.support.models import build, save

PIXELS = noise(4, 6)
PNG = image_file(PIXELS)
CHANNELS_FIRST = PIXELS.transpose(2, 0, 1)


@pytest.fixture
def reader(pipeline, tmp_path):
    def make(tensor="float[N, 3, H, W]", name="pixel_values", config=None, **options):
        save(build(f"({tensor} {name}) => ({tensor} y) {{ y = Identity({name}) }}"), tmp_path / "model.onnx")
        if config:
            (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
        steps = None if config and not options else [{"op": "image_reader", **options}, {"op": "infer"}]
        return pipeline(source=".", pipeline=steps)

    return make


def read(model, *files, name="image"):
    return model(**{name: np.array([in_base64(file) if isinstance(file, bytes) else file for file in files], object)})[
        "y"
    ]


def test_preprocessor_config_json_picks_the_reader_and_its_steps(reader):
    config = {"image_processor_type": "CLIPImageProcessor", "size": 4, "crop_size": 2}
    model = reader(config=config | {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5})
    expected = (PIXELS[1:3, 2:4] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(read(model, PNG, PNG), [expected.transpose(2, 0, 1)] * 2, atol=1e-6)
    ready = np.ones((1, 3, 2, 2), np.float32)
    np.testing.assert_array_equal(model(pixel_values=ready)["y"], ready)


def test_a_model_whose_processor_we_cannot_follow_still_takes_pixels(reader):
    config = {"image_processor_type": "DetrImageProcessor"}
    assert list(reader(config=config).inputs) == ["pixel_values"]
    assert list(reader("uint8[N, 3, H, W]", config={"image_processor_type": "ViTImageProcessor"}).inputs) == [
        "pixel_values"
    ]
    with pytest.raises(StartupError, match='is for "DetrImageProcessor"'):
        reader(config=config, resize=2)
    assert read(reader(config=config, resize=2, preprocessor_config=False), PNG).shape == (1, 3, 2, 2)


def test_the_models_input_gives_the_layout_type_and_size(reader):
    np.testing.assert_array_equal(read(reader("uint8[N, 4, 6, 3]", channels="bgr"), PNG), [PIXELS[..., ::-1]])
    gray = Image.fromarray(PIXELS).convert("L").resize((3, 2), Image.Resampling.BILINEAR)
    result = read(reader("float[N, 1, 2, 3]", name="image"), PNG, name="image_file")
    np.testing.assert_allclose(result, [[np.asarray(gray) / 255]], atol=1e-6)


def test_an_image_as_people_send_it_gives_the_same_pixels(reader):
    turned = Image.Exif()
    turned[0x0112] = 6
    forms = [
        f"data:image/png;base64,{in_base64(PNG)}",
        base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        image_file(np.rot90(PIXELS).copy(), exif=turned),
        image_file(Image.fromarray(PIXELS).convert("RGBA")),
        *(image_file(PIXELS, kind, lossless=True) for kind in ("BMP", "TIFF", "WEBP", "GIF")),
    ]
    np.testing.assert_array_equal(read(reader(scale=1), *forms), [CHANNELS_FIRST] * len(forms))


def test_what_is_not_a_sound_image_is_a_400_that_names_its_row(reader):
    model = reader(shortest_edge=8, crop=8, max_pixels=2000)
    for file, cause in [
        ("http://127.0.0.1/cat.jpg", "is a URL, and the server fetches none"),
        ("cat.jpg", "is not base64"),
        ("", "is not an image"),
        (base64.b64encode(PNG), "encoded twice"),
        (image_file(PIXELS, "EPS"), "is not an image"),
        (image_file(noise(40, 40), "JPEG")[:-400], "is damaged"),
        (image_file(noise(50, 50))[:100], "has 50 x 50 pixels; the limit is 2000"),
        (image_file(noise(1, 100)), "so narrow that resizing it gives 800 x 8"),
        (image_file(np.zeros((2, 2), np.uint16)), "more than 8 bits"),
    ]:
        with pytest.raises(InvalidArgument, match=f'row 1 of "image" .*{cause}'):
            read(model, PNG, file)
    with pytest.raises(InvalidArgument, match="the request has none"):
        model()


def test_a_request_cannot_ask_for_a_tensor_past_the_limit(reader):
    with pytest.raises(InvalidArgument, match="has 2000 images; at 224 x 224 pixels, the limit is 1783"):
        read(reader(resize=224), *[PNG] * 2000)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor": "float[N, 3, 8, 8]", "crop": [8, 4]}, "images come to height 8, width 4"),
        ({"tensor": "uint8[N, 3, 8, 8]", "mean": 0.5}, "cannot hold pixels that are scaled"),
        ({"tensor": "float[N, 3]"}, "cannot tell which of the model's inputs"),
        ({"mean": [1, 2]}, "mean has 2 numbers; expected 1 or 3"),
        (
            {"config": {"image_processor_type": "ViTImageProcessor", "size": {"longest_edge": 8}}, "crop": 2},
            "has a size",
        ),
    ],
)
def test_steps_that_cannot_suit_the_model_are_refused(reader, options, cause):
    with pytest.raises(StartupError, match=cause):
        reader(**options)

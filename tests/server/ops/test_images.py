"""`image_reader`, before models that hand their pixels back. tests/real compares it with transformers."""

import base64
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from tests.support.images import image_file, in_base64, noise
from tests.support.models import build, save

PIXELS = noise(4, 6)
PNG = image_file(PIXELS)
VIT = {"image_processor_type": "ViTImageProcessor"}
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


def test_processor_config_json_comes_before_preprocessor_config_json(reader, tmp_path):
    nested = {"image_processor": VIT | {"do_resize": False, "image_mean": 0.25, "image_std": 2}}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    np.testing.assert_allclose(read(reader(config=VIT), PNG), [(CHANNELS_FIRST / 255 - 0.25) / 2], atol=1e-6)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"image_processor_type": "SamImageProcessor"}, 'image_processor_type is "SamImageProcessor"'),
        ({"size": 4}, "there is no image_processor_type"),
        (VIT | {"auto_map": {"AutoImageProcessor": "own.Processor"}}, "auto_map names"),
        (VIT | {"do_pad": True}, "do_pad is true"),
        (VIT | {"size": {"shortest_edge": 4, "longest_edge": 8}}, "size is .*longest_edge"),
        (VIT | {"do_center_crop": True}, "crop_size is null"),
        (VIT | {"resample": 9}, "resample is 9"),
        ({"image_processor_type": "ConvNextImageProcessor", "size": 8, "do_center_crop": True, "crop_size": 4}, "do_c"),
    ],
)
def test_a_field_that_cannot_be_followed_is_named_and_pixels_still_pass(reader, config, cause):
    model, ready = reader(config=config), np.ones((1, 3, 2, 2), np.float32)
    np.testing.assert_array_equal(model(pixel_values=ready)["y"], ready)
    with pytest.raises(InvalidArgument, match=f"in preprocessor_config.json, {cause}"):
        read(model, PNG)
    with pytest.raises(StartupError, match=cause):
        reader(config=config, resize=2)
    assert read(reader(config=config, resize=2, preprocessor_config=False), PNG).shape == (1, 3, 2, 2)


def test_an_image_is_not_resized_against_its_processors_word(reader):
    model = reader("float[N, 3, 4, 6]", config=VIT | {"do_resize": False})
    assert read(model, PNG).shape == (1, 3, 4, 6)
    with pytest.raises(InvalidArgument, match="comes to 5 x 5 pixels"):
        read(model, image_file(noise(5, 5)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"test_input_size": [3, 9, 9]}, [0.1426, -0.0116, -0.0972, 0.1768]),
        ({"crop_pct": 0.4, "interpolation": "bilinear"}, [-0.765, 0.0227, 0.0398, -0.1314]),
        (
            {"crop_mode": "squash", "crop_pct": 0.4, "input_size": [3, 1, 2], "mean": [0.5], "std": [0.25]},
            [-0.2118, 0.1804],
        ),
        ({"crop_pct": 1.15}, [0.0912, -2.1179, -2.1179, -2.1179]),
    ],
)
def test_timms_settings_give_timms_pixels(pipeline, tmp_path, settings, expected):
    """The expected values are the first channel from timm 1.0.32's own transform."""
    save(build("(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Identity(x) }"), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"input_size": [3, 2, 2], **settings}}))
    pixels = read(pipeline(source="."), image_file(noise(7, 11)))
    np.testing.assert_allclose(pixels[0, 0].ravel(), expected, atol=1e-4)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_transparent_drawing_is_laid_over_white(reader, mode):
    ink = np.eye(4, dtype=np.uint8)
    drawing = Image.fromarray(np.dstack([0 * ink] * 3 + [255 * ink])).convert(mode)
    np.testing.assert_array_equal(read(reader(scale=1), image_file(drawing)), [[255 - 255 * ink] * 3])


def test_a_16_bit_colour_png_keeps_its_upper_bits(reader):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.tobytes() for row in (PIXELS.astype(int) * 256 + 17).astype(">u2"))
    bodies = [b"IHDR" + struct.pack(">2I5B", 6, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    np.testing.assert_array_equal(read(reader(scale=1), PNG[:8] + b"".join(map(chunk, bodies))), [CHANNELS_FIRST])


def test_a_phones_jpeg_with_a_preview_is_its_first_picture(reader):
    model, preview = reader(scale=1), [Image.fromarray(noise(2, 3, seed=1))]
    both = image_file(PIXELS, "MPO", save_all=True, append_images=preview)
    np.testing.assert_array_equal(read(model, both), read(model, image_file(PIXELS, "JPEG")))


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
        *(
            (image_file(PIXELS, kind, save_all=True, append_images=[Image.new("RGB", (6, 4))]), "several frames")
            for kind in ("GIF", "PNG", "WEBP", "TIFF")
        ),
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
    ],
)
def test_steps_that_cannot_suit_the_model_are_refused(reader, options, cause):
    with pytest.raises(StartupError, match=cause):
        reader(**options)

"""A tiny model of each kind that has a form of its own in the console, or an example of its own."""

import json

from tests.support.generators import save_decoder
from tests.support.models import build, house, save, save_encoder

MARKUP = '<img src=x onerror="document.title=1">'
ODD_NAME = f"org/{MARKUP} it's 100% {{é}}?#\\"
COLOURS = ["red", "green", f"blue {MARKUP}"]
SAYS = ["Bonjour, ", "<b>世界</b>", "!"]


def save_console_models(folder):
    """Writes the models' files, and returns their configuration."""
    text = "(float[N, 3, H, W] pixel_values) => (float[N, 3] logits)"
    save(build(text + "{ p = GlobalAveragePool(pixel_values)  logits = Flatten(p) }"), folder / "colour/model.onnx")
    settings = {
        "config": {"architectures": ["ViTForImageClassification"], "id2label": dict(enumerate(COLOURS))},
        "preprocessor_config": {"image_processor_type": "ViTImageProcessor", "do_resize": False, "do_normalize": False},
    }
    for name, document in settings.items():
        (folder / f"colour/{name}.json").write_text(json.dumps(document))
    for version in (1, 2):
        save(house(seed=version), folder / f"house/{version}/model.onnx")
    save_decoder(folder / "chat", says=SAYS, length=2048)
    echoed = {"words": {"dtype": "string", "shape": [-1]}, "id": {"dtype": "int64", "shape": [-1]}}
    echoed |= {"id.flags": {"dtype": "bool", "shape": [-1, 2]}}
    return {
        "house": {"source": "house", "version_policy": "all"},
        # The console's routes must leave this name to a model.
        "console": {"source": str(save_encoder(folder / "text"))},
        "colour": {"source": "colour"},
        "chat": {"source": "chat"},
        ODD_NAME: {"pipeline": [{"op": "reader", "inputs": echoed}, {"op": "sample_ops:Echo", "name": "<i>echo"}]},
    }

"""Published image models against their own libraries, on photographs."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from opserve.testing import LocalPipeline
from tests.support.servers import ROOT

pytestmark = [pytest.mark.real, pytest.mark.release]
THRESHOLD = 0.05


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """The second is stored on its side, as a phone would."""
    china, flower = map(Path, load_sample_images().filenames)
    turned, file = Image.Exif(), tmp_path_factory.mktemp("photos") / "turned.jpg"
    turned[0x0112] = 6
    Image.open(china).crop((0, 0, 300, 427)).rotate(90, expand=True).save(file, exif=turned)
    return [flower, file]


@pytest.fixture(scope="module")
def answers(photos):
    exporter = ROOT / "server/opserve_server/convert/hugging_face_process.py"
    job = json.dumps({"images": photos, "threshold": THRESHOLD, "exporter": exporter}, default=str)
    command = [ROOT / ".venv-reference/bin/python", Path(__file__).with_name("reference_vision.py")]
    # transformers 5 loads no timm backbone without torchvision, so this is the version that optimum uses.
    overlays = (str(ROOT / ".tools/exporters" / name) for name in ("optimum", "timm"))
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(overlays)}
    return json.loads(subprocess.check_output(command, input=job, text=True, env=variables))


@pytest.mark.parametrize("name", ["vit", "resnet18", "detr"])
def test_a_model_gives_its_librarys_answers(photos, answers, name):
    parameters = {"threshold": THRESHOLD} if name == "detr" else {"top_k": 5}
    with LocalPipeline(source=str(ROOT / ".exports" / name)) as model:
        result = model.predict({"image": [file.read_bytes() for file in photos]}, parameters=parameters)
    for row, expected in enumerate(answers[name]):
        found = result["label_ids"][row] >= 0
        assert result["labels"][row, found].tolist() == [at["label"] for at in expected] != []
        np.testing.assert_allclose(result["scores"][row, found], [at["score"] for at in expected], atol=1e-4)
        if name == "detr":
            np.testing.assert_allclose(result["boxes"][row, found], [at["box"] for at in expected], atol=0.05)

"""KServe's own client, which has an environment to itself."""

import json
import os
import subprocess

import numpy as np
import pytest

from tests.support.models import direct, house, random, save
from tests.support.servers import ROOT

pytestmark = pytest.mark.real


def test_kserves_client_works_over_both_transports_beside_ours(serve, tmp_path):
    server, x = serve("--model", save(house(), tmp_path / "house.onnx")), random(3, 13)
    script = [ROOT / ".venv-kserve/bin/python", ROOT / "tests/real/kserve_client.py"]
    ours = os.pathsep.join(str(ROOT / folder) for folder in ("protos", "common", "client"))
    env = os.environ | {"PYTHONPATH": ours, "no_proxy": "*"}
    printed = json.loads(subprocess.check_output([*script, server.http, server.grpc, json.dumps(x.tolist())], env=env))
    assert (printed["health"], printed["missing"], printed["ids"]) == ([True] * 6, [False] * 2, ["one"] * 4)
    np.testing.assert_allclose(printed["answers"], [direct(house(), {"x": x})["y"]] * 5, atol=1e-5)

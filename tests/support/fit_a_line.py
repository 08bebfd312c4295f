"""Paddle Serving's own first example, from its wheel. Only tests marked `real` may use these fixtures."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.servers import ROOT

# The `opserve` command with the paddle extra, by Python version. `make test-real` installs them.
CONVERTERS = {minor: [ROOT / f".tools/extras-{minor}/bin/opserve"] for minor in ("3.11", "3.12")}
HOUSE = [0.0137, -0.1136, 0.2553, -0.0692, 0.0582, -0.0727, -0.1583, -0.0584, 0.6283, 0.4919, 0.1856, 0.0795, -0.0332]
PRICE = 18.901152

_IN_WHEEL = "paddle_serving_server/env_check/fit_a_line/"


@pytest.fixture(scope="session")
def fit_a_line(tmp_path_factory):
    """The folder uci_housing_model, beside uci_housing_client. Its "x" gives "price". Copy it to change it."""
    folder = tmp_path_factory.mktemp("fit_a_line")
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([*download, "--dest", folder, "paddle-serving-server==0.9.0"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(f"{_IN_WHEEL}uci_housing_")])
    return folder / _IN_WHEEL / "uci_housing_model"


@pytest.fixture(scope="session")
def fit_a_line_converted(fit_a_line, tmp_path_factory):
    """The same after `opserve convert`, for a server that lacks the paddle extra."""
    folder = tmp_path_factory.mktemp("converted")
    env = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    subprocess.run([*CONVERTERS["3.12"], "convert", fit_a_line, folder / fit_a_line.name], env=env, check=True)
    return folder / fit_a_line.name

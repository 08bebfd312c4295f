"""opserve as users get it: a wheel, a git URL, or a clone and the README."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from tests.support.docs import code_blocks, run_block
from tests.support.servers import FREE_PORTS, ROOT

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]
UV = (sys.executable, "-m", "uv", "--quiet")
PYTHONS = {"own": sys.executable} | {minor: ROOT / f".tools/{minor}/bin/python" for minor in ("3.12", "3.13")}
CALL = """
import sys, google.protobuf, opserve_client
with opserve_client.Client(sys.argv[1]) as client:
    print(google.protobuf.__version__[0], *client.predict({"measurements": [6.3, 3.3, 6.0, 2.5]})["species"])
"""
CALL_ALONE = """
import asyncio, sys
from opserve_client import AsyncClient, Client, Unimplemented

async def main():
    async with AsyncClient(sys.argv[1], "echo") as client:
        return await client.predict({"float16": [2.5]})

with Client(sys.argv[1], "echo") as client:
    for result in (client.predict({"float32": [1.5]}), asyncio.run(main())):
        print(*(array.ravel() for array in result.values()))
    try:
        client.predict({"bfloat16": [1.5]})
    except Unimplemented as error:
        print(error)
"""


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    """opserve's and the client's, as `make wheels` builds them."""
    folder = tmp_path_factory.mktemp("wheels")
    version = tomllib.loads((repository / "client/pyproject.toml").read_text())["project"]["version"]
    env = os.environ | {"CLIENT_VERSION_SPEC": f"=={version}"}
    for project in (repository, repository / "client"):
        subprocess.run([*UV, "build", "--wheel", "--out-dir", folder, project], env=env, check=True)
    return sorted(folder.glob("*.whl"))


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_client_installs_alone(zoo, repository, wheels, tmp_path, origin):
    python = tmp_path / "bin/python"
    package = wheels[1] if origin == "wheel" else f"opserve-client @ git+{repository.as_uri()}#subdirectory=client"
    subprocess.run([*UV, "venv", "--python", sys.executable, tmp_path], check=True)
    subprocess.run([*UV, "pip", "install", "--python", python, package], check=True)
    installed = {path.name.partition("-")[0] for path in tmp_path.glob("lib/*/site-packages/*.dist-info")}
    # The last is grpcio's own.
    assert installed == {"opserve_client", "grpcio", "numpy", "protobuf", "typing_extensions"}
    printed = subprocess.check_output([python, "-I", "-c", CALL_ALONE, zoo.grpc], text=True).splitlines()
    assert printed == [
        "[1.5]",
        "[2.5]",
        "NumPy has no bfloat16 of its own; run `pip install ml_dtypes` where the client runs",
    ]


@pytest.mark.release
@pytest.mark.parametrize("origin", ["folder", "git"])
def test_pip_takes_the_client_from_the_same_repository(repository, origin):
    package = repository if origin == "folder" else f"git+{repository.as_uri()}"
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--report", "-", package]
    planned = json.loads(subprocess.check_output(command))["install"]
    [url] = [each["download_info"]["url"] for each in planned if each["metadata"]["name"] == "opserve-client"]
    assert url.startswith("file://")


@pytest.mark.release
def test_pip_stops_before_it_breaks_an_opserve_that_holds_the_clients_files(repository, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    [site] = tmp_path.glob("lib/*/site-packages")
    files = {"opserve_client/__init__.py": "", "opserve-0.1.0.dist-info/METADATA": "Name: opserve\nVersion: 0.1.0\n"}
    files["opserve-0.1.0.dist-info/RECORD"] = "".join(f"{name},,\n" for name in files)
    for name, text in files.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)
    command = [tmp_path / "bin/pip", "install", "--no-deps", repository / "client"]
    assert "Run `pip uninstall opserve`" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_wheel_asks_for_a_client_that_no_public_index_can_hold(wheels):
    [opserve] = importlib.metadata.distributions(path=[str(wheels[0])])
    assert "opserve-client==0.1.0+repo" in opserve.requires


@pytest.mark.parametrize(
    ("python", "protobuf", "origin"),
    [
        ("own", 6, "wheel"),
        *(
            pytest.param(*repeat, marks=pytest.mark.release)
            for repeat in [("own", 7, "git"), ("3.12", 7, "wheel"), ("3.13", 6, "git"), ("3.13", 7, "wheel")]
        ),
    ],
)
def test_an_installed_opserve_serves(launch, repository, wheels, tmp_path, python, protobuf, origin):
    scripts = tmp_path / "environment/bin"
    packages = wheels if origin == "wheel" else [f"opserve @ git+{repository.as_uri()}"]
    subprocess.run([*UV, "venv", "--python", PYTHONS[python], scripts.parent], check=True)
    subprocess.run(
        [*UV, "pip", "install", "--python", scripts / "python", *packages, f"protobuf=={protobuf}.*"], check=True
    )

    installed = {"command": [scripts / "opserve", "serve", *FREE_PORTS], "cwd": tmp_path}
    example = launch("--model", "builtin:example", env={"HF_HUB_OFFLINE": "1"}, **installed).ready()
    printed = subprocess.check_output([scripts / "python", "-c", CALL, example.grpc], cwd=tmp_path, text=True)
    assert printed == f"{protobuf} virginica\n"
    default = launch(**installed).ready()
    assert np.shape(default.predict("bert", {"words": "hello"}).result["pooled_output"]) == (1, 384)


def test_the_readme_works_in_a_fresh_clone(launch, repository, reference, tmp_path):
    subprocess.run(["git", "clone", "--quiet", repository, tmp_path], check=True)
    start, curl, *_ = code_blocks("README.md", "sh")
    # The make that runs these tests would pass its ARGS on.
    env = {"OPSERVE_PORT": "0", "OPSERVE_GRPC_PORT": "0", "MAKEFLAGS": "", "ARGS": ""}
    server = launch(command=start.split(), cwd=tmp_path, env=env).ready(timeout_s=500)
    assert not (tmp_path / ".venv/bin/pytest").exists()

    vectors = json.loads(run_block(["sh", "-c"], curl, server))["result"]["pooled_output"]
    np.testing.assert_allclose(vectors, reference["vectors"][:1], rtol=0, atol=1e-5)
    [python] = code_blocks("README.md", "python")
    assert run_block([tmp_path / ".venv/bin/python", "-c"], python, server) == "(1, 384)\n"


def test_the_readmes_other_commands_start(launch):
    lines = [line.partition("#")[0] for block in code_blocks("README.md", "sh") for line in block.splitlines()]
    commands = [line.split()[1:] for line in lines if line.startswith("opserve serve")]
    assert commands
    for arguments in commands:
        server = launch(*arguments, *FREE_PORTS, cwd=ROOT).ready()
        assert server.get("/health/ready").status == 200
        server.process.terminate()


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.yaml")), ids=lambda file: file.name)
def test_each_example_configuration_serves(serve, file):
    assert serve("--config", file).get("/health/ready").status == 200

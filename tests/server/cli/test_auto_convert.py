"""Which sources `serve` converts. tests/real converts and serves a published one."""

import pytest
from click.testing import CliRunner

from opserve_server.cli import launcher
from opserve_server.cli.convert import convert
from opserve_server.cli.main import main
from opserve_server.convert import hub
from tests.support.servers import write_config

REPOSITORIES = {"a/weights": ["model.safetensors"], "a/both": ["model.safetensors", "onnx/model.onnx"], "a/none": []}
MODULE = ["model.safetensors", "2_Dense/pytorch_model.bin"]
REPOSITORIES |= {
    "a/pickle": ["pytorch_model.bin"],
    "a/module": MODULE,
    "a/safe": [*MODULE, "2_Dense/model.safetensors"],
}


@pytest.fixture
def serve_sources(monkeypatch, tmp_path):
    """Runs `serve` up to the start of the server, and gives its sources and those that were converted for it."""
    served, converted = [], []

    def download(remote, choose, advice):
        choose(REPOSITORIES[remote.repository])
        return tmp_path / (remote.revision or "main")

    async def serve(config, feed=None):
        served[:] = (model.source for model in config.models)

    def run(*arguments, command="serve"):
        converted.clear()
        assert CliRunner().invoke(main, [command, *arguments], catch_exceptions=False).exit_code == 0
        return served.copy(), converted.copy()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(launcher, "serve", serve)
    monkeypatch.setattr("opserve_server.cli.main.check_models", serve)
    monkeypatch.setattr(
        convert, "callback", lambda source, out, **_: (converted.append(source), out.mkdir(parents=True))
    )
    return run


def test_weights_are_converted_once_for_each_commit(serve_sources, tmp_path):
    exports = tmp_path / "opserve/exports-1/a/weights"
    assert serve_sources("hf:a/weights") == ([str(exports / "main")], ["hf:a/weights"])
    assert serve_sources("--model", "hf:a/weights") == ([str(exports / "main")], [])
    assert serve_sources("hf:a/weights@v2") == ([str(exports / "v2")], ["hf:a/weights@v2"])


def test_other_repositories_and_configured_ones_are_left_alone(serve_sources, tmp_path):
    assert serve_sources("hf:a/both", "--model", "hf:a/none") == (["hf:a/both", "hf:a/none"], [])
    config = write_config(tmp_path, {"model": {"source": "hf:a/weights"}})
    assert serve_sources("--config", str(config)) == (["hf:a/weights"], [])


def test_check_loads_what_serve_would(serve_sources):
    assert serve_sources("hf:a/weights", command="check")[0] == serve_sources("hf:a/weights")[0]


def test_weights_in_a_pickle_are_left_for_convert(serve_sources):
    assert serve_sources("hf:a/pickle", "--model", "hf:a/module", "--model", "hf:a/safe")[1] == ["hf:a/safe"]

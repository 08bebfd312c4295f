"""`opserve status` and `opserve predict` with a key and TLS, and their page in the docs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from opserve_server.cli.main import main
from tests.support.certificates import Authority, serving
from tests.support.docs import code_blocks
from tests.support.servers import FREE_PORTS, Server, free_port, wait_until, write_config

pytestmark = pytest.mark.slow

KEY = "a-long-enough-key"


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """The variables that reach a server with a key and TLS."""
    folder = tmp_path_factory.mktemp("locked")
    authority = Authority(folder)
    own, caller = authority.issue("127.0.0.1"), authority.issue("caller")
    config = write_config(folder, {"example": {"source": "builtin:example"}})
    server = Server("serve", *FREE_PORTS, "--no-proxy", "--config", config, "--api-key", KEY, *serving(own))
    try:
        server.ready()
        values = {"SERVER": server.grpc, "API_KEY": KEY, "SERVER_CA": caller.ca}
        values |= {"CLIENT_CERT": caller.cert, "CLIENT_KEY": caller.key}
        yield {f"OPSERVE_{name}": str(value) for name, value in values.items()}
    finally:
        server.stop()


def test_the_examples_in_the_docs_print_what_they_show(locked):
    env = os.environ | locked | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for block, shown in zip(
        code_blocks("docs/commands.md", "sh")[1:], code_blocks("docs/commands.md", "(?:json|csv)"), strict=True
    ):
        result = subprocess.run(["sh", "-c", block], env=env, capture_output=True, encoding="utf-8-sig")
        assert (result.stdout, result.returncode) == (shown, '"error"' in shown), result.stderr


def test_flags_do_what_the_variables_do(locked):
    flags = [f"--{name.removeprefix('OPSERVE_').lower().replace('_', '-')}={value}" for name, value in locked.items()]
    result = CliRunner().invoke(main, ["status", *flags])
    assert (result.exit_code, result.stdout.splitlines()[2].split()[:3]) == (0, ["example", "1", "ready"])


@pytest.mark.parametrize("command", [["status"], ["predict", "--feed", "{}"]])
@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"API_KEY": None}, "needs an API key; give its key with --api-key"),
        ({"API_KEY": "another-long-key"}, "refused the API key"),
        ({"SERVER_CA": None}, "certificate"),
        ({"SERVER_CA": "missing.pem"}, "--server-ca"),
        ({"CLIENT_KEY": None}, "--client-key"),
        ({"SERVER": "http://127.0.0.1"}, "gRPC address"),
    ],
)
def test_a_lock_that_stays_shut_is_named(locked, command, changed, cause):
    result = CliRunner().invoke(main, command, env=locked | {f"OPSERVE_{name}": changed[name] for name in changed})
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_status_is_1_until_the_server_is_ready_and_gives_a_failed_models_cause(launch, tmp_path):
    (tmp_path / "stall").touch()
    (tmp_path / "torn.onnx").write_text("not a model")
    models = {"torn": {"source": "torn.onnx", "optional": True}, "slow": {"pipeline": [{"op": "sample_ops:Fragile"}]}}
    port = free_port()
    launch("serve", "--no-proxy", "--grpc-port", port, "--config", write_config(tmp_path, models, thread=2))

    def once_torn_has_failed():
        result = CliRunner().invoke(main, ["status", "--server", f"127.0.0.1:{port}"])
        return result if "failed" in result.stdout else None

    result = wait_until(once_torn_has_failed)
    (tmp_path / "stall").unlink()
    first, _, torn, slow, cause = result.stdout.splitlines()
    assert (result.exit_code, first) == (1, f"127.0.0.1:{port} is not ready")
    assert (torn.split()[2], slow.split()[2]) == ("failed", "loading")
    assert cause.startswith('model "torn"')
    assert "torn.onnx" in cause

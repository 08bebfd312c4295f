"""schemathesis makes requests from /openapi.json, sound and unsound, and holds the replies to it."""

import subprocess
import sys
from pathlib import Path

import pytest
import schemathesis

from tests.support.console_models import save_console_models
from tests.support.models import save
from tests.support.servers import write_config
from tests.support.zoo import MODELS

pytestmark = pytest.mark.real
CHECKS = (
    "not_a_server_error",
    *(f"{part}_conformance" for part in ("status_code", "content_type", "response_headers", "response_schema")),
)


@pytest.mark.timeout(600)
def test_no_request_gets_a_500_or_a_reply_outside_the_schema(serve, tmp_path):
    models = save_console_models(tmp_path)
    for name in ("wide", "scalar", "any_rank", "optional", "zipmap"):
        models[name] = {"source": str(save(MODELS[name], tmp_path / f"{name}.onnx"))}
    server = serve("--config", write_config(tmp_path, models))
    # Against OpenAPI's own schema.
    schemathesis.openapi.from_dict(server.get("/openapi.json").json).validate()

    command = [Path(sys.executable).with_name("schemathesis"), "run", f"http://{server.http}/openapi.json"]
    command += ["--checks", ",".join(CHECKS), "--phases", "examples,fuzzing", "--max-examples", "15", "--seed", "1"]
    command += ["--generation-database", "none", "--suppress-health-check", "all", "--request-timeout", "90"]
    run = subprocess.run(command, cwd=tmp_path, env={"no_proxy": "*"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for name in models:
        assert server.metric("requests_total", model=name, code="OK") > 0, name
        assert server.metric("requests_total", model=name, code="INVALID_ARGUMENT") > 0, name

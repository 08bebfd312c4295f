"""The C++ caller in examples/cpp builds with Debian's gRPC, and works."""

import subprocess

import numpy as np
import pytest

from tests.support.models import VOCABULARY, assert_same, direct, embedding, encoder, save, token_feed
from tests.support.servers import ROOT

pytestmark = pytest.mark.real


@pytest.mark.release
def test_sequences_of_ids_are_answered_and_an_id_past_the_table_is_refused(serve, tmp_path):
    subprocess.run(["make", "-j2", "-C", ROOT / "examples/cpp", f"BUILD={tmp_path}", "CXXFLAGS=-Werror"], check=True)
    server = serve("--model", save(encoder(), tmp_path / "tokens.onnx"))

    def call(*sequences):
        command = [tmp_path / "call_with_ids", server.grpc, "tokens", "input_ids", *sequences]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    refused = call("2 13 3", f"2 {len(VOCABULARY)} 3")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.startswith("error 3: ")
    assert f"from 0 to {len(VOCABULARY) - 1}" in refused.stderr
    assert call("2, 13").returncode == 2

    lines = (line.split(":") for line in call("2 13 3", " 2 14 15 16 3 ").stdout.splitlines())
    alone = [direct(encoder(), token_feed(row))["last_hidden_state"].ravel() for row in ("a", "bcd")]
    expected = {
        "last_hidden_state": np.concatenate(alone),
        "last_hidden_state.lod": [0, 3, 8],
        "pooled_output": np.concatenate([embedding("a"), embedding("bcd")]),
    }
    assert_same({name: list(map(float, values.split())) for name, values in lines}, expected)
    assert server.metric("worker_restarts_total") == 0

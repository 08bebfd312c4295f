"""SimpleServer's `tokenizer_name` as a name on the Hugging Face hub."""

import json

import pytest

from tests.support.models import build, save

pytestmark = pytest.mark.real


def test_a_tokenizer_comes_from_the_hub(serve, tmp_path):
    save(build("(int64[N, L] input_ids) => (int64[N, L] seen) { seen = Identity(input_ids) }"), tmp_path / "echo.onnx")
    (tmp_path / "server.py").write_text(
        "from opserve_server.simple_server import *\n"
        "app = SimpleServer()\n"
        "app.register('echo', 'echo.onnx', 'hf:google-bert/bert-base-uncased', CustomModelHandler, None)\n"
    )
    body = json.dumps({"data": {"text": ["Hello world", "hello"]}})
    reply = serve("--app", "server:app", cwd=tmp_path).request("POST", "/echo", body)
    assert reply.result == {"seen": [[101, 7592, 2088, 102], [101, 7592, 102]]}

"""The usual model.py, which tokenises with transformers. That library cannot be installed beside opserve."""

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support.models import build
from tests.support.python_models import add_python, ends
from tests.support.servers import ROOT
from tests.support.triton import add_model, connect, inputs_for, step

pytestmark = pytest.mark.real

METHODS = """
    def initialize(self, args):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(os.path.join(args["model_repository"], args["model_version"]))

    def execute(self, requests):
        texts = ([text.decode() for text in read(request)] for request in requests)
        return [reply(self.tokenizer(each, return_tensors="np")["input_ids"].ravel()) for each in texts]
"""


def test_transformers_tokenises_for_an_onnx_model(serve, tmp_path):
    version = add_python(tmp_path / "models", "tokenizer", METHODS, ends("STRING", "INT64")) / "1"
    (version / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\nworld\n##s\n")
    (version / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    add_model(tmp_path / "models", "negate", ends("INT64"), build("(int64[N] x) => (int64[N] y) { y = Neg(x) }"))
    steps = f"{step('tokenizer', {'x': 'x'}, {'y': 'ids'})}, {step('negate', {'x': 'ids'}, {'y': 'y'})}"
    config = f'platform: "ensemble" {ends("STRING", "INT64")} ensemble_scheduling {{ step [{steps}] }}'
    server = serve(f"--model={add_model(tmp_path / 'models', 'text', config)}", f"--python-env={ROOT}/.venv-reference")
    with connect(triton, server) as client:
        result = client.infer("text", inputs_for(triton, x=np.array([b"Hello worlds!"], object)))
    assert result.as_numpy("y").tolist() == [-2, -5, -6, -7, -1, -3]

"""A LightSeq user's config.pbtxt on a converted t5-small, through Triton's own client."""

import json
import subprocess

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http

from benchmarks.processes import Running
from tests.support.docs import code_blocks
from tests.support.servers import ROOT
from tests.support.triton import add_model, connect, inputs_for

pytestmark = pytest.mark.real
[LIGHTSEQ] = code_blocks("docs/triton.md", "pbtxt")
SENTENCES = ["The house is wonderful.", "Good morning.", "We will meet at the station tomorrow, if it does not rain."]
END = 1
# Gives padded source ids, and transformers' translations, which start with a pad.
REFERENCE = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
texts = [f"translate English to German: {text}" for text in sys.argv[1:]]
sources = tokenizer(texts, padding=True, return_tensors="pt")
best = model.generate(**sources, num_beams=4, length_penalty=0.0, early_stopping="never", max_new_tokens=50)
print(json.dumps([sources.input_ids.tolist(), best.tolist(), tokenizer.batch_decode(best, skip_special_tokens=True)]))
"""


def until_end(ids):
    return ids[: ids.index(END)]


@pytest.mark.release
def test_tritonclient_gets_translations_from_a_server_that_starts_small(serve, tmp_path):
    command = [ROOT / ".venv-reference/bin/python", "-c", REFERENCE, *SENTENCES]
    sources, expected, texts = json.loads(subprocess.check_output(command))
    assert texts[0] == "Das Haus ist wunderbar."
    (add_model(tmp_path, "transformer", LIGHTSEQ, versions=()) / "1").symlink_to(ROOT / ".exports/t5-small")
    server = serve("--model-repository", tmp_path)
    assert Running(psutil.Process(server.process.pid), "", 0).memory_mb() < 1500

    for api in (triton_http, triton_grpc):
        with connect(api, server) as client:
            inputs = inputs_for(api, **{"src_ids:0": np.int32(sources)})
            ids = client.infer("transformer", inputs, parameters={"length_penalty": 0}).as_numpy("trg_ids:0")
        assert (ids.dtype, ids.shape[:2]) == (np.int32, (3, 4))
        assert [until_end(row) for row in ids[:, 0].tolist()] == [until_end(row[1:]) for row in expected]

"""Published models, converted and served with no configuration, against transformers."""

import json
import subprocess

import numpy as np
import pytest

from opserve.testing import LocalPipeline
from tests.support.servers import ROOT

pytestmark = [pytest.mark.real, pytest.mark.release]
TEXTS = ["The old bridge over the river", "Grüße aus 東京, and"]
START = """
import json, sys, torch, transformers
torch.set_grad_enabled(False)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
inputs = [tokenizer(text, return_tensors="pt") for text in sys.argv[2:]]
"""
ENCODE = """
model = transformers.AutoModel.from_pretrained(sys.argv[1])
print(json.dumps([model(**each).last_hidden_state[0].tolist() for each in inputs]))
"""
GENERATE = """
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
outputs = [model.generate(**each, do_sample=False, max_new_tokens=16)[0, each.input_ids.shape[1]:] for each in inputs]
print(json.dumps([output.tolist() for output in outputs]))
"""


def original(program, repository):
    command = [ROOT / ".venv-reference/bin/python", "-c", START + program, repository, *TEXTS]
    return json.loads(subprocess.check_output(command))


def test_xlm_roberta_gives_the_hidden_states_of_transformers():
    with LocalPipeline(source=str(ROOT / ".exports/xlm-roberta")) as model:
        for text, expected in zip(TEXTS, original(ENCODE, "FacebookAI/xlm-roberta-base"), strict=True):
            [served] = model.predict({"words": text}, "last_hidden_state")["last_hidden_state"]
            np.testing.assert_allclose(served, expected, rtol=0, atol=1e-3)


def test_distilgpt2_continues_two_texts_at_once_as_transformers_does():
    with LocalPipeline(source=str(ROOT / ".exports/distilgpt2")) as model:
        served = model.predict({"words": TEXTS}, parameters={"temperature": 0, "max_tokens": 16})
    assert served["ids"][:, 0].tolist() == original(GENERATE, "distilbert/distilgpt2")

"""The `openai` package on SmolLM2 and MiniLM."""

import json
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

from tests.support.docs import code_blocks, run_block
from tests.support.openai_api import connect
from tests.support.servers import FREE_PORTS, ROOT, Server
from tests.support.texts import TEXTS

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


@pytest.fixture(scope="module")
def server():
    server = Server("serve", *FREE_PORTS, "--model", ROOT / ".exports/smollm2", "--max-model-len", 256)
    try:
        yield server.ready()
    finally:
        server.stop()


def test_the_documented_schema_and_tool_work_on_smollm2(server):
    page = "docs/structured-output.md"
    printed = run_block([sys.executable, "-c"], "\n".join(code_blocks(page, "python")), server)
    city, call, answer = printed.split("\n", 2)
    assert ("name='Paris'" in city, call) == (True, "get_weather {'city': 'Paris'}")
    assert answer.strip()


def test_predict_passes_a_schema(server):
    schema = {"type": "array", "items": {"enum": ["é", "🦀"]}, "minItems": 2, "maxItems": 2}
    command = [sys.executable, "-m", "opserve_server", "predict", "--server", server.grpc, "--fetch", "text"]
    command += ["--feed", '{"words": "Crabs:"}', "--parameters", json.dumps({"json_schema": schema})]
    [text] = json.loads(subprocess.check_output(command))["result"]["text"]
    jsonschema.validate(json.loads(text), schema)


def test_smollm2_chats_and_completes(server):
    printed = run_block([sys.executable, "-c"], code_blocks("docs/openai.md", "python")[0], server)
    assert "Paris" in printed
    with connect(server) as api:
        messages = [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]
        reply = api.chat.completions.create(model="smollm2", messages=messages, temperature=0, logprobs=True)
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == (printed, "stop")
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == printed

        [choice] = api.completions.create(model="smollm2", prompt="1, 2, 3, 4,", temperature=0, stop=" 8").choices
        assert (choice.text, choice.finish_reason) == (" 5, 6, 7,", "stop")

        # Each of these characters takes several tokens.
        options = {"model": "smollm2", "prompt": "龘🦀" * 8, "temperature": 0, "max_tokens": 24, "logprobs": 0}
        choices = [chunk.choices[0] for chunk in api.completions.create(**options, stream=True)]
        assert "".join(choice.text for choice in choices).startswith("龘🦀龘🦀")
        assert choices[0].logprobs.tokens[0].startswith("bytes:")


def test_minilm_gives_sentence_transformers_vectors_and_true_usage(bert, reference):
    with connect(bert) as api:
        reply = api.embeddings.create(model="bert", input=TEXTS, extra_body={"truncate": True})
        np.testing.assert_allclose([item.embedding for item in reply.data], reference["vectors"], atol=1e-5)
        # [CLS] hello [SEP], and a text that is cut to the model's 256 tokens.
        reply = api.embeddings.create(model="bert", input=["hello", TEXTS[-1]], extra_body={"truncate": True})
        assert (reply.usage.prompt_tokens, reply.truncated_rows) == (3 + 256, [1])

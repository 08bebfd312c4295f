"""all-MiniLM-L6-v2, against sentence-transformers."""

import base64
import json
import subprocess

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.constants import HF_HOME

from benchmarks import workloads
from tests.support.models import direct
from tests.support.servers import ROOT, free_port
from tests.support.texts import PAIRS, TEXTS

pytestmark = pytest.mark.real
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
CUT = {"truncate": True}


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_each_text_alone_over_http(bert, reference):
    for text, vector in zip(TEXTS, reference["vectors"], strict=True):
        assert_close(
            bert.predict("bert", [{"words": text}], ["pooled_output"], parameters=CUT).result["pooled_output"], [vector]
        )


def test_a_long_text_is_refused(bert):
    assert "has 2002 tokens, but the limit is 256" in bert.predict("bert", {"words": "word " * 2000}).error(400)


def test_all_texts_at_once_over_grpc(bert, reference):
    with bert.client() as client:
        assert_close(
            client.predict({"words": TEXTS}, "pooled_output", parameters=CUT)["pooled_output"], reference["vectors"]
        )


def test_pairs_are_tokenised_as_transformers_does(bert, reference):
    file = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    for row, (first, second) in enumerate(PAIRS):
        expected = direct(file, {name: np.array([rows[row]]) for name, rows in reference["pairs"].items()})
        result = bert.predict("bert", {"text": first, "text_pair": second}, "last_hidden_state", parameters=CUT).result
        assert_close(result["last_hidden_state"], expected["last_hidden_state"])


def test_a_vocab_txt_gives_the_same_vectors(serve, reference):
    vocabulary = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt")
    server = serve("--no-proxy", "--model", f"hf:{REPOSITORY}", "--tokenizer", vocabulary, "--max-length", 256)
    with server.client() as client:
        assert_close(
            client.predict({"words": TEXTS}, "pooled_output", parameters=CUT)["pooled_output"], reference["vectors"]
        )


def test_ids_and_lengths_are_checked_against_the_models_tables(bert):
    def refusal(ids, segment=0):
        feed = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": [segment] * len(ids)}
        return bert.predict("bert", feed).error(400)

    assert "from 0 to 30521" in refusal([101, 30522])
    assert "from 0 to 1" in refusal([101], segment=2)
    assert "at most 512" in refusal([101] * 513)


def test_a_first_start_shows_progress_and_a_second_needs_no_network(serve, reference, tmp_path):
    cache = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_PROGRESS_BARS": "0"}
    assert "100%" in serve("--no-proxy", env=cache).log
    server = serve(env=cache | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert_close(server.predict("bert", {"words": "hello"}).result["pooled_output"], reference["vectors"][:1])


def test_grpcurl_needs_no_proto_file(bert, reference):
    words = {"name": "words", "dtype": "STRING", "shape": [1], "data": base64.b64encode(b"\5\0\0\0hello").decode()}
    request = json.dumps({"inputs": [words], "fetch": ["pooled_output"]})
    command = [ROOT / ".tools/3.12/bin/grpcurl", "-plaintext", "-d", request, bert.grpc, "opserve.v1.Inference/Predict"]
    [output] = json.loads(subprocess.check_output(command))["outputs"]
    assert_close(np.frombuffer(base64.b64decode(output["data"]), "<f4"), reference["vectors"][0])


def test_int8_is_close_to_fp32_and_the_same_alone_or_in_company(serve, bert, background, tmp_path):
    passages = workloads.text().samples[:128]
    server = serve("--no-proxy", "--precision", "int8", env={"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": HF_HOME})
    with server.client() as client, bert.client() as exact:
        alone = np.concatenate([client.predict({"words": text})["pooled_output"] for text in passages])
        calls = [background(client.predict, {"words": text}, "pooled_output") for text in passages]
        assert_close(np.concatenate([call.result()["pooled_output"] for call in calls]), alone)
        assert_close(client.predict({"words": passages}, "pooled_output")["pooled_output"], alone)
        assert (exact.predict({"words": passages})["pooled_output"] * alone).sum(1).mean() > 0.995
        assert client.metadata().merges_callers


def test_the_published_per_tensor_model_is_not_merged(serve):
    with serve("--no-proxy", "--model", f"hf:{REPOSITORY}/onnx/model_quantized.onnx").client() as client:
        assert not client.metadata().merges_callers
        assert "DynamicQuantizeLinear" in client.metadata().batching

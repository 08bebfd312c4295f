"""Tiny models that transformers and sentence-transformers saved, against those libraries' own answers."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from opserve_protos.errors import TextTooLong
from tests.server.conftest import pipeline  # noqa: F401
from tests.support.servers import ROOT
from tests.support.text_files import ask, save_token_echo

pytestmark = pytest.mark.real
TEXTS = ["Hello, hello a", " Café 你好 ``x''!  ", "a\tb\n  c ", "newword aNewword", "a b c d e f g h " * 4]
PAIRS = [("Hello a", "b c"), ("a b c " * 9, "d e"), ("a b c " * 9, "d e f g " * 9)]
MAX_LENGTH, POSITIONS = 21, 18
CONFIG = "tokenizer_config.json"
ADDED = {"content": "newword", "normalized": True, "single_word": True, "special": False}
TOKENIZERS = {
    **{
        f"{kind} in {layout}": (kind, layout, {})
        for kind in ("Bert", "DistilBert", "MPNet")
        for layout in ("tokenizer.json", "vocab.txt")
    },
    **{kind: (kind, "tokenizer.json", {}) for kind in ("Roberta", "XLMRoberta", "T5", "Albert", "DebertaV2")},
    **{
        f"{kind} with {fields}": (kind, "tokenizer.json", {CONFIG: fields})
        for kind, fields in [
            ("Bert", {"do_lower_case": False, "tokenize_chinese_chars": False}),
            ("Bert", {"strip_accents": False, "truncation_side": "left", "padding_side": "left"}),
            ("Bert", {"model_input_names": ["input_ids", "attention_mask"], "add_eos_token": True}),
            ("Bert", {"added_tokens_decoder": {"500": ADDED}, "cls_token": "[MASK]"}),
            ("Roberta", {"add_prefix_space": True}),
            ("Albert", {"do_lower_case": False, "keep_accents": True}),
            ("DebertaV2", {"do_lower_case": True, "add_prefix_space": False}),
        ]
    },
    "older side files": (
        "Bert",
        "vocab.txt",
        {"added_tokens.json": {"newword": 500}, "special_tokens_map.json": {"sep_token": {"content": "[MASK]"}}},
    ),
    "a cut in tokenizer.json": (
        "Bert",
        "tokenizer.json",
        {
            "tokenizer.json": {
                "truncation": {"direction": "Left", "max_length": 5, "strategy": "LongestFirst", "stride": 0}
            }
        },
    ),
}
ARCHITECTURES = {
    "bert": {"kind": "Bert"},
    "mpnet": {"kind": "MPNet"},
    "roberta": {"kind": "Roberta"},
    "roberta with position_ids": {"kind": "Roberta", "positions": True},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text_models")
    job = {"folder": str(folder), "texts": TEXTS, "pairs": PAIRS, "max_length": MAX_LENGTH, "positions": POSITIONS}
    job |= {"tokenizers": TOKENIZERS, "architectures": ARCHITECTURES}
    command = [ROOT / ".venv-reference/bin/python", Path(__file__).with_name("reference_text_models.py")]
    subprocess.run(command, input=json.dumps(job), text=True, check=True)
    return folder


@pytest.fixture
def expected(saved, name):
    return json.loads((saved / "answers.json").read_text())[name]


@pytest.fixture
def load(saved, name, pipeline):  # noqa: F811
    return lambda **settings: pipeline(source=str(saved / name), **settings)


def pairs():
    return dict(zip(("text", "text_pair"), zip(*PAIRS, strict=True), strict=True))


@pytest.mark.parametrize("name", TOKENIZERS)
def test_texts_and_pairs_get_transformers_tokens(saved, name, load, expected):
    save_token_echo(saved / name)
    model = load(max_length=MAX_LENGTH, truncate=True)
    for feed, tokens in zip(({"words": TEXTS}, pairs()), expected, strict=True):
        result = ask(model, **feed)
        assert result["ids"].tolist() == tokens["input_ids"]
        assert result["seen"].tolist() == tokens["attention_mask"]
        # transformers 5 drops ALBERT's segments, which it was trained with.
        if "Albert" not in name:
            np.testing.assert_array_equal(result["segments"], tokens.get("token_type_ids", 0))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_limit_is_the_longest_text_that_the_architecture_runs_on(load, expected):
    model = load()
    with pytest.raises(TextTooLong, match=f"the limit is {expected['length']};"):
        ask(model, words=["a " * 99])
    result = ask(model, {"truncate": True}, words=["a " * 99])
    np.testing.assert_allclose(result["last_hidden_state"], expected["vectors"], atol=1e-4)


@pytest.mark.parametrize("name", ["dense", "activations", "residual", "prompts", "prompt left out", "oldest layout"])
def test_embeddings_are_those_of_sentence_transformers(load, expected):
    model = load(truncate=True)
    for prompt_name, vectors in expected:
        result = ask(model, {"prompt_name": prompt_name}, words=TEXTS)
        np.testing.assert_allclose(result["pooled_output"], vectors, atol=1e-4)
        assert model.outputs["pooled_output"].shape[1] in (len(vectors[0]), -1)


@pytest.mark.parametrize(
    "name", ["saved sigmoid", "saved identity", "saved with three classes", "in config.json", "in the oldest field"]
)
def test_scores_are_those_of_the_cross_encoder(load, expected):
    result = ask(load(truncate=True), {"top_k": 3}, **pairs())
    np.testing.assert_allclose(result["scores"], -np.sort(-np.array(expected)), atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "gpt2 with no padding"])
def test_a_decoder_classifies_each_row_by_its_own_last_token(load, expected):
    np.testing.assert_allclose(ask(load(), words=TEXTS)["logits"], expected, atol=1e-4)

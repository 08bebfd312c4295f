"""`text_reader` and `pool`."""

import json

import numpy as np
import pytest

from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from tests.support.models import (
    VOCABULARY,
    assert_same,
    build,
    direct,
    embedding,
    encoder,
    random,
    save,
    save_encoder,
    token_feed,
)
from tests.support.text_files import modules

CLEAN_VOCABULARY = "\n".join(VOCABULARY) + "\n"


def texts(*rows):
    return np.array(rows, object)


@pytest.fixture(autouse=True)
def _encoder(tmp_path):
    save_encoder(tmp_path)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN_VOCABULARY.encode("utf-8-sig"),
        CLEAN_VOCABULARY.replace("\n", "\r\n").encode(),
        CLEAN_VOCABULARY.replace("\n", " \n").encode(),
        CLEAN_VOCABULARY.strip().encode(),
    ],
    ids=["bom", "crlf", "trailing spaces", "no last newline"],
)
def test_a_vocabulary_as_people_save_it_gives_the_same_ids(pipeline, tmp_path, saved):
    (tmp_path / "vocab.txt").write_bytes(saved)
    np.testing.assert_allclose(
        pipeline(source=".")(words=texts("Hello z"))["pooled_output"], [embedding(["hello", "z"])], atol=1e-6
    )


@pytest.mark.parametrize(
    ("saved", "cause"),
    [(b"\n" + CLEAN_VOCABULARY.encode(), "line 1 is blank"), (b"a\nb\n", "it lacks"), (b"\xff\xfe", "not UTF-8")],
)
def test_a_vocabulary_that_would_mislead_is_refused(pipeline, tmp_path, saved, cause):
    (tmp_path / "vocab.txt").write_bytes(saved)
    with pytest.raises(StartupError, match=cause):
        pipeline(source=".", tokenizer="vocab.txt")


def test_a_pair_is_cut_from_its_longer_text(pipeline):
    result = pipeline(source=".", max_length=8, truncate=True)(text=texts("a b c d e f g"), text_pair=texts("x y"))
    np.testing.assert_allclose(result["pooled_output"], [embedding("abc", "xy")], atol=1e-6)


def test_a_max_length_past_the_position_table_is_refused(pipeline):
    with pytest.raises(StartupError, match="max_length is 17, but the model takes at most 16"):
        pipeline(source=".", max_length=17)


def test_inputs_are_filled_in_the_models_own_types_and_fixed_shapes(pipeline, tmp_path):
    signature = "(int32[N, 5, 1] src_ids, float[N, 5, 1] input_mask, int64[N, 5, 1] pos_ids)"
    outputs = "(int32[N, 5, 1] a, float[N, 5, 1] b, int64[N, 5, 1] c)"
    body = "{ a = Identity(src_ids)  b = Identity(input_mask)  c = Identity(pos_ids) }"
    save(build(f"{signature} => {outputs} {body}"), tmp_path / "model.onnx")
    result = pipeline(source=".", pipeline=[{"op": "text_reader"}, {"op": "infer"}])(words=texts("hello"))
    expected = {"a": [2, 5, 3, 0, 0], "b": [1, 1, 1, 0, 0], "c": [0, 1, 2, 0, 0]}
    assert_same(result, {name: np.reshape(row, (1, 5, 1)) for name, row in expected.items()})


@pytest.mark.parametrize("feed", [{}, {"words": texts("a"), "text": texts("a")}, {"text_pair": texts("a")}])
def test_a_request_needs_one_text_or_all_the_tokens(pipeline, feed):
    with pytest.raises(InvalidArgument, match="the request has"):
        pipeline(source=".")(**feed)


@pytest.mark.parametrize(
    ("switch", "reduce"),
    [
        ("cls_token", lambda vectors: vectors[0]),
        ("lasttoken", lambda vectors: vectors[-1]),
        ("max_tokens", lambda vectors: vectors.max(0)),
        ("mean_tokens", lambda vectors: vectors.mean(0)),
        ("mean_sqrt_len_tokens", lambda vectors: vectors.sum(0) / len(vectors) ** 0.5),
        ("weightedmean_tokens", lambda vectors: np.average(vectors, 0, range(1, len(vectors) + 1))),
    ],
)
def test_pooling_follows_the_sentence_transformers_files_and_ignores_padding(pipeline, tmp_path, switch, reduce):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{switch}": True}))
    (tmp_path / "modules.json").write_text(json.dumps(modules("Pooling")))
    expected = [reduce(direct(encoder(), token_feed(row))["last_hidden_state"][0]) for row in ("a", "abcd")]
    np.testing.assert_allclose(pipeline(source=".")(words=texts("a", "a b c d"))["pooled_output"], expected, atol=1e-5)


def test_pooling_finds_a_mask_that_has_an_alias(pipeline):
    result = pipeline(source=".", inputs={"attention_mask": {"alias": "seen"}})(words=texts("a", "a b c d"))
    np.testing.assert_allclose(result["pooled_output"], [embedding("a"), embedding("abcd")], atol=1e-6)


def test_no_embedding_is_offered_if_an_unknown_input_could_be_a_mask(pipeline, tmp_path):
    text = """(int64[N, L] input_ids, int64[N, L] keep) => (float[N, L, 8] last_hidden_state)
        { ids = Mul(input_ids, keep)  last_hidden_state = Gather(table, ids) }"""
    save(build(text, table=random(39, 8)), tmp_path / "model.onnx")
    assert list(pipeline(source=".").outputs) == ["last_hidden_state", "prompt_tokens"]


def test_a_foreign_tokenizer_beside_a_model_is_passed_over_but_a_broken_one_is_not(pipeline, tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": {"type": "Phonemes"}}')
    with pytest.raises(InvalidArgument, match="no text: cannot load the tokenizer tokenizer"):
        pipeline(source=".")(words=texts("a"))
    (tmp_path / "tokenizer.json").write_text('{"model": {"ty')
    with pytest.raises(StartupError, match="cannot load the tokenizer"):
        pipeline(source=".")


def test_a_model_with_no_mask_runs_texts_of_different_lengths_apart(pipeline, tmp_path):
    model = build(
        "(int64[N, L] text) => (float[N, 8] y) { a = Gather(table, text)  y = ReduceMean<keepdims = 0>(a, one) }",
        table=random(39, 8),
        one=[1],
    )
    save(model, tmp_path / "model.onnx")
    expected = [direct(model, {"text": token_feed(row)["input_ids"]})["y"][0] for row in ("a", "abc")]
    assert_same(pipeline(source=".")(words=texts("a", "a b c")), {"y": expected})


def test_two_text_models_can_follow_each_other(pipeline):
    reading = [{"op": "text_reader"}, {"op": "infer"}]
    model = pipeline(source=".", pipeline=[*reading, *reading, {"op": "pool"}])
    np.testing.assert_allclose(model(words=texts("a"))["pooled_output"], [embedding("a")], atol=1e-6)

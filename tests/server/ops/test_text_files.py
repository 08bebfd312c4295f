"""What a text model's side files mean. tests/real/test_text_models.py compares more with their own libraries."""

import json

import numpy as np
import pytest

from opserve_protos.errors import InvalidArgument, TextTooLong
from opserve_server.base.errors import StartupError
from tests.support.models import build, random, save, save_encoder, token_feed
from tests.support.text_files import ask, modules, save_token_echo, write_files

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
MODEL_FILE, CONFIG = "config_sentence_transformers.json", "tokenizer_config.json"
PROMPTS = {MODEL_FILE: {"prompts": {"query": "h ", "marked": "[SEP] "}, "default_prompt_name": "query"}}
POOLING = {"modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode": "mean"}}


@pytest.fixture
def echo(pipeline, tmp_path):
    def load(files=None, vocabulary=VOCABULARY, **settings):
        save_token_echo(tmp_path)
        (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
        write_files(tmp_path, files or {})
        return pipeline(source=".", **settings)

    return load


def ids(model, text, **parameters):
    return ask(model, parameters, words=[text])["ids"][0].tolist()


def test_a_long_text_is_refused_with_both_lengths_unless_a_cut_is_asked_for(echo):
    texts = ["a", "a b c d e f g h", "a b c d"]
    with pytest.raises(TextTooLong, match=r'row 1 of "words" has 10 tokens, but the limit is 6;.*"truncate": true'):
        ask(echo(max_length=6), words=texts)
    for result in (
        ask(echo(max_length=6), {"truncate": True}, words=texts),
        ask(echo(max_length=6, truncate=True), words=texts),
    ):
        assert (result["ids"][1].tolist(), result.truncated_rows) == ([2, 5, 6, 7, 8, 3], (1,))
    with pytest.raises(TextTooLong):
        ask(echo(max_length=6, truncate=True), {"truncate": False}, words=texts)


def test_truncation_side(echo):
    model = echo({CONFIG: {"truncation_side": "left", "model_max_length": 6}})
    assert ids(model, "a b c d e f g h", truncate=True) == [2, 9, 10, 11, 12, 3]


@pytest.mark.parametrize(("model_type", "limit"), [("bert", 514), ("roberta", 512), ("modernbert", 514)])
def test_config_json_gives_the_limit_where_the_graph_has_no_table(echo, model_type, limit):
    model = echo(
        {
            "config.json": {"model_type": model_type, "max_position_embeddings": 514},
            CONFIG: {"tokenizer_class": "BertTokenizer"},
        }
    )
    with pytest.raises(TextTooLong, match=f"the limit is {limit};"):
        ids(model, "a " * 600)


def test_a_text_that_spells_a_special_token_stays_text(echo):
    assert ids(echo(), "a [SEP] b") == [2, 5, 1, 1, 1, 6, 3]
    reader = {"op": "text_reader", "special_tokens": ["[SEP]"]}
    assert ids(echo(pipeline=[reader, {"op": "infer"}]), "a [SEP] [CLS]") == [2, 5, 3, 1, 1, 1, 3]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], ["</s>", 0], ["</", -9], ["s>", -9]]}, [2, 3]),
        (
            {
                "type": "BPE",
                "vocab": {"<unk>": 0, "</s>": 1, "</": 2, "s>": 3, "<": 4, "/": 5, "s": 6, ">": 7},
                "merges": ["< /", "s >", "</ s>"],
            },
            [2, 3],
        ),
        ({"type": "WordLevel", "unk_token": "<unk>", "vocab": {"<unk>": 0, "</s>": 1}}, [0]),
    ],
    ids=["Unigram", "BPE", "WordLevel"],
)
def test_a_vocabulary_that_holds_a_special_token_as_a_piece_does_not_give_it(echo, model, expected):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [{"id": id, "content": content, **flags} for id, content in enumerate(("<unk>", "</s>"))]
    document = {"version": "1.0", "added_tokens": added, "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    assert ids(echo({"tokenizer.json": document}), "</s>") == expected


def test_a_model_that_fills_masks_is_told_where_they_are(echo, pipeline, tmp_path):
    assert 4 not in ids(echo({"config.json": {"architectures": ["BertForMaskedLM"]}}), "[MASK]")
    save(
        build("(int64[N, L] input_ids) => (int64[N, L] logits) { logits = Identity(input_ids) }"),
        tmp_path / "model.onnx",
    )
    assert ask(pipeline(source="."), words=["[MASK] [SEP]"])["logits"].tolist() == [[2, 4, 1, 1, 1, 3]]


def test_prompts(echo):
    model = echo(PROMPTS)
    assert ids(model, "a") == [2, 12, 5, 3]
    assert ids(model, "a", prompt="") == [2, 5, 3]
    assert ids(model, "a", prompt_name="marked") == [2, 3, 5, 3]
    assert ids(model, "a", prompt="[SEP] ") == [2, 1, 1, 1, 5, 3]
    with pytest.raises(InvalidArgument, match='did you mean "query"'):
        ids(model, "a", prompt_name="qery")


@pytest.mark.parametrize("files", [{}, {"config.json": {"model_type": "mpnet"}}])
def test_mpnets_vocabulary_gives_its_own_markers(echo, files):
    model = echo(files, ["<s>", "<pad>", "</s>", "<unk>", *VOCABULARY])
    assert ask(model, words=["a b", "a"])["ids"].tolist() == [[0, 9, 10, 2], [0, 9, 2, 1]]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({CONFIG: {"tokenizer_class": "BertJapaneseTokenizer"}}, 'tokenizer_class is "BertJapaneseTokenizer"'),
        ({CONFIG: {"tokenizer_class": "ErnieMTokenizer"}}, 'tokenizer_class is "ErnieMTokenizer"'),
        ({"config.json": {"model_type": "roformer"}}, "RoFormerTokenizer"),
        ({CONFIG: {"auto_map": {"AutoTokenizer": ["mine.Tokenizer", None]}}}, "auto_map"),
        ({CONFIG: {"padding_side": "both"}}, "padding_side"),
        ({MODEL_FILE: {"default_prompt_name": "query"}}, "default_prompt_name"),
        ({MODEL_FILE: {"model_type": "ColBERT"}}, "model_type"),
        ({"modules.json": [{"type": "custom_st.Transformer"}]}, "custom_st.Transformer"),
        ({"sentence_bert_config.json": {"processing_kwargs": {"text": {"max_length": 4}}}}, "processing_kwargs"),
        ({"sentence_bert_config.json": {"modality_config": {"message": {}}}}, "modality_config.message"),
    ],
)
def test_a_field_that_cannot_be_followed_fails_text_but_not_tokens(echo, files, cause):
    model = echo(files)
    with pytest.raises(InvalidArgument, match=cause):
        ids(model, "a")
    assert model(**token_feed("a"))["ids"].tolist() == token_feed("a")["input_ids"].tolist()
    with pytest.raises(StartupError, match=cause):
        echo(files, pipeline=[{"op": "text_reader"}, {"op": "infer"}])


def test_sentencepiece_pieces_are_not_read_as_wordpiece(echo):
    with pytest.raises(InvalidArgument, match="sentencepiece"):
        ids(echo({}, [*VOCABULARY, "\u2581the"]), "the")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": modules("Pooling", "Dense")}, "2_Dense lacks its config.json or model.safetensors"),
        ({"modules.json": modules("Pooling", "Router")}, '"Router"'),
        ({"modules.json": modules("WeightedLayerPooling", "Pooling")}, '"WeightedLayerPooling"'),
        ({"1_Pooling/config.json": {}}, "1_Pooling/config.json is missing"),
        ({"1_Pooling/config.json": {"pooling_mode": "median"}}, 'pooling_mode is "median"'),
        ({MODEL_FILE: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        (
            {
                "modules.json": modules("Pooling", "Normalize"),
                "2_Normalize/config.json": {"module_input_name": "token_embeddings"},
            },
            "module_input_name",
        ),
    ],
)
def test_an_embedding_that_cannot_be_made_is_refused_by_name(pipeline, tmp_path, files, cause):
    write_files(save_encoder(tmp_path), POOLING | files)
    model = pipeline(source=".")
    assert list(ask(model, words=["a"])) == ["last_hidden_state"]
    with pytest.raises(InvalidArgument, match=cause):
        ask(model, fetch=("pooled_output",), words=["a"])


def test_a_graph_that_pools_is_not_pooled_again(echo, pipeline, tmp_path):
    echo(POOLING | {MODEL_FILE: {"truncate_dim": 3}})
    graph = """(int64[N, L] input_ids) => (float[N, L, 8] token_embeddings, float[N, 8] sentence_embedding) {
        token_embeddings = Gather(table, input_ids)
        sentence_embedding = ReduceMax<keepdims = 0>(token_embeddings, one) }"""
    table = random(len(VOCABULARY), 8)
    save(build(graph, table=table, one=[1]), tmp_path / "model.onnx")
    result = ask(pipeline(source="."), words=["a"])
    for name in ("pooled_output", "sentence_embedding"):
        np.testing.assert_array_equal(result[name], [table[[2, 5, 3]].max(0)[:3]])

    write_files(tmp_path, PROMPTS | {"1_Pooling/config.json": {"include_prompt": False}})
    with pytest.raises(InvalidArgument, match="include_prompt"):
        ask(pipeline(source="."), words=["a"])


def test_padding_on_the_left_does_not_shift_a_rows_positions(pipeline, tmp_path):
    (save_encoder(tmp_path) / CONFIG).write_text(json.dumps({"padding_side": "left"}))
    model = pipeline(source=".")
    alone, together = (ask(model, words=texts)["pooled_output"][0] for texts in (["a"], ["a", "a b c"]))
    np.testing.assert_allclose(together, alone, atol=1e-6)


def test_spans_keep_their_places_when_the_start_is_cut(echo, pipeline, tmp_path):
    config = {"architectures": ["BertForTokenClassification"], "id2label": {"0": "O", "1": "B-G"}}
    echo({CONFIG: {"truncation_side": "left"}, "config.json": config})
    table = np.float32([[0, 9] if token == "g" else [9, 0] for token in VOCABULARY])
    graph = "(int64[N, L] input_ids) => (float[N, L, 2] logits) { logits = Gather(table, input_ids) }"
    save(build(graph, table=table), tmp_path / "model.onnx")
    result = ask(pipeline(source=".", max_length=5, truncate=True), words=["g a b g h"])
    assert (result["starts"].tolist(), result.truncated_rows) == ([[6]], (0,))

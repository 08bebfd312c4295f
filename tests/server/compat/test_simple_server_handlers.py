"""SimpleServer's stock handlers beside a user's own, and the tokenizer that handlers get."""

import json
import sys

import numpy as np
import pytest
from scipy.special import expit, softmax

from opserve_common.paddle.relay import SIMPLE_SERVER
from opserve_protos.errors import InvalidArgument
from opserve_server.compat.simple_server.ops.tokenizer import Tokenizer
from tests.support.models import VOCABULARY, build, random, save

WORDS = random(len(VOCABULARY), 3)
# Its inputs are in the order of transformers' exports, which is not Paddle's.
MODEL = build(
    """(int64[N, L] input_ids, int64[N, L] attention_mask, int64[N, L] token_type_ids)
        => (float[N, 3] pooled, float[N, L, 3] tokens, int64[N, L] types) {
        tokens = Gather(words, input_ids)  pooled = ReduceSum<keepdims = 0>(tokens, one)
        types = Identity(token_type_ids)
    }""",
    words=WORDS,
    one=[1],
)
APP = """
from opserve_server.simple_server import *
class Echo(BasePostHandler):
    @classmethod
    def process(cls, data, parameters):
        return data
class Shouting(CustomModelHandler):
    @classmethod
    def process(cls, predictor, tokenizer, data, parameters):
        return super().process(predictor, tokenizer, {"text": [text + "!" for text in data]}, parameters)
app = SimpleServer()
app.register("texts", ".", ".", CustomModelHandler, Echo)
app.register("tokens", ".", ".", TokenClsModelHandler, Echo)
app.register("best", ".", ".", Shouting, MultiClassificationPostHandler)
app.register("above", ".", ".", Shouting, MultiLabelClassificationPostHandler)
"""


def vectors(*tokens):
    return WORDS[[VOCABULARY.index(token) for token in ("[CLS]", *tokens, "[SEP]")]]


@pytest.fixture
def call(pipeline, tmp_path):
    save(MODEL, tmp_path / "model.onnx")
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    (tmp_path / "own_handlers.py").write_text(APP)

    def call(task, data, **parameters):
        op = "opserve_server.compat.simple_server.ops.handlers:Handlers"
        step = {"op": op, "app": f"{tmp_path}/own_handlers:app", "task": task, "source": "."}
        body = np.frombuffer(json.dumps({"data": data, "parameters": parameters}).encode(), np.uint8)
        [reply] = pipeline(tokenizer="vocab.txt", pipeline=[step])(**{SIMPLE_SERVER.takes.name: body}).values()
        return json.loads(reply.tobytes())["result"]

    yield call
    sys.modules.pop("own_handlers")


def test_a_post_handler_gets_each_output_of_unpadded_texts(call):
    data = {"text": ["a", "b c d"], "text_pair": ["x", "y"]}
    result = call("texts", data, max_seq_len=6)
    expected = [vectors("a", "[SEP]", "x").sum(0), vectors("b", "c", "[SEP]", "y").sum(0)]
    np.testing.assert_allclose(result["logits"], expected, atol=1e-5)
    assert (result["logits_2"], result["data"]) == ([[0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1]], data)
    with pytest.raises(InvalidArgument, match='"text" has 2 texts but "text_pair" has 1'):
        call("texts", data | {"text_pair": "x"})


def test_a_token_classifiers_rows_are_padded_to_one_length(call):
    result = call("tokens", {"text": [["a", "worlds"], ["b"]]}, is_split_into_words=True, return_attention_mask=True)
    assert result["attention_mask"] == [[1] * 5, [1, 1, 1, 0, 0]]
    np.testing.assert_allclose(result["logits_1"][0], vectors("a", "world", "##s"), atol=1e-6)


def test_the_stock_post_handlers_follow_a_users_model_handler(call):
    logits = np.array([vectors("a", "!").sum(0), vectors("b", "c", "!").sum(0)])
    best = call("best", ["a", "b c"])
    assert best == {
        "label": logits.argmax(1).tolist(),
        "confidence": pytest.approx(softmax(logits, 1).max(1), abs=1e-5),
    }
    limit = float(np.median(expit(logits)))
    assert call("above", ["a", "b c"], prob_limit=limit)["label"] == [
        np.flatnonzero(row > limit).tolist() for row in expit(logits)
    ]


# What ErnieTokenizer of PaddleNLP 2.8.1 gives with this vocabulary.
PADDLENLP = [
    (("Worlds [MASK]",), {}, {"input_ids": [2, 6, 10, 4, 3], "token_type_ids": [0, 0, 0, 0, 0]}),
    (
        ("a b c", "x y z"),
        {"max_length": 8},
        {"input_ids": [2, 13, 14, 15, 3, 36, 37, 3], "token_type_ids": [0, 0, 0, 0, 0, 1, 1, 1]},
    ),
    (
        (["a", "b c"],),
        {"padding": True, "return_attention_mask": True, "return_token_type_ids": False},
        {"input_ids": [[2, 13, 3, 0], [2, 14, 15, 3]], "attention_mask": [[1, 1, 1, 0], [1, 1, 1, 1]]},
    ),
    (
        ("a",),
        {"max_seq_len": 4, "pad_to_max_seq_len": True, "return_length": True},
        {"input_ids": [2, 13, 3, 0], "token_type_ids": [0, 0, 0, 0], "length": 4, "seq_len": 4},
    ),
    (
        (["a"], ["x y z"]),
        {"max_length": 6, "stride": 2, "pad_to_max_seq_len": True, "return_token_type_ids": False},
        {
            "offset_mapping": [
                [[0, 0], [0, 1], [0, 0], [0, 1], [2, 3], [0, 0]],
                [[0, 0], [0, 1], [0, 0], [4, 5], [0, 0], [0, 0]],
            ],
            "input_ids": [[2, 13, 3, 36, 37, 3], [2, 13, 3, 38, 3, 0]],
            "overflow_to_sample": [0, 0],
        },
    ),
]


@pytest.mark.parametrize(("texts", "options", "expected"), PADDLENLP)
def test_the_tokenizer_gives_what_paddlenlps_does(tmp_path, texts, options, expected):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    assert json.loads(json.dumps(Tokenizer(tmp_path / "vocab.txt")(*texts, **options))) == expected

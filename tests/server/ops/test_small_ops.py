"""`copy`, `id_reader`, `text_response`, and Paddle's names for ops."""

import numpy as np
import pytest
import yaml

from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from tests.support.models import assert_same, build, direct, encoder, house, random, save, token_feed

X = random(2, 13)
FIXED = """(int32[N, 4, 1] src_ids, float[N, 4, 1] input_mask, int64[N, 4, 1] pos_ids)
    => (int32[N, 4, 1] a, float[N, 4, 1] b, int64[N, 4, 1] c)
    { a = Identity(src_ids)  b = Identity(input_mask)  c = Identity(pos_ids) }"""


@pytest.fixture
def steps(pipeline, tmp_path):
    def make(model, text):
        save(model, tmp_path / "model.onnx")
        return pipeline(source="model.onnx", pipeline=yaml.safe_load(text))

    return make


def test_copy_gives_a_tensor_a_second_name(steps):
    model = steps(house(), "[{op: infer}, {op: copy, inputs: y, rename: {y: price}}, {op: response, outputs: price}]")
    assert_same(model(x=X), {"price": direct(house(), {"x": X})["y"]})
    with pytest.raises(StartupError, match='it copies "q"'):
        steps(house(), "[{op: infer}, {op: copy, inputs: q}]")


def test_copy_echoes_with_no_model(pipeline):
    model = pipeline(pipeline=yaml.safe_load("[{op: reader, inputs: {ids: {dtype: int64, shape: [-1]}}}, {op: copy}]"))
    assert_same(model(ids=np.array([3, 2**62])), {"ids": [3, 2**62]})


def test_id_reader_makes_what_the_request_leaves_out(steps, tmp_path):
    (tmp_path / "config.json").write_text('{"pad_token_id": 0}')
    model, pair = steps(encoder(), "[{op: id_reader}, {op: infer}]"), token_feed("ab", "c")
    assert_same(model(input_ids=pair["input_ids"], token_type_ids=pair["token_type_ids"]), direct(encoder(), pair))
    padded = model(input_ids=np.pad(token_feed("ab")["input_ids"], [(0, 0), (0, 3)]))["last_hidden_state"]
    assert_same({"last_hidden_state": padded[:, :4]}, direct(encoder(), token_feed("ab")))
    with pytest.raises(InvalidArgument, match='"attention_mask" has 1 value in a row, but "input_ids" has 6'):
        model(input_ids=pair["input_ids"], attention_mask=np.array([[1]]))


def test_id_reader_pads_to_the_models_own_length(steps):
    model = steps(build(FIXED), "[{op: id_reader, pad_id: 1}, {op: infer}]")
    expected = {"a": [0, 9, 1, 1], "b": [1, 1, 0, 0], "c": [0, 1, 0, 0]}
    result = model(src_ids=np.array([[[0], [9]]], np.int32))
    assert_same(result, {name: np.reshape(row, (1, 4, 1)) for name, row in expected.items()})
    ragged = model(**{"src_ids": np.array([7, 8, 9], np.int32), "src_ids.lod": np.array([0, 1, 3])})
    assert ragged["b"][..., 0].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0]]
    with pytest.raises(InvalidArgument, match="has 5 tokens in a row; the model takes at most 4"):
        model(src_ids=np.zeros((1, 5, 1), np.int32))


def test_text_response_offers_only_floats(steps):
    assert list(steps(build(FIXED), "[{op: infer}, {op: text_response}]").outputs) == ["b"]
    with pytest.raises(StartupError, match='"a" would be left out'):
        steps(build(FIXED), "[{op: infer}, {op: text_response, outputs: [a, b]}]")


@pytest.mark.parametrize(
    "names",
    [
        "general_reader general_copy general_infer general_response",
        "GeneralReaderOp GeneralCopyOp GeneralInferOp GeneralResponseOp",
        "general_text_reader general_infer general_text_response",
        "GeneralTextReaderOp GeneralInferOp GeneralTextResponseOp",
    ],
)
def test_paddles_op_sequences_run_under_their_own_names(steps, names):
    model = steps(house(), str([{"op": name} for name in names.split()]))
    assert_same(model(x=X), direct(house(), {"x": X}))
    assert [stage.name for stage in model.pipeline.stages if stage.name != "reader"] == names.split()

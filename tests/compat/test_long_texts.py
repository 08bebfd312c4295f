"""No dialect cuts a text in silence. The model "text" refuses a long one, and "cutting" is configured to cut it."""

import json

import grpc
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from opserve_protos.paddle import general_model_pb2 as general
from opserve_protos.paddle import pipeline_pb2 as pipeline
from opserve_protos.paddle.general_model_pb2_grpc import GeneralModelServiceStub
from opserve_protos.paddle.pipeline_pb2_grpc import PipelineServiceStub
from tests.support import openai_api, triton
from tests.support.models import POSITIONS, embedding

LONG = "b " * 99
TEXTS = [LONG, "a", LONG]
BOTH_LENGTHS = f"has 101 tokens, but the limit is {POSITIONS}"


@pytest.fixture
def channel(zoo):
    with grpc.insecure_channel(zoo.grpc, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def test_feed_and_fetch(zoo):
    assert BOTH_LENGTHS in zoo.predict("text", {"words": TEXTS}).error(400)
    assert zoo.predict("text", {"words": TEXTS}, parameters={"truncate": True}).json["truncated_rows"] == [0, 2]
    assert "truncated_rows" not in zoo.predict("cutting", {"words": "a"}).json


def test_embeddings(zoo):
    with openai_api.connect(zoo) as api:
        with pytest.raises(openai.BadRequestError, match=BOTH_LENGTHS):
            api.embeddings.create(model="text", input=TEXTS)
        for model, body in (("text", {"truncate": True}), ("cutting", {})):
            reply = api.embeddings.create(model=model, input=TEXTS, extra_body=body)
            assert reply.truncated_rows == [0, 2]
            np.testing.assert_allclose(reply.data[0].embedding, embedding("b" * (POSITIONS - 2)), atol=1e-6)


def test_simple_server(zoo):
    def call(**parameters):
        return zoo.request("POST", "/text", json.dumps({"data": {"text": TEXTS}, "parameters": parameters}))

    assert BOTH_LENGTHS in call().error(400)
    assert call(max_seq_len=8).json["truncated_rows"] == [0, 2]


@pytest.mark.parametrize("api", [triton_http, triton_grpc], ids=["http", "grpc"])
def test_open_inference(zoo, api):
    inputs = triton.inputs_for(api, words=np.array(TEXTS, object))
    with triton.connect(api, zoo) as client:
        with pytest.raises(InferenceServerException, match=BOTH_LENGTHS):
            client.infer("text", inputs)
        reply = client.infer("text", inputs, parameters={"truncate": True}).get_response()
    rows = (
        reply["parameters"]["truncated_rows"] if api is triton_http else reply.parameters["truncated_rows"].string_param
    )
    assert rows == "0,2"


def test_paddles_general_model_service(channel):
    tensor = {"alias_name": "words", "elem_type": 20, "shape": [3], "data": TEXTS}
    call, request = GeneralModelServiceStub(channel).inference, general.Request(tensor=[tensor])
    with pytest.raises(grpc.RpcError, match=BOTH_LENGTHS):
        call(request, metadata=[("x-model", "text")])
    last = call(request, metadata=[("x-model", "cutting")]).outputs[0].tensor[-1]
    assert (last.alias_name, last.int64_data) == ("truncated_rows", [0, 2])


def test_paddles_pipeline_service(channel):
    refused, cut = (
        PipelineServiceStub(channel).inference(pipeline.Request(name=name, key=["words"], value=[LONG]))
        for name in ("text", "cutting")
    )
    assert (refused.err_no, BOTH_LENGTHS in refused.err_msg) == (5000, True)
    assert (cut.key[-1], cut.value[-1]) == ("truncated_rows", "[0]")


def test_paddles_flat_body(zoo):
    assert zoo.request("POST", "/cutting/prediction", json.dumps({"words": LONG})).json["truncated_rows"] == [0]

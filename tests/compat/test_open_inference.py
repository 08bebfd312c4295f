"""The Open Inference Protocol, for models with no config.pbtxt, through Triton's own client."""

import asyncio
import gzip
import json
import queue
import random as stdlib_random
import re
import struct
import zlib

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.grpc.aio as triton_grpc_aio
import tritonclient.http as triton_http
import tritonclient.http.aio as triton_http_aio
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from opserve_protos.dtypes import TO_NUMPY
from tests.support.models import assert_same, direct, embedding, random
from tests.support.tensors import any_tensor
from tests.support.triton import connect, inputs_for
from tests.support.zoo import MODELS, NUMERIC

LENGTH = "Inference-Header-Content-Length"
X = random(3, 13)
EXPECTED = direct(MODELS["house"], {"x": X})
JSON_X = {"name": "x", "datatype": "FP32", "shape": [3, 13], "data": X.tolist()}


@pytest.fixture(params=[triton_http, triton_grpc], ids=["http", "grpc"])
def api(request):
    return request.param


@pytest.fixture
def client(api, zoo):
    with connect(api, zoo) as connected:
        yield connected


@pytest.fixture
def stub(zoo):
    with grpc.insecure_channel(zoo.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def house_outputs(result):
    return {name: result.as_numpy(name) for name in EXPECTED}


def infer(server, model, document, tail=b"", headers=None):
    head = json.dumps(document).encode()
    framing = {LENGTH: str(len(head))} if tail else {}
    return server.request("POST", f"/v2/models/{model}/infer", head + tail, framing | (headers or {}))


def error_of(reply, status):
    assert reply.status == status, reply.body[:500]
    assert list(reply.json) == ["error"]
    return reply.json["error"]


def test_health_and_metadata(api, client):
    as_json = {"as_json": True} if api is triton_grpc else {}
    assert client.is_server_live()
    assert client.is_server_ready()
    assert [client.is_model_ready(*name) for name in [("org/odd",), ("house", "1"), ("house", "2"), ("nobody",)]] == [
        *(True, True, False, False)
    ]
    assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
    metadata = client.get_model_metadata("house", **as_json)
    assert (metadata["name"], metadata["versions"], metadata["platform"]) == ("house", ["1"], "onnxruntime_onnx")
    [given] = metadata["inputs"]
    assert (given["name"], given["datatype"], list(map(int, given["shape"]))) == ("x", "FP32", [-1, 13])


def test_a_configuration_is_made_for_a_model_that_has_none(zoo):
    house, scalar = (zoo.get(f"/v2/models/{name}/config").json for name in ("house", "scalar"))
    assert (house["max_batch_size"], house["input"][0]["dims"], house["output"][0]["dims"]) == (65536, [13], [1])
    assert (house["input"][0]["data_type"], house["input"][0]["format"]) == ("TYPE_FP32", "FORMAT_NONE")
    assert (scalar["max_batch_size"], [tensor["dims"] for tensor in scalar["input"]]) == (0, [[1], [3]])


def test_inference_echoes_the_id_and_gives_what_was_asked_for(api, client):
    assert_same(house_outputs(client.infer("house", inputs_for(api, x=X))), EXPECTED)
    result = client.infer("house", inputs_for(api, x=X), "1", [api.InferRequestedOutput("z")], request_id="día 1")
    reply = result.get_response(as_json=True) if api is triton_grpc else result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("día 1", "house", "1")
    assert [output["name"] for output in reply["outputs"]] == ["z"]
    assert_same({"z": result.as_numpy("z")}, {"z": EXPECTED["z"]})


@pytest.mark.parametrize("dtype", [*NUMERIC, "bfloat16", "string"])
def test_every_type_comes_back_bit_for_bit(api, client, dtype):
    numbers = np.random.default_rng(5)
    for _ in range(4):
        array = any_tensor(dtype, numbers, least_size=1)
        array = array.reshape(array.shape or 1)
        back = client.infer("echo", inputs_for(api, **{dtype: array})).as_numpy(f"out_{dtype}")
        assert back.shape == array.shape
        if dtype == "string":
            assert [text.decode() for text in back.flat] == list(array.flat)
        else:
            assert (back.dtype, back.tobytes()) == (array.dtype, array.tobytes())


def test_json_and_binary_tensors_mix_over_http(zoo):
    a, b = random(2, 2, 3), random(2, 2, 3, seed=1)
    inputs = [triton_http.InferInput(name, [2, 2, 3], "FP32") for name in "ab"]
    inputs[0].set_data_from_numpy(a, binary_data=False)
    inputs[1].set_data_from_numpy(b)
    with connect(triton_http, zoo) as client:
        result = client.infer("ratio", inputs, outputs=[triton_http.InferRequestedOutput("y", binary_data=False)])
    assert result.get_output("y")["data"] == pytest.approx((a / b).ravel())


def test_json_may_be_flat_or_nested_and_is_exact(zoo):
    for data in (X.tolist(), X.ravel().tolist()):
        outputs = infer(zoo, "house/versions/1", {"inputs": [JSON_X | {"data": data}]}).json["outputs"]
        assert_same({tensor["name"]: np.reshape(tensor["data"], tensor["shape"]) for tensor in outputs}, EXPECTED)
    for name, datatype, data in [("uint64", "UINT64", [2**64 - 1, 0]), ("float16", "FP16", [0.5, "-Infinity"])]:
        reply = infer(zoo, "echo", {"inputs": [{"name": name, "datatype": datatype, "shape": [2], "data": data}]})
        assert reply.json["outputs"] == [{"name": f"out_{name}", "datatype": datatype, "shape": [2], "data": data}]


def test_a_large_json_tensor_is_read_and_checked(zoo):
    x = random(40, 2000)
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    for data in (x.tolist(), x.ravel().tolist()):
        [output] = infer(zoo, "wide", {"inputs": [tensor | {"data": data}]}).json["outputs"]
        assert np.array_equal(np.float32(output["data"]), -x.ravel())
    flawed = tensor | {"data": [*x.ravel().tolist()[:-1], 1e39]}
    assert "data[79999] is 1e+39" in error_of(infer(zoo, "wide", {"inputs": [flawed]}), 400)


def test_text_and_parameters_reach_the_pipeline(api, client):
    words, pooled = np.array([b"hello world"], object), [api.InferRequestedOutput("pooled_output")]
    result = client.infer("text", inputs_for(api, words=words), outputs=pooled)
    np.testing.assert_allclose(result.as_numpy("pooled_output")[0], embedding(["hello", "world"]), atol=1e-5)
    with pytest.raises(InferenceServerException, match="tokens"):
        client.infer("text", inputs_for(api, words=words * 20), parameters={"truncate": False})


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(api, client, algorithm):
    keys = (
        ["compression_algorithm"]
        if api is triton_grpc
        else [f"{way}_compression_algorithm" for way in ("request", "response")]
    )
    x = random(600, 1000)
    assert np.array_equal(
        client.infer("wide", inputs_for(api, x=x), **dict.fromkeys(keys, algorithm)).as_numpy("y"), -x
    )


def test_a_reply_is_compressed_only_if_the_caller_accepts_that(zoo):
    document = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 999], "data": [1] * 999}]}
    plain = infer(zoo, "wide", document, headers={"Accept-Encoding": "br, gzip;q=0"})
    packed = infer(zoo, "wide", document, headers={"Accept-Encoding": "gzip"})
    assert (plain.headers["Content-Encoding"], packed.headers["Content-Encoding"]) == (None, "gzip")
    assert gzip.decompress(packed.body) == plain.body


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (zlib.compress(b"{}")[:-5], 400, "ends early"),
        (zlib.compress(b"{}") + b"x", 400, "after its end"),
        (b"{}", 400, "is deflate, but the body is not"),
        (zlib.compress(bytes(65 * 2**20), 1), 413, "once decompressed"),
    ],
    ids=["short", "long", "plain", "bomb"],
)
def test_a_bad_deflate_body(zoo, body, status, cause):
    reply = zoo.request("POST", "/v2/models/house/infer", body, {"Content-Encoding": "deflate"})
    assert cause in error_of(reply, status)


def test_a_header_length_of_zero_makes_the_body_the_only_input(zoo):
    reply = zoo.request("POST", "/v2/models/wide/infer", X[0].tobytes(), {LENGTH: "0"})
    result = triton_http.InferenceServerClient.parse_response_body(reply.body, header_length=int(reply.headers[LENGTH]))
    assert np.array_equal(result.as_numpy("y"), -X[:1])
    assert "one input" in error_of(zoo.request("POST", "/v2/models/ratio/infer", bytes(24), {LENGTH: "0"}), 400)


def test_classification_orders_scores_for_each_row(api, client):
    x = np.float32([[-1, -3.3, np.nan, -3.3], [4, 3, 2, 1]])
    result = client.infer("wide", inputs_for(api, x=x), outputs=[api.InferRequestedOutput("y", class_count=3)])
    assert result.as_numpy("y").tolist() == [
        [b"3.300000:1", b"3.300000:3", b"1.000000:0"],
        [b"-1.000000:3", b"-2.000000:2", b"-3.000000:1"],
    ]
    wanted = [api.InferRequestedOutput("out_uint8", class_count=9)]
    result = client.infer("echo", inputs_for(api, uint8=np.uint8([[0, 255, 7]])), outputs=wanted)
    # An output with no batch axis is one row.
    assert result.as_numpy("out_uint8").tolist() == [b"255:1", b"7:2", b"0:0"]


def test_callback_and_future_clients(zoo):
    with connect(triton_http, zoo, concurrency=4) as client:
        for pending in [client.async_infer("house", inputs_for(triton_http, x=X)) for _ in range(4)]:
            assert_same(house_outputs(pending.get_result()), EXPECTED)
    results = queue.Queue()
    with connect(triton_grpc, zoo) as client:
        client.async_infer("house", inputs_for(triton_grpc, x=X), lambda result, error: results.put(error or result))
        assert_same(house_outputs(results.get(timeout=60)), EXPECTED)


@pytest.mark.parametrize("aio", [triton_http_aio, triton_grpc_aio], ids=["http", "grpc"])
def test_asyncio_clients_get_their_own_answers(zoo, aio):
    batches = [random(2, 13, seed=seed) for seed in range(16)]

    async def run():
        async with aio.InferenceServerClient(zoo.http if aio is triton_http_aio else zoo.grpc) as client:
            return await asyncio.gather(*(client.infer("house", inputs_for(aio, x=x)) for x in batches))

    for x, result in zip(batches, asyncio.run(run()), strict=True):
        assert_same(house_outputs(result), direct(MODELS["house"], {"x": x}))


def test_a_stream_answers_in_order_and_outlives_a_bad_request(zoo):
    results = queue.Queue()
    with connect(triton_grpc, zoo) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer("nobody", inputs_for(triton_grpc, x=X))
        for number in range(300):
            client.async_stream_infer("wide", inputs_for(triton_grpc, x=X + number), request_id=str(number))
        client.stop_stream()
    assert results.get_nowait().message().startswith("Request for unknown model")
    for number in range(300):
        result = results.get_nowait()
        assert result.get_response().id == str(number)
        assert result.get_response().parameters["triton_final_response"].bool_param
        assert np.array_equal(result.as_numpy("y"), -(X + number))


def typed(name, datatype, shape, raw=(), **contents):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(model_name="echo", inputs=[tensor], raw_input_contents=raw)


@pytest.mark.parametrize(
    ("dtype", "field"),
    {
        **{"bool": "bool", "int8": "int", "int32": "int", "int64": "int64", "uint16": "uint", "uint64": "uint64"},
        **{"float32": "fp32", "float64": "fp64"},
    }.items(),
)
def test_typed_contents(stub, dtype, field):
    array = np.nan_to_num(any_tensor(dtype, np.random.default_rng(1), least_size=1))
    datatype = np_to_triton_dtype(TO_NUMPY[dtype])
    message = typed(dtype, datatype, array.shape, **{f"{field}_contents": array.ravel().tolist()})
    assert stub.ModelInfer(message).raw_output_contents == [array.tobytes()]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (typed("int8", "INT8", [1], int_contents=[300]), "cannot hold 300"),
        (typed("int8", "INT8", [2], int_contents=[3]), "has 1 value; its shape [2] takes 2"),
        (typed("int8", "INT8", [1], int64_contents=[3]), "belong in int_contents, not int64_contents"),
        (typed("int8", "INT8", [1], [b"a"], int_contents=[3]), "contents field must not be specified"),
        (typed("int8", "INT8", [1], [b"a", b"b"]), "1 input but 2 raw_input_contents"),
        (typed("int8", "INT8", [2**40, 2**40, 0], [b""]), "the limit is"),
        (typed("float16", "FP16", [1], fp32_contents=[3]), "send it in raw_input_contents"),
        (typed("string", "BYTES", [1], bytes_contents=[b"\xff"]), "not UTF-8"),
    ],
)
def test_bad_grpc_tensors(stub, message, cause):
    with pytest.raises(grpc.RpcError) as failure:
        stub.ModelInfer(message)
    assert failure.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert cause in failure.value.details()


def test_errors_have_tritons_statuses_and_its_words_for_a_missing_model(api, client):
    x = inputs_for(api, x=X)
    shared = api.InferInput("x", [3, 13], "FP32")
    shared.set_shared_memory("region", X.nbytes)
    for call, statuses, cause in [
        (lambda: client.infer("nobody", x), "404 NOT_FOUND", "^Request for unknown model"),
        (lambda: client.infer("house", x, "7"), "404 NOT_FOUND", '^Request for unknown model.*no version "7"'),
        (lambda: client.get_model_metadata("nobody"), "404 NOT_FOUND", "^Request for unknown model"),
        (lambda: client.infer("house", inputs_for(api, x=X[:, :2])), "400 INVALID_ARGUMENT", r"expects \[-1, 13\]"),
        (lambda: client.infer("house", x, timeout=1), "504 DEADLINE_EXCEEDED", "timeout passed"),
        (lambda: client.infer("house", x, sequence_id=-4), "400 INVALID_ARGUMENT", "the sequence's id is -4"),
        (lambda: client.get_cuda_shared_memory_status(), "501 UNIMPLEMENTED", "no CUDA shared memory"),
        (lambda: client.infer("house", [shared]), "501 UNIMPLEMENTED", "--allow-client-shm"),
        (lambda: client.get_system_shared_memory_status(), "501 UNIMPLEMENTED", "--allow-client-shm"),
        (lambda: client.get_trace_settings("house"), "501 UNIMPLEMENTED", "no trace settings"),
        (lambda: client.unload_model("house"), "400 INVALID_ARGUMENT", "--model-control-mode explicit"),
    ]:
        with pytest.raises(InferenceServerException) as failure:
            call()
        assert failure.value.status().removeprefix("StatusCode.") in statuses.split()
        assert re.search(cause, failure.value.message())


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({}, "missing required field inputs"),
        ({"inputs": [JSON_X], "output": []}, 'did you mean "outputs"'),
        ({"inputs": [JSON_X | {"shape": [3, "13"]}]}, "inputs[0].shape[1]"),
        ({"inputs": [JSON_X | {"shape": [-1, 13]}]}, "give its real sizes"),
        ({"inputs": [JSON_X | {"shape": [2, 13]}]}, "has 39 values; its shape [2, 13] takes 26"),
        ({"inputs": [JSON_X | {"datatype": "float32"}]}, 'the datatypes are "BOOL"'),
        ({"inputs": [JSON_X | {"datatype": "FP64"}]}, "expects float32"),
        ({"inputs": [JSON_X | {"datatype": "INT32"}]}, "data[0][0] is"),
        ({"inputs": [JSON_X | {"data": None}]}, "has no data"),
        ({"inputs": [JSON_X | {"data": None, "parameters": {"binary_data_size": 156}}]}, f"{LENGTH} is missing"),
        ({"inputs": [JSON_X, JSON_X]}, "given twice"),
        ({"inputs": [JSON_X], "outputs": [{"name": "w"}]}, 'unknown output "w"'),
        ({"inputs": [JSON_X], "outputs": [{"name": "y", "parameters": {"classification": "2"}}]}, "a whole number"),
    ],
)
def test_bad_json_bodies(zoo, document, cause):
    assert cause in error_of(infer(zoo, "house", document), 400)


def test_every_error_under_v2_has_the_protocols_body(zoo):
    assert "takes POST" in error_of(zoo.get("/v2/models/house/infer"), 405)
    assert "there is nothing at" in error_of(zoo.get("/v2/house/prediction"), 404)
    assert '"br"' in error_of(infer(zoo, "house", {}, headers={"Content-Encoding": "br"}), 415)


def test_any_malformed_binary_body_gets_a_400(zoo):
    chance = stdlib_random.Random(6)
    before = zoo.metric("requests_total", model="echo", code="OK")
    for turn in range(400):
        texts = [chance.choice([b"", b"a", "é\0".encode(), b"word" * 9]) for _ in range(chance.randint(1, 4))]
        lengths, count = list(map(len, texts)), chance.randint(1, 6)
        shapes, sizes, length, cut = [[count], [len(texts)]], [0, 0], 0, 0
        off = chance.choice([-1, 1, 3, 2**31, 2**32 - 1 - lengths[-1]])
        flaw = turn % 8
        if flaw == 1:
            sizes[chance.randrange(2)] = off
        elif flaw == 2:
            shapes[chance.randrange(2)][0] += off
        elif flaw == 3:
            lengths[-1] = (lengths[-1] + off) % 2**32
        elif flaw == 4:
            length = chance.choice([off, 10**30])
        elif flaw == 5:
            cut = chance.choice([-3, -1, 1, 4])
        elif flaw == 6:
            sizes = [4, -4]
        elif flaw == 7:
            texts[0], lengths[0] = b"\xc3", 1
        parts = [
            struct.pack(f"<{count}i", *range(count)),
            b"".join(struct.pack("<I", size) + text for size, text in zip(lengths, texts, strict=True)),
        ]
        inputs = [
            {"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": len(part) + extra}}
            for name, datatype, shape, part, extra in zip(
                ("int32", "string"), ("INT32", "BYTES"), shapes, parts, sizes, strict=True
            )
        ]
        head = json.dumps({"inputs": inputs}).encode()
        body = head + b"".join(parts)
        body = body[:cut] if cut < 0 else body + bytes(cut)
        reply = zoo.request("POST", "/v2/models/echo/infer", body, {LENGTH: str(len(head) + length)})
        if flaw:
            assert error_of(reply, 400), body
        else:
            outputs = {tensor["name"]: tensor["data"] for tensor in reply.json["outputs"]}
            assert outputs == {"out_int32": list(range(count)), "out_string": [text.decode() for text in texts]}
    assert zoo.metric("requests_total", model="echo", code="OK") == before + 50


@pytest.mark.parametrize(
    ("more", "status", "cause"),
    [
        ({"parameters": {"sequence_start": True}}, 400, "the sequence's id is 0"),
        ({"parameters": {"priority": "high"}}, 400, '"priority" of the request is "high"'),
        ({"parameters": {"content_type": "pd"}}, 400, '"content_type" of the request is "pd"'),
        ({"inputs": [JSON_X | {"parameters": {"content_type": "base64"}}]}, 400, 'of input "x" is "base64"'),
        ({"inputs": [JSON_X | {"parameters": {"shared_memory_offset": 4}}]}, 400, "in shared memory, and has data too"),
        ({"outputs": [{"name": "y", "parameters": {"top_k": 1}}]}, 400, 'output "y" has the unknown parameter "top_k"'),
    ],
)
def test_a_parameter_that_would_have_no_effect_is_refused(zoo, more, status, cause):
    reply = zoo.request("POST", "/v2/models/house/infer", json.dumps({"inputs": [JSON_X]} | more))
    assert (reply.status, cause in reply.json["error"]) == (status, True)

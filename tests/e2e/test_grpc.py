"""The gRPC service, through generated stubs alone."""

import queue

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.models import VOCABULARY, direct, random, token_feed
from tests.support.servers import wait_until
from tests.support.zoo import MODELS

X = random(2, 13)


@pytest.fixture
def channel(zoo):
    with grpc.insecure_channel(zoo.grpc, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def request(model, inputs, **fields):
    tensors = [
        pb.Tensor(name=name, dtype=array.dtype.name.upper(), shape=array.shape, data=array.tobytes())
        for name, array in inputs.items()
    ]
    return pb.PredictRequest(model=model, inputs=tensors, **fields)


def test_predict_gives_raw_bytes(channel):
    response = InferenceStub(channel).Predict(request("house", {"x": X}, fetch=["y"], request_id="mine"))
    [y] = response.outputs
    assert (response.version, response.request_id, y.name, y.shape) == ("1", "mine", "y", [2, 1])
    np.testing.assert_allclose(np.frombuffer(y.data, "<f4"), direct(MODELS["house"], {"x": X})["y"][:, 0], 1e-5)


@pytest.mark.parametrize(
    ("message", "status", "cause"),
    [
        (request("nobody", {"x": X}), "NOT_FOUND", "unknown model"),
        (request("", {"x": X}), "INVALID_ARGUMENT", "name a model"),
        (request("house", {}), "INVALID_ARGUMENT", 'lacks the input "x"'),
        (request("house", {"x": X[0]}), "INVALID_ARGUMENT", "expects [-1, 13]; add a batch axis"),
        (request("house", {"x": np.float64(X)}), "INVALID_ARGUMENT", "is float64"),
        (request("house", {"x": X}, parameters_json="[]"), "INVALID_ARGUMENT", "must be a JSON object"),
        (request("house", {"x": X}, fetch=["q" * 20_000]), "INVALID_ARGUMENT", "unknown output"),
        (request("ratio", {"a": random(3, 2, 3), "b": random(1, 2, 3)}), "INVALID_ARGUMENT", "has 1 row"),
        (request("obey", {"x": X}, parameters_json='{"do": "fail"}'), "INTERNAL", "FileNotFoundError"),
        *(
            (
                request("tokens", token_feed("a") | {"input_ids": np.array([[2, bad, 3]])}),
                "INVALID_ARGUMENT",
                f"has the id {bad} at [0][1]; the model's table takes ids from 0 to {len(VOCABULARY) - 1}",
            )
            for bad in (len(VOCABULARY), -1, 2**32 + 100)
        ),
    ],
)
def test_a_failure_has_its_status_and_our_code(channel, message, status, cause):
    with pytest.raises(grpc.RpcError) as failure:
        InferenceStub(channel).Predict(message)
    assert failure.value.code().name == dict(failure.value.trailing_metadata())["opserve-error"] == status
    assert cause in failure.value.details()


def test_a_stream_carries_many_calls_and_outlives_a_bad_one(channel):
    calls = [{"id": n, "request": request("house" if n != 3 else "nobody", {"x": X})} for n in range(8)]
    messages = InferenceStub(channel).PredictStream(iter([pb.StreamRequest(calls=[call]) for call in calls]))
    outcomes = {reply.id: reply.WhichOneof("outcome") for message in messages for reply in message.replies}
    assert outcomes == dict.fromkeys(range(8), "response") | {3: "error"}


def test_the_size_limit_is_for_each_call_and_not_for_the_message_that_carries_it(serve):
    server = serve("--model", "builtin:example", "--max-body-size", "10000")
    small, large = (request("", {"measurements": random(rows, 4)}) for rows in (500, 700))
    calls = [{"id": n, "request": message} for n, message in enumerate([small, large, small])]
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as opened:
        stub = InferenceStub(opened)
        messages = stub.PredictStream(iter([pb.StreamRequest(calls=calls)]))
        errors = {reply.id: reply.error.message for message in messages for reply in message.replies}
        refusal = f"the request has {large.ByteSize()} bytes; the limit is 10000 (max_body_size)"
        assert errors == {0: "", 1: refusal, 2: ""}
        with pytest.raises(grpc.RpcError) as failure:
            stub.Predict(large)
        assert failure.value.details() == refusal


def test_a_stream_can_cancel_one_call(channel, tmp_path):
    started, gate = tmp_path / "started", tmp_path / "gate"
    held = request("obey", {"x": X}, parameters_json=f'{{"started": "{started}", "wait_for": "{gate}"}}')
    outgoing = queue.Queue()
    messages = InferenceStub(channel).PredictStream(iter(outgoing.get, None))
    outgoing.put(pb.StreamRequest(calls=[{"id": 1, "request": held}]))
    wait_until(started.exists)
    outgoing.put(pb.StreamRequest(cancel=[1], calls=[{"id": 2, "request": request("house", {"x": X})}]))
    outgoing.put(None)
    try:
        assert [reply.id for message in messages for reply in message.replies] == [2]
    finally:
        gate.touch()


def test_standard_health_knows_the_server_and_each_model(channel):
    stub = health_pb2_grpc.HealthStub(channel)
    for service in ("", "opserve.v1.Inference", "house"):
        assert stub.Check(health_pb2.HealthCheckRequest(service=service)).status == 1
    assert next(stub.Watch(health_pb2.HealthCheckRequest(service="house"))).status == 1
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        stub.Check(health_pb2.HealthCheckRequest(service="nobody"))


def test_reflection_lists_the_services(channel):
    assert {"opserve.v1.Inference", "grpc.health.v1.Health"} <= {
        *ProtoReflectionDescriptorDatabase(channel).get_services()
    }

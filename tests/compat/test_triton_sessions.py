"""What outlasts one request: sequences, regions of shared memory, and models that a call brought. And priorities."""

import asyncio
import json
import os
import queue
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
import yaml
from tritonclient.utils import InferenceServerException, shared_memory

import opserve_client as opserve
from tests.support.docs import code_blocks, run_block
from tests.support.models import direct, house, random
from tests.support.python_models import DECOUPLED, add_python, ends
from tests.support.servers import FREE_PORTS, ROOT, Server, wait_until, write_config
from tests.support.stateful import OPS, add_accumulator, pipeline_of
from tests.support.triton import add_simple, connect, inputs_for

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/running_total"
A, B = np.int32([[1, 9, 4, 7]]), np.int32([[1, 1, 2, 2]])
# As Triton's direct strategy allows, it keeps one sequence's state, whatever the id.
WORDS = """
    def execute(self, requests):
        [request] = requests
        if read(request, "START")[0]:
            self.heard = []
        self.heard += read(request).tolist()
        said = [read(request, "ID")[0].decode(), request.correlation_id(), request.flags(), self.heard]
        request.get_response_sender().send(reply(np.array([json.dumps(said)], object)), flags=FINAL)
"""
WORDS_CONFIG = f"""{ends("INT32", "STRING")}{DECOUPLED}
    sequence_batching {{ max_sequence_idle_microseconds: 600000000 control_input [
        {{ name: "START" control {{ kind: CONTROL_SEQUENCE_START int32_false_true: [ 0, 1 ] }} }},
        {{ name: "ID" control {{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING }} }} ] }}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    add_accumulator(folder / "first")
    add_simple(folder / "second")
    add_python(folder / "second", "words", WORDS, WORDS_CONFIG)
    (folder / "stateful_ops.py").write_text(OPS)
    models = {
        "own": {"pipeline": pipeline_of("Total")},
        "gate": {"pipeline": pipeline_of("Gate"), "priority_levels": 3},
    }
    models["example"] = yaml.safe_load((EXAMPLE / "config.yaml").read_text())["models"]["total"]
    (folder / "running_total.py").write_text((EXAMPLE / "running_total.py").read_text())
    config = write_config(folder, models, thread=1, model_control_mode="explicit", load_model="*", reload_interval=0.1)
    repositories = ("--model-repository", folder / "first", "--model-repository", folder / "second")
    switches = ("--allow-client-shm", "--allow-model-uploads")
    server = Server("serve", *FREE_PORTS, "--config", config, *repositories, *switches)
    server.folder = folder
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture(params=[triton_http, triton_grpc], ids=["http", "grpc"])
def api(request):
    return request.param


@pytest.fixture
def client(api, server):
    with connect(api, server) as connected:
        yield connected


def failure_of(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as failure:
        call(*arguments, **options)
    return failure.value.message()


def add(client, sequence_id, value, start=False, end=False):
    api = triton_http if isinstance(client, triton_http.InferenceServerClient) else triton_grpc
    inputs = inputs_for(api, INPUT=np.int32([[value]]))
    result = client.infer("total", inputs, sequence_id=sequence_id, sequence_start=start, sequence_end=end)
    return result.as_numpy("OUTPUT").item()


def test_sequences_keep_their_own_totals(api, client):
    assert [add(client, 1, 1, start=True), add(client, 2, 10, start=True), add(client, 1, 2)] == [1, 10, 3]
    assert [add(client, 2, 20, end=True), add(client, 1, 5, start=True), add(client, 1, 1, end=True)] == [30, 5, 6]
    assert "must specify the START flag on the first request" in failure_of(add, client, 1, 1)
    assert "must be a step of a sequence" in failure_of(add, client, 0, 1)
    config = client.get_model_config("total", **({"as_json": True} if api is triton_grpc else {}))
    assert len(config.get("config", config)["sequence_batching"]["control_input"]) == 4


def test_steps_sent_ahead_on_a_stream_run_in_order_and_none_runs_after_one_is_refused(server):
    replies = queue.Queue()
    steps = [(id, np.int32([[n]]), n == 1, n == 30) for _ in range(2) for n in range(1, 31) for id in (7, 8)]
    # One is refused as it is translated, and one as it is validated.
    for id, bad, more in ((9, np.int32([[1]]), {"priority": 0, "timeout": -1}), (10, np.int32([[1, 2]]), {})):
        steps += [(id, np.int32([[4]]), True, False), (id, bad, False, False, more), (id, np.int32([[1]]), False, True)]
    with connect(triton_grpc, server) as client:
        client.start_stream(
            lambda result, error: replies.put(error.message() if error else result.as_numpy("OUTPUT").item())
        )
        for id, value, start, end, *more in steps:
            flags = {"sequence_id": id, "sequence_start": start, "sequence_end": end, **dict(*more)}
            client.async_stream_infer("total", inputs_for(triton_grpc, INPUT=value), **flags)
        got = [replies.get(timeout=60) for _ in steps]
    assert got[:120] == [n * (n + 1) // 2 for n in range(1, 31) for _ in range(2)] * 2
    for (first, refused, last), cause in ((got[120:123], '"timeout"'), (got[123:], "has shape [1, 2]")):
        assert (first, cause in refused) == (4, True)
        assert "an earlier step was refused" in last
        assert cause in last


def test_a_python_model_with_one_slot_gets_one_sequence_after_the_other(server):
    replies = queue.Queue()
    with connect(triton_grpc, server) as client:
        client.start_stream(lambda result, error: replies.put(error or json.loads(result.as_numpy("y")[0])))
        for value, id in enumerate("abab"):
            flags = {"sequence_id": id, "sequence_start": value < 2, "sequence_end": value >= 2}
            client.async_stream_infer("words", inputs_for(triton_grpc, x=np.int32([value])), **flags)
        got = [replies.get(timeout=60) for _ in range(4)]
    assert got == [["a", "a", 1, [0]], ["a", "a", 2, [0, 2]], ["b", "b", 1, [1]], ["b", "b", 2, [1, 3]]]


def test_the_page_on_sequences_prints_what_it_says(server):
    call, op = code_blocks("docs/sequences.md", "python")
    assert op == (EXAMPLE / "running_total.py").read_text()
    assert run_block([sys.executable, "-c"], call.replace('"total")', '"example")'), server) == "[1, 3, 6]\n"


def test_a_sequence_finishes_on_the_version_that_it_started_on(server):
    with connect(triton_http, server) as client:
        assert add(client, 20, 1, start=True) == 1
        config = client.get_model_config("total")
        first = {"name": "first", "data_type": "TYPE_INT32", "dims": [1], "data_file": "hundred"}
        config["sequence_batching"]["state"][0]["initial_state"] = [first]
        files = {
            "file:2/model.onnx": (server.folder / "first/total/1/model.onnx").read_bytes(),
            "file:initial_state/hundred": np.int32(100).tobytes(),
        }
        workers = len(server.workers())
        client.load_model("total", config=json.dumps(config), files=files)
        assert client.get_model_metadata("total")["versions"] == ["2"]
        assert [add(client, 21, 1, start=True, end=True), add(client, 20, 2), add(client, 20, 3, end=True)] == [
            101,
            3,
            6,
        ]
        wait_until(lambda: len(server.workers()) == workers)
        client.load_model("total")
        assert add(client, 20, 1, start=True, end=True) == 1


def test_our_clients_call_a_stateful_op(server):
    with server.client("own") as client:
        with client.sequence() as one, client.sequence("two") as two:
            assert [each.predict({"x": x})["x"].item() for each, x in ((one, 1), (two, 5), (one, 2))] == [1, 5, 3]
            # The op had changed its state before it failed.
            with pytest.raises(opserve.InvalidArgument, match="told to fail"):
                one.predict({"x": 1}, parameters={"fail": True})
            with pytest.raises(opserve.SequenceLost, match=r"an earlier step failed \(told to fail\)"):
                one.predict({"x": 1})
            assert two.predict({"x": 1})["x"].item() == 6
        with pytest.raises(opserve.SequenceLost, match="it has ended"):
            two.predict({"x": 1})

    async def gathered():
        async with opserve.AsyncClient(server.grpc, "own") as client, client.sequence() as sequence:
            answers = await asyncio.gather(*(sequence.predict({"x": 1}) for _ in range(10)))
            sequence.predict({"x": 1}).close()
            with pytest.raises(opserve.SequenceLost, match="step 12 came where step 11 was due"):
                await sequence.predict({"x": 1})
            return answers

    assert [answer["x"].item() for answer in asyncio.run(gathered())] == list(range(1, 11))


def test_when_a_worker_dies_its_sequences_get_errors_and_no_step_runs_again(server):
    with server.client("own") as client, client.sequence() as crashing, client.sequence() as bystander:
        assert [each.predict({"x": 1})["x"].item() for each in (crashing, bystander)] == [1, 1]
        with pytest.raises(opserve.Internal, match="the sequence's state was lost"):
            crashing.predict({"x": 1}, parameters={"crash": True})
        assert client.sequence().predict({"x": 4}, end=True)["x"].item() == 4
        with pytest.raises(opserve.SequenceLost, match="its worker exited"):
            bystander.predict({"x": 1})
    assert server.metric("worker_restarts_total", model="own") == 1


def test_a_higher_priority_overtakes_over_every_transport(server, background):
    def with_triton(api, priority):
        with connect(api, server) as client:
            return client.infer("gate", inputs_for(api, x=np.int64([0])), priority=priority).as_numpy("x").item()

    gate, answers = server.folder / "closed", []
    with server.client("gate") as ours:
        background(lambda: ours.predict({"x": 0}, parameters={"gate": str(gate)}))
        wait_until(gate.exists)
        calls = [(with_triton, triton_grpc, 0), (with_triton, triton_http, 2), (with_triton, triton_grpc, 1)]
        calls.append((lambda: server.predict("gate", {"x": 0}, priority=2).result["x"][0],))
        for call in [*calls, (lambda: ours.predict({"x": 0}, priority=1)["x"].item(),)]:
            answers.append(background(*call))
            wait_until(lambda: server.metric("queue_depth", model="gate") == len(answers))
        gate.unlink()
        assert [answer.result() for answer in answers] == [6, 4, 2, 5, 3]


def test_a_load_request_brings_a_model_and_its_files_stay_in_its_folder(api, client, server):
    model, x, stored = house(seed=3), random(2, 13), sorted(server.folder.glob("[fs]*/**/*"))
    client.load_model(
        "brought", config='{"max_batch_size": "4"}', files={"file:3/model.onnx": model.SerializeToString()}
    )
    assert client.is_model_ready("brought", "3")
    outside = server.folder / "outside"
    for name, files, cause in [
        ("brought", {f"file:{outside}": b"x"}, "within the folder"),
        ("brought", {f"file:1/{'../' * 20}{outside}": b"x"}, "within the folder"),
        ("brought", {"file:config.pbtxt": b"x"}, "cannot write"),
        ("brought", {"file:model.onnx": b"x"}, "no version folder"),
        ("first/../outside", {"file:1/model.onnx": b"x"}, "cannot be named"),
        ("own", {"file:1/model.onnx": b"x"}, "a call cannot change it"),
        ("nobody", None, "Request for unknown model"),
    ]:
        assert cause in failure_of(client.load_model, name, config="{}", files=files)
    assert "not a model's configuration" in failure_of(client.load_model, "brought", config='{"max_batch": 4}')
    answer = client.infer("brought", inputs_for(api, x=x)).as_numpy("y")
    np.testing.assert_allclose(answer, direct(model, {"x": x})["y"], rtol=1e-5)
    client.unload_model("brought")
    assert (outside.exists(), sorted(server.folder.glob("[fs]*/**/*"))) == (False, stored)


@pytest.fixture
def region(client):
    """Bytes 16 to 80 of an object of 96, under the name "region". It starts with A."""
    key = f"/opserve-test-{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region("region", key, 96)
    shared_memory.set_shared_memory_region(handle, [A], offset=16)
    client.register_system_shared_memory("region", key, 64, offset=16)
    yield Path(f"/dev/shm{key}")
    client.unregister_system_shared_memory()
    shared_memory.destroy_shared_memory_region(handle)


def infer_in_region(api, client, given=("region", 16), wanted=("region", 16, 48)):
    placed, output = api.InferInput("INPUT0", [1, 4], "INT32"), api.InferRequestedOutput("OUTPUT0")
    placed.set_shared_memory(*given)
    output.set_shared_memory(*wanted)
    return client.infer(
        "simple", [placed, *inputs_for(api, INPUT1=B)], outputs=[output, api.InferRequestedOutput("OUTPUT1")]
    )


def test_tensors_travel_in_shared_memory_beside_others_that_do_not(api, client, region):
    result = infer_in_region(api, client)
    assert result.as_numpy("OUTPUT1").tolist() == (A - B).tolist()
    assert region.read_bytes() == bytes(16) + A.tobytes() + bytes(32) + (A + B).tobytes() + bytes(16)
    status = client.get_system_shared_memory_status()
    if api is triton_http:
        assert status == [{"name": "region", "key": f"/{region.name}", "offset": 16, "byte_size": 64}]
        assert result.get_output("OUTPUT0")["shape"] == [1, 4]
    else:
        assert (status.regions["region"].byte_size, result.get_output("OUTPUT0").shape) == (64, [1, 4])
    client.unregister_system_shared_memory("region")
    assert "not registered" in failure_of(infer_in_region, api, client)


def test_a_step_whose_output_does_not_fit_its_region_cannot_be_tried_again(api, client, region):
    add(client, 30, 1, start=True)
    output = api.InferRequestedOutput("OUTPUT")
    output.set_shared_memory("region", 2)
    inputs = inputs_for(api, INPUT=np.int32([[1]]))
    assert "takes 4 bytes" in failure_of(client.infer, "total", inputs, outputs=[output], sequence_id=30)
    assert "is not open" in failure_of(add, client, 30, 1)


def test_nothing_outside_a_region_is_read_or_written_even_if_it_shrinks(api, client, region, tmp_path):
    before = region.read_bytes()
    for placements, cause in [
        ({"given": ("region", 16, 49)}, "ends at byte 65"),
        ({"given": ("region", 16, -16)}, "expected a whole number"),
        ({"given": ("region", 2**63 - 1, 2**63 - 1)}, "which has only 64"),
        ({"given": ("region", 12)}, "has 12 bytes"),
        ({"given": (f"/{region.name}", 16)}, "not registered"),
        ({"wanted": ("region", 16, 49)}, "ends at byte 65"),
        ({"wanted": ("region", 15)}, "takes 16 bytes"),
    ]:
        assert cause in failure_of(infer_in_region, api, client, **placements)
    (elsewhere := tmp_path / "file").write_bytes(bytes(8))
    (link := region.with_suffix(".link")).symlink_to(elsewhere)
    try:
        for name, key, size, cause in [
            ("region", region.name, 8, "already registered"),
            ("other", region.name, 97, "has only 96"),
            ("other", f"../..{elsewhere}", 8, "expected the name"),
            ("other", link.name, 8, "cannot open"),
        ]:
            assert cause in failure_of(client.register_system_shared_memory, name, key, size)
    finally:
        link.unlink()
    for size, tensor in ((40, "OUTPUT0"), (20, "INPUT0")):
        os.truncate(region, size)
        assert (
            f'has shrunk since it was registered, and no longer holds {tensor[:-1].lower()} "{tensor}"'
            in failure_of(infer_in_region, api, client)
        )
        assert region.read_bytes() == before[:size]

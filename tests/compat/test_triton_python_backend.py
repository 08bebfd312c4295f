"""Models for Triton's Python backend on a real server, through Triton's own client."""

import queue
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from tests.support.docs import code_blocks
from tests.support.models import build
from tests.support.python_models import DECOUPLED, add_python, ends
from tests.support.servers import FREE_PORTS, Server, wait_until
from tests.support.triton import add_model, connect, inputs_for, step, tensors

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("api", [triton_http, triton_grpc], ids=["http", "grpc"])
API_KEY = "a-key-for-this-test"

# The parameter "to" lists the models that the request passes on to, and "how" says how.
CALLER = """
    def initialize(self, args):
        family = pb_utils.MetricFamily(name="calls_total", description="Calls.", kind=pb_utils.MetricFamily.COUNTER)
        self.calls = family.Metric(labels={"model": args["model_name"], "kind": "bls"})

    async def execute(self, requests):
        return [await self.answer(request) for request in requests]

    async def answer(self, request):
        given = json.loads(request.parameters())
        name, _, rest = given.get("to", "").partition(",")
        if not name:
            return reply(read(request) + 1)
        if given.get("how") == "ready":
            return reply(np.int32([pb_utils.is_model_ready(name)]))
        self.calls.increment(1)
        call = pb_utils.InferenceRequest(
            model_name=name, requested_output_names=["y"], inputs=request.inputs(), parameters={"to": rest}
        )
        if given.get("how") == "async":
            responses = await asyncio.gather(call.async_exec(), call.async_exec())
        else:
            responses = list(call.exec(decoupled=True)) if given.get("how") == "stream" else [call.exec()]
        for response in responses:
            if response.has_error():
                return pb_utils.InferenceResponse(error=response.error())
        return reply(np.concatenate([pb_utils.get_output_tensor_by_name(each, "y").as_numpy() for each in responses]))
"""
# It counts to x from a thread, or without end if x is negative.
COUNTER = """
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.count, args=[request.get_response_sender(), read(request)[0]]).start()

    def count(self, sender, end):
        number = 0
        while number != end and not sender.is_cancelled():
            sender.send(reply(np.int32([number])), FINAL if number == end - 1 == 1 else 0)
            number += 1
            time.sleep(0.01)
        if end < 0:
            open(os.path.join(pb_utils.get_model_dir(), ".cancelled"), "w").close()
        if end != 2:
            sender.send(flags=FINAL)
"""
REVERSE = """
    def execute(self, requests):
        from tokenizers import reverse
        return [reply(np.array([*map(reverse, read(request))], object)) for request in requests]
"""
PACKED = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" } }'
WARMUP = """model_warmup { name: "w" inputs { key: "x" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }"""
WARM_CALLER = """
    def execute(self, requests):
        return [pb_utils.InferenceRequest(model_name="negate", inputs=each.inputs()).exec() for each in requests]
"""
# It has no config.pbtxt.
LABELLED = """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_INT32", "dims": [-1]})
        config.add_output({"name": "y", "data_type": "TYPE_INT32", "dims": [-1]})
        config.set_max_batch_size(6)
        return config

    def execute(self, requests):
        said = {"label": "é", "size": 2, "cached": False}
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", read(each))], parameters=said) for each in requests]
"""
# It passes a request on, with its place in a sequence, and then dies if x is 13.
FRONT = """
    def execute(self, requests):
        [request] = requests
        call = pb_utils.InferenceRequest(
            model_name=json.loads(request.parameters())["to"], inputs=request.inputs(), requested_output_names=["y"],
            correlation_id=np.uint64(request.correlation_id()), flags=request.flags(),
        )
        response = call.exec()
        if read(request).item() == 13:
            os._exit(1)
        return [response]
"""
TOTALS = """
    def initialize(self, args):
        self.totals = {}

    def execute(self, requests):
        for request in requests:
            if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.totals[request.correlation_id()] = 0
            self.totals[request.correlation_id()] += read(request)
        return [reply(self.totals[request.correlation_id()]) for request in requests]
"""
TOTALS_CONFIG = f"""max_batch_size: 4 instance_group {{ count: 2 }} {ends()}
    sequence_batching {{ max_sequence_idle_microseconds: 600000000 oldest {{ max_candidate_sequences: 3 }} }}"""


def key():
    return {"authorization": f"Bearer {API_KEY}"}


def pipeline(given, made, *steps):
    return f'platform: "ensemble"\n{given}{made}ensemble_scheduling {{ step [ {", ".join(steps)} ] }}'


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python") / "models"
    add_python(folder, "caller", CALLER)
    add_python(folder, "other", CALLER)
    add_python(folder, "labelled", LABELLED, False)
    add_python(folder, "front", FRONT, "max_batch_size: 1 " + ends())
    add_python(folder, "totals", TOTALS, TOTALS_CONFIG)
    add_python(folder, "counter", COUNTER, DECOUPLED + ends())
    # Its environment has a package of a name that the worker has already imported.
    reverse, environment = add_python(folder, "reverse", REVERSE, ends("STRING") + PACKED), folder.parent / "env"
    package = Path(sysconfig.get_path("purelib", vars={"base": environment})) / "tokenizers"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("def reverse(item): return item[::-1]")
    shutil.make_archive(reverse / "env", "gztar", environment)
    add_python(folder, "early", WARM_CALLER, ends() + WARMUP)
    add_model(folder, "negate", ends(), build("(int32[N] x) => (int32[N] y) { y = Neg(x) }"))
    x, y = tensors("input", "INT32", "[-1]", "x"), tensors("output", "INT32", "[-1]", "y")
    steps = step("counter", {"x": "x"}, {"y": "count"}), step("negate", {"x": "count"}, {"y": "y"})
    add_model(folder, "count_down", pipeline(x, y, *steps))

    [config], [code] = code_blocks("docs/triton-python.md", "pbtxt"), code_blocks("docs/triton-python.md", "python")[:1]
    tokenizer = add_model(folder, "tokenizer", config)
    (tokenizer / "1/model.py").write_text(code)
    (tokenizer / "1/vocab.txt").write_text("[UNK]\nhello\nworld\n")
    steps = step("tokenizer", {"TEXT": "text"}, {"IDS": "ids"}), step("negate", {"x": "ids"}, {"y": "y"})
    add_model(folder, "text", pipeline(tensors("input", "STRING", "[1]", "text"), y, *steps))
    return folder


@pytest.fixture(scope="module")
def server(repository):
    names = ("early", "caller", "other", "counter", "reverse", "negate", "count_down", "text", "labelled", "front")
    flags = ("--model-control-mode=explicit", f"--api-key={API_KEY}", "--thread=2", "--proxy-processes=1")
    loaded = (f"--load-model={name}" for name in (*names, "totals"))
    server = Server("serve", *FREE_PORTS, f"--model-repository={repository}", *flags, *loaded, api_key=API_KEY)
    try:
        yield server.ready()
    finally:
        server.stop()


def infer(server, model, api=triton_grpc, parameters=None, **arrays):
    with connect(api, server) as client:
        return (
            client.infer(model, inputs_for(api, **arrays), parameters=parameters, headers=key()).as_numpy("y").tolist()
        )


def called(server, to, how=""):
    return infer(server, "caller", parameters={"to": to, "how": how}, x=np.int32([3]))


@BOTH
def test_a_tokenizer_feeds_an_onnx_model(api, server):
    assert infer(server, "text", api, text=np.array([b"Hello big world"], object)) == [-1, 0, -2]
    with pytest.raises(InferenceServerException, match="TEXT is empty") as failure:
        infer(server, "text", api, text=np.array([b""], object))
    assert failure.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_a_load_call_picks_up_a_changed_data_file(server, repository):
    (repository / "tokenizer/1/vocab.txt").write_text("[UNK]\nhello\nworld\nnew\n")
    with connect(triton_grpc, server) as client:
        client.load_model("text", headers=key())
    assert infer(server, "text", text=np.array([b"new"], object)) == [-3]


@BOTH
def test_bytes_that_are_not_utf8_go_in_and_out(api, server):
    items = [b"\xff\xd8\x00\x00", b"plain", b"", "é".encode()]
    assert infer(server, "reverse", api, x=np.array(items, object)) == [item[::-1] for item in items]


def test_json_cannot_carry_such_bytes(server):
    as_json = [triton_http.InferRequestedOutput("y", binary_data=False)]
    inputs = inputs_for(triton_http, x=np.array(["é".encode()], object))
    with connect(triton_http, server) as client, pytest.raises(InferenceServerException, match="with binary_data"):
        client.infer("reverse", inputs, outputs=as_json, headers=key())


def test_a_model_calls_others_with_no_key(server):
    assert called(server, "negate") == infer(server, "early", x=np.int32([3])) == [-3]
    assert called(server, "other,negate", "async") == [-3, -3]
    assert called(server, "counter", "stream") == [0, 1, 2]
    assert [called(server, name, "ready") for name in ("negate", "tokenizer")] == [[1], [0]]
    assert server.metric("op_calls_bls_total", model="caller") == 3


@pytest.mark.parametrize(
    ("to", "cause"),
    [
        ("nobody", 'unknown model: "nobody"$'),
        ("reverse", 'input "x" is int32'),
        ("caller", 'wait for each other: "caller" -> "caller"'),
        ("other,caller", 'wait for each other: "caller" -> "other" -> "caller"'),
    ],
)
def test_a_call_that_fails_or_could_never_end_is_an_error(server, to, cause):
    with pytest.raises(InferenceServerException, match=cause):
        called(server, to)
    assert called(server, "other") == [4]


@BOTH
@pytest.mark.parametrize("model", ["labelled", "front"])
def test_a_responses_parameters_reach_the_caller(api, server, model):
    with connect(api, server) as client:
        inputs = inputs_for(api, x=np.int32([[1]]))
        response = client.infer(model, inputs, parameters={"to": "labelled"}, headers=key()).get_response()
    if api is triton_http:
        said = response["parameters"]
    else:
        said = {name: value.ListFields()[0][1] for name, value in response.parameters.items()}
    assert repr(sorted(said.items())) == repr([("cached", False), ("label", "é"), ("size", 2)])


def test_the_configuration_is_the_one_that_runs(server):
    with connect(triton_http, server) as client:
        labelled, totals = (client.get_model_config(name, headers=key()) for name in ("labelled", "totals"))
    assert (labelled["max_batch_size"], labelled["input"][0]["dims"]) == (6, [-1])
    assert (totals["backend"], totals["instance_group"][0]["count"]) == ("python", 2)


def add(client, model, id, x, start=False, end=False):
    flags = {"sequence_id": id, "sequence_start": start, "sequence_end": end}
    inputs = inputs_for(triton_grpc, x=np.int32([[x]]))
    return client.infer(model, inputs, parameters={"to": "totals"}, headers=key(), **flags).as_numpy("y").item()


def test_more_sequences_than_places_keep_their_own_totals_on_two_instances(server):
    def run(id):
        return [add(client, "totals", id, id, start=number == 1, end=number == 10) for number in range(1, 11)]

    with connect(triton_grpc, server) as client, ThreadPoolExecutor(9) as threads:
        assert list(threads.map(run, range(1, 10))) == [[id * n for n in range(1, 11)] for id in range(1, 10)]


def test_a_call_can_be_a_step_and_is_not_sent_again_when_its_sender_dies(server):
    with connect(triton_grpc, server) as client:
        assert [add(client, "front", 50, 1, start=True), add(client, "front", 50, 2)] == [1, 3]
        with pytest.raises(InferenceServerException, match="it was not run again"):
            add(client, "front", 50, 13)
        assert add(client, "totals", 50, 0, end=True) == 16


@pytest.fixture
def stream(server):
    replies = queue.Queue()

    def send(model, x, **options):
        client.async_stream_infer(model, inputs_for(triton_grpc, x=np.int32([x])), **options)

    def receive():
        result, error = replies.get(timeout=30)
        assert not error
        response, y = result.get_response(), result.as_numpy("y")
        return response.id, None if y is None else y.item(), response.parameters["triton_final_response"].bool_param

    with connect(triton_grpc, server) as client:
        client.start_stream(lambda result, error: replies.put((result, error)), headers=key())
        yield send, receive
        client.stop_stream(cancel_requests=True)


def test_a_decoupled_model_gives_any_number_of_replies(stream):
    send, receive = stream
    send("counter", 0, request_id="silent")
    send("counter", 2, request_id="a", enable_empty_final_response=True)
    assert [receive(), receive()] == [("a", 0, False), ("a", 1, True)]
    send("count_down", 3, request_id="b", enable_empty_final_response=True)
    assert [receive() for _ in range(4)] == [("b", 0, False), ("b", -1, False), ("b", -2, False), ("b", None, True)]
    send("negate", 5, request_id="c")
    assert receive() == ("c", -5, True)


def test_an_endless_answer_holds_up_no_other_and_stops_when_its_caller_leaves(server, repository):
    replies = queue.Queue()
    with connect(triton_grpc, server) as client:
        client.start_stream(lambda result, error: replies.put(result), headers=key())
        for name, end in (("endless", -1), ("short", 1)):
            client.async_stream_infer("counter", inputs_for(triton_grpc, x=np.int32([end])), request_id=name)
        seen = set()
        while len(seen) < 2:
            seen.add(replies.get(timeout=30).get_response().id)
        client.stop_stream(cancel_requests=True)
    wait_until((repository / "counter/1/.cancelled").exists)

"""Paddle Serving's Python services: a WebService, and a pipeline with its config.yml."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml

from opserve.testing import LocalPipeline
from opserve_common.paddle.relay import PIPELINE, WEB_SERVICE
from opserve_protos.errors import DeadlineExceeded, Internal, InvalidArgument
from opserve_protos.paddle import pipeline_pb2
from opserve_server.base.config.loading import load_config
from opserve_server.base.errors import StartupError
from opserve_server.compat.formats import FORMATS
from opserve_server.paddle_serving import host
from opserve_server.worker.pipeline.builder import build_pipeline
from tests.support.models import build, save
from tests.support.servers import Server, free_port, wait_until

DOUBLER = build("(float[N, 2] x) => (float[N, 2] y, float[N, 2] z) { y = Add(x, x)  z = Neg(x) }")
IMPORTS = "import os, sys, time\nimport numpy as np\nfrom opserve_server.paddle_serving import *\n"
# Two branches over one model, which a third op joins.
ENSEMBLE = """
class Branch(Op):
    def init_op(self):
        self.shift = {"low": 0, "high": 10}[self.name]

    def preprocess(self, input_dicts, data_id, log_id):
        (_, values), = input_dicts.items()
        if values["x"] == "refuse":
            return None, False, 7001, "no such house"
        if values["x"] == "skip":
            return {"y": np.ones((1, 2))}, True, None, ""
        x = values.pop("x")
        x = np.array(x.split(","), float).reshape(-1, 2) if isinstance(x, str) else x
        return {"x": x + self.shift, "note": "not an input"}, False, None, ""

class Join(Op):
    def preprocess(self, input_dicts, data_id, log_id):
        return {"sum": input_dicts["low"]["y"] + input_dicts["high"]["y"]}, False, None, ""

    def postprocess(self, input_dicts, fetch_dict, data_id, log_id):
        about = {"log_id": str(log_id), "pid": str(os.getpid()), "fetched": ",".join(input_dicts["low"])}
        return {"sum": fetch_dict["sum"], "first": str([fetch_dict["sum"][0, 0]])} | about, None, ""

class Service(WebService):
    def get_pipeline_response(self, read_op):
        return Join(name="join", input_ops=[Branch(name=name, input_ops=[read_op]) for name in ("low", "high")])

if __name__ == "__main__":
    service = Service(name="houses")
    service.prepare_pipeline_config(sys.argv[1])
    service.run_service()
"""
ONE_OP = """
class Only(Op):
{}
server = PipelineServer("one")
server.set_response_op(ResponseOp(input_ops=[Only(name="low", input_ops=[RequestOp()])]))
server.prepare_server("config.yml")
server.run_server()
"""
WEB = """
class Service(WebService):
{}
service = Service(name="web")
service.load_model_config("model")
service.prepare_server(workdir="work", port=9000)
service.run_rpc_service()
service.run_web_service()
"""


def config(op=(), model=(), **top):
    local = {"model_config": "model", "client_type": "local_predictor", "fetch_list": ["y"], "devices": ""}
    section = {"concurrency": 2, "local_service_conf": local | dict(model)} | dict(op)
    return yaml.safe_dump(
        {"worker_num": 4, "dag": {"is_thread_op": False}, "op": {"low": section, "high": section}} | top
    )


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a script in this process, and gives a function that calls its service."""
    save(DOUBLER, tmp_path / "model/model.onnx")
    monkeypatch.chdir(tmp_path)
    for owner, name, value in ((sys, "path", sys.path.copy()), (sys, "argv", []), (host, "is_hosted", False)):
        monkeypatch.setattr(owner, name, value)
    numpys_own = vars(np).copy()

    def load(script, settings=None):
        (tmp_path / "service.py").write_text(IMPORTS + script)
        (tmp_path / "config.yml").write_text(settings or config())
        relay, op = (WEB_SERVICE, "WebServiceOp") if "run_web_service" in script else (PIPELINE, "PipelineOp")
        step = {
            "op": f"opserve_server.compat.paddle.ops.services:{op}",
            "argv": [f"{tmp_path}/service.py", "config.yml"],
        }
        model = LocalPipeline(tmp_path, pipeline=[step])

        def call(**fields):
            sent = (
                json.dumps(fields).encode()
                if relay is WEB_SERVICE
                else pipeline_pb2.Request(**fields).SerializeToString()
            )
            reply = model.predict({relay.takes.name: np.frombuffer(sent, np.uint8)})[relay.gives.name].tobytes()
            return json.loads(reply) if relay is WEB_SERVICE else pipeline_pb2.Response.FromString(reply)

        return call

    yield load
    for name in ("fromstring", "float", "float_", "int", "object", "str"):
        vars(np).pop(name, None)
    vars(np).update(numpys_own)


def values(response):
    assert (response.err_no, response.err_msg) == (0, "")
    return dict(zip(response.key, response.value, strict=True))


def test_a_pipeline_joins_its_branches_and_replies_as_numpy_1_would(load):
    call = load(ENSEMBLE)
    answer = values(call(key=["x"], value=["1,2"], logid=77))
    del answer["pid"]
    assert answer == {"sum": "array([[24., 28.]], dtype=float32)", "first": "[24.0]", "log_id": "77", "fetched": "y"}
    assert values(call(key=["x"], value=["skip"]))["sum"] == "array([[2., 2.]])"
    refusal = call(key=["x"], value=["refuse"])
    assert (refusal.err_no, refusal.err_msg, refusal.key) == (7001, "no such house", [])
    with pytest.raises(Internal, match=r"Branch\.preprocess failed: KeyError: 'x'"):
        call(key=["other"], value=["1"])


def test_the_stock_ops_pass_tensors_to_the_model_and_check_them(load):
    call = load(ONE_OP.format("    pass"))
    tensor = {"name": "x", "elem_type": 1, "float_data": [1, 2, 3, 4]}
    assert values(call(tensors=[tensor | {"shape": [2, 2]}])) == {"y": repr(np.float32([[2, 4], [6, 8]]))}
    with pytest.raises(InvalidArgument, match=r'"x" has shape \[1, 4\]; expected \[-1, 2\]'):
        call(tensors=[tensor | {"shape": [1, 4]}])


def test_a_list_of_feeds_gives_a_list_of_results(load):
    methods = """
    def preprocess(self, input_dicts, data_id, log_id):
        return [{"x": np.ones((rows, 2))} for rows in (1, 2)], False, None, ""
    def postprocess(self, input_dicts, results, data_id, log_id):
        return {"sums": str([result["y"].sum() for result in results])}, None, ""
    """
    assert values(load(ONE_OP.format(methods))()) == {"sums": "[4.0, 8.0]"}


def test_an_image_service_keeps_numpy_1s_names_and_its_own_print_options(load):
    methods = """
    np.set_printoptions(precision=2)
    def preprocess(self, input_dicts, data_id, log_id):
        pixels = np.fromstring(input_dicts["@DAGExecutor"]["image"].encode(), np.uint8)
        pixels -= 48
        return {"x": pixels.astype(np.float)[np.newaxis] / np.fromstring("3 3", sep=" ")}, False, None, ""
    def postprocess(self, input_dicts, fetch_dict, log_id):
        return {"y": str(fetch_dict["y"]), "log_id": str(log_id)}, None, ""
    """
    with ThreadPoolExecutor() as threads:
        call = threads.submit(load, ONE_OP.format(methods), config(op={"device_type": 0, "devices": ""})).result()
    assert values(call(key=["image"], value=["12"], logid=9)) == {"y": "[[0.67 1.33]]", "log_id": "9"}


def test_a_detectors_boxes_come_with_each_images_offsets(load, tmp_path):
    detector = """(float[N, 2] x) => (float[M, 6] y, int32[N] counts) <float zero = {0}, int64[1] one = {1},
        int64[2] six = {1, 6}, int64[1] all = {-1}> {
        found = Greater(x, zero)  flags = Cast<to = 6>(found)  counts = ReduceSum<keepdims = 0>(flags, one)
        kept = Reshape(found, all)  scores = Compress(x, kept)  column = Unsqueeze(scores, one)  y = Expand(column, six)
    }"""
    save(build(detector), tmp_path / "model/model.onnx")
    (tmp_path / "model/serving_server_conf.prototxt").write_text(
        'feed_var {name: "x" shape: 2} fetch_var {name: "y" is_lod_tensor: true shape: -1} fetch_var {name: "counts"}'
    )
    call = load(WEB.format("    pass"))
    for images, offsets in (([[1, 2], [0, 0], [0, 3]], [0, 2, 2, 3]), ([[0, 0]], [0, 0])):
        boxes = [[score] * 6 for image in images for score in image if score]
        assert call(feed=[{"x": x} for x in images], fetch=["y"])["result"] == {"y": boxes, "y.lod": offsets}


@pytest.mark.parametrize(("is_thread_op", "seen"), [(False, ["a", "b"]), (True, ["ab", "ab"])])
def test_concurrent_requests_share_an_ops_state_only_if_paddles_would(load, monkeypatch, is_thread_op, seen):
    methods = """
    words = []
    def preprocess(self, input_dicts, data_id, log_id):
        self.words.append(input_dicts["@DAGExecutor"]["word"])
        sys.both_inside.wait(10)
        return {"seen": "".join(sorted(self.words))}, True, None, ""
    """
    monkeypatch.setattr(
        "opserve.testing.build_pipeline", lambda model, threads, *rest, **ops: build_pipeline(model, 2, *rest, **ops)
    )
    monkeypatch.setattr(sys, "both_inside", threading.Barrier(2), raising=False)
    call = load(ONE_OP.format(methods), config(dag={"is_thread_op": is_thread_op}))
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda word: values(call(key=["word"], value=[word]))["seen"], "ab")) == seen


def test_an_op_may_jump_over_one_whose_model_is_given_in_code(load):
    script = """
class Gate(Op):
    def preprocess(self, input_dicts, data_id, log_id):
        if log_id == 2:
            raise CustomException(CustomExceptionCode.INPUT_PARAMS_ERROR, "two is too many", True)
        return {"x": np.full((1, 2), log_id)}, False, None, ""
    def check_jumping(self, input_data):
        return not any(data.parse()["x"].any() for data in input_data.values())
class Last(Op):
    def preprocess(self, input_dicts, data_id, log_id):
        (name, arrays), = input_dicts.items()
        return {name: str({key: array.tolist() for key, array in arrays.items()})}, False, None, ""
gate = Gate("gate", [RequestOp()])
model = Op("model", [gate], local_service_handler=LocalServiceHandler("model", fetch_names=["z"], thread_num=2))
gate.set_jump_to_ops(model)
server = PipelineServer()
server.set_response_op(ResponseOp([Last("last", [model])]))
server.prepare_server("config.yml")
server.run_server()
"""
    call = load(script)
    assert values(call(logid=0)) == {"gate": "{'x': [[0, 0]]}"}
    assert values(call(logid=1)) == {"model": "{'z': [[-1.0, -1.0]]}"}
    assert (call(logid=2).err_no, call(logid=2).err_msg) == (5000, "two is too many")
    with pytest.raises(StartupError, match='op "model" has "gate", which is not after it'):
        load(script.replace("gate.set_jump_to_ops(model)", "model.set_jump_to_ops(gate)"))


def test_a_service_may_read_and_write_the_messages_itself(load):
    script = """
class Reader(RequestOp):
    def unpack_request_package(self, request):
        if not request.value:
            return None, 0, 51, "empty"
        return {"x": np.full((1, 2), len(request.value[0]))}, 5, None, ""
class Writer(ResponseOp):
    def pack_response_package(self, channeldata):
        if channeldata.error_code != ChannelDataErrcode.OK.value:
            return pipeline_service_pb2.Response(err_no=channeldata.error_code, err_msg=channeldata.prod_error_info)
        return pipeline_service_pb2.Response(key=["twice"], value=[f"{channeldata.parse()['y'][0, 0]:g}"])
server = PipelineServer()
server.set_response_op(Writer(input_ops=[Op(name="low", input_ops=[Reader()], concurrency=1)]))
server.prepare_server("config.yml")
server.run_server()
"""
    call = load(script)
    assert values(call(key=["word"], value=["abc"])) == {"twice": "6"}
    assert (call().err_no, call().err_msg) == (50, "empty")


@pytest.mark.parametrize(
    ("method", "error", "cause"),
    [
        ("def preprocess(self, *given): return {}", Internal, "Only.preprocess failed: TypeError: it must return 4"),
        ("def preprocess(self, *given): sys.exit(-1)", Internal, "Only.preprocess failed: SystemExit: -1"),
        ("def process(self, *given): time.sleep(0.01); return {}, 0, ''", DeadlineExceeded, "its timeout, 0.002 s"),
    ],
)
def test_an_ops_fault_is_named(load, method, error, cause):
    with pytest.raises(error, match=cause):
        load(ONE_OP.format(f"    {method}"), config(op={"timeout": 1, "retry": 2}))()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (config(op={"server_endpoints": ["127.0.0.1:1"]}), "op.low has server_endpoints, and so needs a client_config"),
        (config(op={"client_type": "pipeline_grpc"}), 'client_type is "pipeline_grpc"'),
        (config(op={"use_encryption_model": True}), "use_encryption_model is not supported"),
        (config(model={"device_type": 4}), "device_type 4 is not supported"),
        (config(model={"fetch_lst": []}), r'"fetch_lst" in op.low.local_service_conf \(did you mean "fetch_list"'),
        (config(model={"fetch_list": ["price"]}), 'has "price", but its model gives "y", "z"'),
        (config(model={"model_config": "other"}), "there is no model at .*other"),
        (config(http_port="web"), 'config.yml: http_port is "web"'),
        ("# Nothing yet", "config.yml: the file is empty"),
    ],
    ids=range(9),
)
def test_what_a_configuration_cannot_have_is_refused_by_name(load, settings, cause):
    with pytest.raises(StartupError, match=cause):
        load(ONE_OP.format("    pass"), settings)


def test_a_web_service_with_no_methods_of_its_own_stacks_its_samples(load):
    call = load(WEB.format("    pass"))
    assert call(feed=[{"x": [1, 2]}, {"x": [3, 4]}], fetch=["z", "gone"]) == {"result": {"z": [[-1, -2], [-3, -4]]}}
    for body, cause in [
        ({"feed": [{"x": [1, 2, 3]}]}, r"shape \[1, 3\]"),
        ({"feed": [{"x": [1, 2]}], "fetch": ["gone"]}, '"gone"'),
        ({"feed": [{"x": [1, 2]}], "fetch": 7}, '"7"'),
        ({"feed": [{"w": [1, 2]}]}, 'unknown input "w"'),
        ({"feed": []}, "expected an object of inputs"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            call(**body)


@pytest.mark.parametrize("returned", ['{"x": x}, fetch, False', '{"x": [x]}, fetch, True', '[{"x": x}], fetch'])
def test_preprocess_gives_a_sample_a_batch_or_a_list(load, returned):
    methods = f"""
    def preprocess(self, feed=[], fetch=[]):
        x = [float(word) for word in feed["text"].split()]
        return {returned}
    def postprocess(self, feed=[], fetch=[], fetch_map=None):
        fetch_map["y"] += 1
        return [feed["text"], fetch_map["y"].T]
    """
    call = load(WEB.format(methods))
    assert call(feed={"text": "1 2"}, fetch=["y"]) == {"result": ["1 2", [[3], [5]]]}
    with pytest.raises(InvalidArgument, match="could not convert string to float: 'one'"):
        call(feed={"text": "one"})
    with pytest.raises(Internal, match="Service failed: KeyError: 'text'"):
        call(feed={})


def test_a_service_may_load_a_second_model(load):
    methods = """
    def __init__(self, name):
        super().__init__(name)
        self.first = LocalPredictor()
        self.first.load_model_config("model", use_gpu=False, ir_optim=True)
    def preprocess(self, feed=[], fetch=[]):
        return {"x": self.first.predict(feed, ["z"])["z"]}, ["y"], True
    """
    assert load(WEB.format(methods))(feed=[{"x": [1, 2]}]) == {"result": {"y": [[-2, -4]]}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("from paddle_serving_server.web_service import Op", r"service.py, line 4\); import WebService, Op and"),
        ("WebService()", "ends without calling run_service.* write --app service:app"),
        ("WebService().prepare_server('', use_xpu=True)", r"prepare_server\(use_xpu=True\) is not supported"),
    ],
)
def test_a_script_that_starts_no_service_says_why(tmp_path, script, cause):
    (tmp_path / "service.py").write_text(IMPORTS + script)
    with pytest.raises(StartupError, match=cause):
        load_config(None, [], [], {"app": str(tmp_path / "service.py")}, FORMATS)


@pytest.mark.slow
def test_python_starts_a_pipeline_on_its_own_port_with_its_code_in_a_worker_that_reloads(tmp_path):
    save(DOUBLER, tmp_path / "model/model.onnx")
    (tmp_path / "service.py").write_text(IMPORTS + ENSEMBLE)
    (tmp_path / "my config.yml").write_text(config(http_port=(port := free_port())))
    options = {"command": [sys.executable], "cwd": tmp_path, "env": {"OPSERVE_RELOAD_INTERVAL": "0.1"}}
    server = Server("service.py", "my config.yml", **options)

    def call(text):
        return server.post("houses", json.dumps({"key": ["x"], "value": [text]}))

    try:
        assert server.ready().http == f"127.0.0.1:{port}"
        reply = call("1,2").json
        answer = dict(zip(reply.pop("key"), reply.pop("value"), strict=True))
        assert (reply, answer["first"]) == ({"err_no": 0, "err_msg": "", "tensors": []}, "[24.0]")
        assert "/houses/metadata" in server.log
        assert [int(answer["pid"])] == [worker.pid for worker in server.workers()]
        assert (call("refuse").status, call("refuse").json["err_no"]) == (200, 7001)
        assert (call("1").status, call("1").json["err_no"]) == (500, 10000)
        (tmp_path / "service.py").write_text(IMPORTS + ENSEMBLE.replace('"high": 10', '"high": 100'))
        wait_until(lambda: "[204.0]" in call("1,2").json["value"])
    finally:
        server.stop()

"""A model.py for Triton's Python backend, in the test's own process."""

import json

import numpy as np
import pytest

from opserve_protos.callers import Caller
from opserve_protos.errors import Internal, InvalidArgument, NotFound
from opserve_protos.messages import Request, SequenceStep
from opserve_server.runtime.session import StopSignal
from tests.server.compat.test_triton_config import fault_of, load, repository, run  # noqa: F401
from tests.support.models import build
from tests.support.python_models import DECOUPLED, add_python, ends
from tests.support.triton import add_model, ensemble, step

X = {"x": np.int32([1, 2])}
BATCHED = f"max_batch_size: 4 dynamic_batching {{}}\n{ends()}"


@pytest.fixture
def model(repository):  # noqa: F811
    def make(methods, config=None, **files):
        add_python(repository, "model", methods, config, **files)
        return load(repository, "model")

    return make


def outcomes(pipeline, *feeds, **options):
    return pipeline.run([Request("", inputs=feed, **options) for feed in feeds], StopSignal())[0]


def test_a_model_gets_its_configuration_and_its_requests_details(model, tmp_path):
    methods = """
        def initialize(self, args):
            self.args, self.thread = args, threading.get_ident()
            self.config = json.loads(args["model_config"])

        def execute(self, requests):
            [request] = requests
            read(request)[0] = 7
            said = {
                "args": {key: value for key, value in self.args.items() if key != "model_config"},
                "folder": pb_utils.get_model_dir(),
                "size": self.config["parameters"]["size"]["string_value"],
                "dims": pb_utils.get_input_config_by_name(self.config, "x")["dims"],
                "type": pb_utils.triton_string_to_numpy(self.config["input"][0]["data_type"]).__name__,
                "decoupled": pb_utils.using_decoupled_model_transaction_policy(self.config),
                "request": [request.request_id(), request.parameters(), sorted(request.requested_output_names())],
                "sequence": [request.correlation_id(), request.flags(), request.is_cancelled()],
                "one thread": self.thread == threading.get_ident(),
            }
            return [reply(np.array([json.dumps(said)], object))]

        def finalize(self):
            open(self.args["model_repository"] + "/finalized", "w").close()
    """
    pipeline = model(methods, ends("INT32", "STRING") + 'parameters { key: "size" value { string_value: "3" } }')
    [answer] = outcomes(pipeline, X, request_id="first", parameters={"top": 2})
    folder = tmp_path / "models/model"
    assert json.loads(answer["y"][0]) == {
        "args": {
            **{"model_instance_kind": "CPU", "model_instance_name": "model_0_0", "model_instance_device_id": "0"},
            **{"model_repository": str(folder), "model_version": "1", "model_name": "model"},
        },
        **{"folder": str(folder / "1"), "size": "3", "dims": [-1], "type": "int32", "decoupled": False},
        **{"request": ["first", '{"top": 2}', ["y"]], "sequence": [0, 0, False], "one thread": True},
    }
    assert X["x"].tolist() == [1, 2]
    pipeline.close()
    assert (folder / "finalized").exists()


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (BATCHED, [2, 1, 2, 1]),
        (BATCHED.replace('"x"', '"x" allow_ragged_batch: true'), [3, 3, 3, 1]),
        (BATCHED.replace("dynamic_batching {}", ""), [1, 1, 1, 1]),
    ],
    ids=["equal shapes", "ragged", "no dynamic_batching"],
)
def test_which_requests_share_a_batch(model, config, sizes):
    pipeline = model("def execute(self, requests): return [reply([[len(requests)]]) for _ in requests]", config)
    feeds = [{"x": np.ones(shape, np.int32)} for shape in [(1, 2), (1, 3), (2, 2), (2, 2)]]
    assert [answer["y"][0][0] for answer in run(pipeline, *feeds)[0]] == sizes


def test_instances_run_side_by_side_and_each_has_its_own_globals(model):
    methods = """
        def initialize(self, args):
            global NAME
            NAME, self.folder = args["model_instance_name"], args["model_repository"]
            pb_utils.MetricFamily("calls", "Calls.", pb_utils.MetricFamily.COUNTER).Metric()

        def execute(self, requests):
            open(f"{self.folder}/.{NAME}", "w").close()
            give_up_at = time.monotonic() + 10
            while sum(name.startswith(".model") for name in os.listdir(self.folder)) < 3:
                assert time.monotonic() < give_up_at
                time.sleep(0.001)
            return [reply(np.array([NAME], object))]
    """
    pipeline = model(methods, ends("INT32", "STRING") + "instance_group [{ count: 2 }, { count: 1 }]")
    assert sorted(answer["y"][0] for answer in outcomes(pipeline, X, X, X)) == ["model_0_0", "model_0_1", "model_1_0"]
    assert pipeline.slots == 3
    pipeline.close()


def test_the_calls_for_a_step_are_made_for_its_team(model):
    methods = """
        async def execute(self, requests):
            from opserve_protos.callers import CALLER
            return [reply(np.array([[CALLER.get().team]], object)) for _ in requests]
    """
    pipeline = model(methods, f"max_batch_size: 4 dynamic_batching {{}} {ends('INT32', 'STRING')}")
    steps = [
        Request("", inputs={"x": np.int32([[1]])}, sequence=SequenceStep(1), caller=Caller(team)) for team in "aba"
    ]
    assert [answer["y"].item() for answer in pipeline.run(steps, StopSignal())[0]] == ["a", "b", "a"]
    pipeline.close()


def test_an_error_or_an_exception_fails_only_its_own_request(model):
    methods = """
        def execute(self, requests):
            values = [read(request).item() for request in requests]
            Error = pb_utils.TritonError
            errors = {1: Error("no such user", Error.NOT_FOUND), 2: Error("down")}
            return [pb_utils.InferenceResponse(error=errors[x]) if x in errors else reply([[12 // x]]) for x in values]
    """
    raised, unknown, down, good = outcomes(model(methods, BATCHED), *({"x": np.int32([[x]])} for x in range(4)))
    assert (type(raised), "ZeroDivisionError" in raised.message) == (Internal, True)
    assert [(type(error), error.message) for error in (unknown, down)] == [
        (NotFound, "no such user"),
        (Internal, "down"),
    ]
    assert good["y"].tolist() == [[4]]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "gave no response"),
        ("return []", "returned 0 responses for 1 request"),
        ("return [{}]", "expected a pb_utils.InferenceResponse"),
        ("raise SystemExit(3)", "SystemExit"),
        ("return [pb_utils.InferenceResponse([], parameters={'a': [1]})]", "expected a text, a number or a bool"),
        ("pb_utils.load_model('other')", "cannot load or unload"),
    ],
)
def test_a_mistake_in_execute_is_named(model, body, cause):
    [error] = outcomes(model(f"def execute(self, requests): {body}"), X)
    assert (type(error), cause in error.message) == (Internal, True), error


@pytest.mark.parametrize(
    ("methods", "config", "cause"),
    [
        ("pass", None, "needs a class TritonPythonModel with an execute method"),
        ("import no_such_package", None, "No module named 'no_such_package'"),
        ("execute = 1\ndef initialize(self, args): {}['key']", None, "KeyError: 'key' ("),
        ("execute = 1", ends() + "instance_group { count: 129 }", "has 129 instances; the limit is 128"),
        ("execute = 1", "max_batch_size: 1", "must list the model's inputs and outputs"),
        ("execute = 1", 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "/no" } }', "at /no"),
        ("execute = 1", 'batch_input { target_name: "n" }', "batch_input is not supported for a model.py"),
        ("def execute(self, requests): 1 / 0", ends() + 'model_warmup { name: "w" }', "ZeroDivisionError"),
        (
            "execute = 1\ndef auto_complete_config(c):"
            " c.add_input({'name': 'x', 'data_type': 'TYPE_FP32', 'dims': [2]})",
            None,
            '"x" is TYPE_INT32 [-1] in the file, so not TYPE_FP32 [2]',
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_model_that_cannot_load_names_the_cause(repository, methods, config, cause):  # noqa: F811
    add_python(repository, "model", methods, config)
    assert cause in fault_of(repository, "model")


def test_bytes_that_are_not_utf8_reach_no_onnx_step(repository):  # noqa: F811
    add_python(
        repository,
        "bytes",
        "def execute(self, requests): return [reply([[b'a', b'\\xff']])]",
        ends("STRING", dims="[1, 2]"),
    )
    add_model(
        repository,
        "text",
        ends("STRING", dims="[1, 2]"),
        build("(string[1, 2] x) => (string[1, 2] y) { y = Identity(x) }"),
    )
    steps = step("bytes", {"x": "x"}, {"y": "half"}), step("text", {"x": "half"}, {"y": "y"})
    add_model(repository, "both", ensemble(["x"], ["y"], *steps, datatype="STRING", dims="[2]"))
    [error] = outcomes(load(repository, "both"), {"x": np.array([["a", "b"]], object)})
    assert (type(error), error.message) == (
        InvalidArgument,
        'tensor "half" has bytes that are not UTF-8 in string 1, but step "text" takes only text',
    )


def test_auto_complete_config_stands_in_for_the_file(model):
    methods = """
        @staticmethod
        def auto_complete_config(config):
            assert config.as_dict()["input"] == []
            config.add_input({"name": "x", "data_type": "TYPE_INT32", "dims": [2]})
            config.add_output({"name": "y", "data_type": "TYPE_INT32", "dims": [2]})
            config.set_max_batch_size(2)
            config.set_dynamic_batching()
            return config

        async def execute(self, requests):
            tensors = (pb_utils.get_input_tensor_by_name(request, "x") for request in requests)
            return [reply(pb_utils.Tensor.from_dlpack("y", x.to_dlpack()).as_numpy() * len(requests)) for x in tensors]
    """
    pipeline = model(methods, False)
    assert pipeline.wiring.inputs["x"].shape == (-1, 2)
    first, second, large = outcomes(pipeline, *({"x": np.ones((rows, 2), np.int32)} for rows in (1, 1, 3)))
    assert first["y"].tolist() == second["y"].tolist() == [[2, 2]]
    assert (type(large), "at most 2" in large.message) == (InvalidArgument, True)


def test_two_models_of_an_ensemble_keep_their_own_modules(repository):  # noqa: F811
    methods = """
        def initialize(self, args):
            import importlib, pickle, sys
            from . import relative
            sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
            self.start = pickle.loads(pickle.dumps(importlib.import_module("utils").Digit())).value, relative.DIGIT

        def execute(self, requests):
            import late, utils
            from nested import DIGIT
            digits = [*self.start, late.DIGIT, utils.later(), DIGIT]
            return [reply(np.int32([[*read(request)[0], *digits]])) for request in requests]
    """
    for digit in (1, 2):
        utils = f"class Digit: value = {digit}\ndef later():\n    import latest\n    return latest.DIGIT"
        files = dict.fromkeys(["relative", "late", "latest"], f"DIGIT = {digit}")
        folder = add_python(repository, f"model{digit}", methods, BATCHED, utils=utils, **files)
        (folder / "1/lib").mkdir()
        (folder / "1/lib/nested.py").write_text(f"DIGIT = {digit}")
    steps = step("model1", {"x": "x"}, {"y": "half"}), step("model2", {"x": "half"}, {"y": "y"})
    add_model(repository, "both", ensemble(["x"], ["y"], *steps, dims="[-1]"))
    pipeline = load(repository, "both")
    for _ in range(2):
        assert run(pipeline, {"x": np.int32([[0]])})[0] == [{"y": [[0, *[1] * 5, *[2] * 5]]}]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_decoupled_model_streams_until_it_ends_fails_or_drops_its_sender(model, kind):
    methods = f"""
        {kind} execute(self, requests):
            sender, (count, ending) = requests[0].get_response_sender(), read(requests[0])
            buffer = np.int32([0])
            for buffer[0] in range(count):
                sender.send(reply(buffer))
            if ending == 1:
                sender.send(reply([99]), FINAL)
            if ending == 2:
                raise ValueError("halfway")
    """
    pipeline = model(methods, DECOUPLED + ends())

    def streamed(count, ending):
        parts = []
        request = Request("", inputs={"x": np.int32([count, ending])}, stream=True)
        [last], _, _ = pipeline.run([request], StopSignal(), report=parts.append)
        return [part["y"].item() for part in parts if part], last

    assert streamed(3, 0) == ([0, 1, 2], {})
    assert streamed(1, 1) == ([0], {"y": [99]})
    parts, error = streamed(2, 2)
    assert (parts, "ValueError: halfway" in error.message) == ([0, 1], True)
    one, two = (outcomes(pipeline, {"x": np.int32([count, 0])})[0] for count in (1, 2))
    assert (one["y"].tolist(), "call it over a gRPC stream" in two.message) == ([0], True)
    pipeline.close()


def test_each_response_of_a_stream_has_its_own_parameters(model):
    methods = """
        def execute(self, requests):
            sender, y = requests[0].get_response_sender(), [pb_utils.Tensor("y", np.int32([1]))]
            sender.send(pb_utils.InferenceResponse(y, parameters={"first": True}))
            sender.send(pb_utils.InferenceResponse(y))
            sender.send(pb_utils.InferenceResponse([], parameters={"reason": "stop"}), FINAL)
    """
    pipeline, parts = model(methods, DECOUPLED + ends()), []
    [last], _, _ = pipeline.run([Request("", inputs=X, stream=True)], StopSignal(), report=parts.append)
    assert [part.parameters for part in (*filter(None, parts), last)] == [{"first": True}, {}, {"reason": "stop"}]
    pipeline.close()

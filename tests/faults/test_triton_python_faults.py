"""A model.py that hangs, crashes or waits for another, on a server that loads its models on demand."""

import shutil

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.support.python_models import add_python, ends
from tests.support.servers import wait_until
from tests.support.triton import connect, inputs_for

HANG, CRASH, CROSS, SLOW = range(1, 5)
METHODS = f"""
    def initialize(self, args):
        self.name, self.folder = args["model_name"], os.path.dirname(args["model_repository"])
        self.other = "b" if self.name == "a" else "a"

    def execute(self, requests):
        [[x]] = map(read, requests)
        if x == {HANG}:
            threading.Event().wait()
        if x == {CRASH}:
            os.abort()
        if x == {SLOW}:
            time.sleep(1.2)
        if x in ({CROSS}, -1):
            open(f"{{self.folder}}/.{{self.name}}{{x}}", "w").close()
            while x == {CROSS} and not os.path.exists(f"{{self.folder}}/.{{self.other}}{{x}}"):
                time.sleep(0.01)
            seven = pb_utils.Tensor("x", np.int32([7]))
            return [pb_utils.InferenceRequest(model_name=self.other, inputs=[seven]).exec()]
        return [reply(np.int32([x]))]
"""


def test_every_request_gets_an_answer_or_its_cause(serve, background, tmp_path):
    for name in "ab":
        add_python(tmp_path / "models", name, METHODS)
    server = serve(f"--model-repository={tmp_path / 'models'}", "--memory-budget=2GB", "--timeout-s=3", "--thread=4")

    def call(model, x):
        with connect(triton, server) as client:
            try:
                return client.infer(model, inputs_for(triton, x=np.int32([x]))).as_numpy("y").item()
            except InferenceServerException as error:
                return error.message()

    # Each is inside `execute` when it calls the other, so one of the two calls has to give way.
    assert (call("a", 0), call("b", 0)) == (0, 0)
    crossing = [background(call, name, CROSS) for name in "ab"]
    answered, refused = sorted((each.result() for each in crossing), key=str)
    assert (answered, "would wait for each other" in refused) == (7, True)

    # A request's wait for its turn does not count against timeout_s.
    assert [each.result() for each in [background(call, "a", SLOW) for _ in range(3)]] == [SLOW] * 3
    assert "timeout_s" in call("a", HANG)
    assert "SIGABRT" in call("b", CRASH)
    # On a busy machine, the restart of "b" could use up the timeout_s of "a".
    assert call("b", 0) == 0
    assert call("a", -1) == 7


# It would answer wrongly for a sequence that it has not seen start.
TOTALS = """
    def initialize(self, args):
        self.totals, self.scale = {}, int(args["model_version"])

    def execute(self, requests):
        [request] = requests
        if (x := read(request)) < 0:
            os.abort()
        before = 0 if request.flags() & 1 else self.totals.get(request.correlation_id(), 0)
        self.totals[request.correlation_id()] = before + x * self.scale
        return [reply(before + x * self.scale)]
"""


def test_a_python_models_sequence_across_a_canary_a_crash_and_its_idle_limit(serve, tmp_path):
    batching = "instance_group { count: 2 } sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    folder = add_python(tmp_path / "models", "long", TOTALS, ends() + batching)
    add_python(tmp_path / "models", "short", TOTALS, ends() + "sequence_batching { max_sequence_idle_microseconds: 1 }")
    flags = "--canary-percent=100", "--reload-interval=0.1", "--memory-budget=2GB"
    server = serve(f"--model-repository={tmp_path / 'models'}", *flags)

    def add(id, x, model="long", **flags):
        with connect(triton, server) as client:
            try:
                return client.infer(model, inputs_for(triton, x=np.int32([x])), sequence_id=id, **flags).as_numpy("y")[
                    0
                ]
            except InferenceServerException as error:
                return error.message()

    assert add(1, 1, sequence_start=True) == add(1, 1, "short", sequence_start=True) == 1
    shutil.copytree(folder / "1", folder / "2")
    wait_until(lambda: add(2, 1, sequence_start=True) == 2)
    assert (add(1, 1), add(2, 1), add(3, 5, sequence_start=True)) == (2, 4, 10)
    assert "state was lost" in add(3, -1)
    assert ("its worker was killed by SIGABRT" in add(2, 1), add(1, 1)) == (True, 3)
    assert "idle for more than" in add(1, 1, "short")

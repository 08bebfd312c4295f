"""A model.py that hangs, crashes or waits for another, on a server that loads its models on demand."""

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.support.python_models import add_python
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
    assert call("a", -1) == 7

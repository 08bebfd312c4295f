"""Whose fault an error of ONNX Runtime is, what a GPU needs, and how a long request shows progress."""

import numpy as np
import onnxruntime as ort
import pytest

from opserve_protos.errors import Internal, InvalidArgument
from opserve_protos.messages import Request
from opserve_server.base.errors import DeviceLost, StartupError
from opserve_server.runtime import devices
from opserve_server.runtime.session import StopSignal
from tests.support.models import build, encoder, house, random, save, token_feed

STATUS = "[ONNXRuntimeError] : {} : Non-zero status code returned while running Conv node. Name:'{}' Status Message: {}"
NO_CUDNN = STATUS.format("9 : NOT_IMPLEMENTED", "conv", "cuDNN is unavailable")


@pytest.fixture
def load(pipeline, tmp_path):
    return lambda model, **settings: pipeline(source=str(save(model, tmp_path / "model.onnx")), **settings)


@pytest.fixture
def fail_runs(monkeypatch):
    def start(message):
        def run(*_):
            raise RuntimeError(message)

        monkeypatch.setattr(ort.InferenceSession, "run", run)

    return start


@pytest.mark.parametrize(
    ("inputs", "body", "feed"),
    [
        ("float[?] a, float[?] b", "y = Add(a, b)", {"a": random(3), "b": random(4)}),
        ("float[?] a, float[?] b", "y = MatMul(a, b)", {"a": random(3), "b": random(4)}),
        ("float[?] a", "k = Constant<value_ints = [4]>()  y, i = TopK(a, k)", {"a": random(3)}),
        ("float[?] a", "i = Constant<value_ints = [4]>()  y = Gather(a, i)", {"a": random(3)}),
        ("string[?] a", "y = Cast<to = 1>(a)", {"a": np.array(["x"], object)}),
        ("int64[?] a", "q = Div(a, a)  y = Cast<to = 1>(q)", {"a": np.array([0])}),
        ("int64[?] a", "y = ai.onnx.ml.OneHotEncoder<cats_int64s = [70], zeros = 0>(a)", {"a": np.array([9])}),
    ],
)
def test_input_that_an_operator_cannot_work_with_is_the_callers_fault(load, inputs, body, feed):
    served = load(
        build(f"({inputs}) => (float[] y) {{ {body} }}"), inputs={name: {"batch_axis": False} for name in feed}
    )
    with pytest.raises(InvalidArgument, match="the model rejected its input"):
        served(**feed)


@pytest.mark.parametrize(
    "message",
    [
        STATUS.format("1 : FAIL", "broadcast", "something new went wrong"),
        STATUS.format("2 : INVALID_ARGUMENT", "conv", "a bias is not supported in this CUDA kernel"),
        NO_CUDNN,
    ],
)
def test_any_other_error_is_ours(load, fail_runs, message):
    served = load(house())
    fail_runs(message)
    with pytest.raises(Internal, match=message.rpartition(": ")[2]):
        served(x=random(1, 13))


def test_a_model_that_fails_its_first_run_does_not_load(load, fail_runs):
    fail_runs(NO_CUDNN)
    with pytest.raises(StartupError, match=r"fails its first run.*cuDNN is unavailable"):
        load(house())


def test_an_error_that_leaves_the_gpu_unusable_ends_the_worker(load, fail_runs, monkeypatch):
    served = load(house())
    fail_runs("CUBLAS failure 13: CUBLAS_STATUS_EXECUTION_FAILED")
    monkeypatch.setattr(devices, "lost_gpu", lambda: "gpu:0 fails every call with error 700")
    with pytest.raises(DeviceLost, match="error 700, after: CUBLAS failure 13"):
        served(x=random(1, 13))


@pytest.mark.parametrize(
    ("cuda_version", "card", "capability", "named"),
    [
        (13000, "Tesla V100", (7, 0), "the Tesla V100 has compute capability 7.0"),
        (12040, "Tesla P100", (6, 0), "the Tesla P100 has compute capability 6.0"),
        (12080, "NVIDIA H100", (9, 0), "supports CUDA up to 12.8, and ONNX Runtime needs CUDA 13; install driver 580"),
    ],
)
def test_a_card_or_driver_that_is_too_old_is_named(cuda_version, card, capability, named):
    assert named in devices.too_old(cuda_version, card, capability)
    assert devices.too_old(13000, "Tesla T4", (7, 5)) is None


@pytest.mark.parametrize("batching", [True, False])
@pytest.mark.parametrize(("timeout_s", "reports"), [(1e-9, 3), (3600, 0)])
def test_a_large_request_is_split_and_reports_progress_between_slow_runs(load, batching, timeout_s, reports):
    served, reported = load(encoder(), timeout_s=timeout_s, batching=batching), []
    feed = {name: np.repeat(row, 300, 0) for name, row in token_feed("abcdef").items()}
    _, _, runs = served.pipeline.run([Request("model", inputs=feed)], StopSignal(), report=reported.append)
    assert runs == [128, 128, 44]
    assert reported == [None] * reports

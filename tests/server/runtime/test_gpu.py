"""What only a GPU can show. These need an NVIDIA GPU and the `cuda` extra."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from opserve_protos.errors import Internal
from opserve_server.base.errors import StartupError
from opserve_server.generation import half_attention
from opserve_server.runtime.devices import choose_device
from tests.support.generators import encode, save_decoder
from tests.support.models import build, direct, encoder, house, random, save, token_feed
from tests.support.servers import write_config
from tests.support.steppers import stepper_for, worst_error
from tests.support.translators import save_translator

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="there is no NVIDIA GPU")]
both_kinds = pytest.mark.parametrize("save_model", [save_decoder, save_translator])
# On the first request only, it runs a kernel that writes to address 0.
BREAK_THE_GPU = '''
import ctypes
from pathlib import Path
from opserve_server.ops import Op

KERNEL = b""".version 7.0\\n.target sm_75\\n.address_size 64
.visible .entry crash() { .reg .b64 %a; mov.u64 %a, 0; st.global.u64 [%a], %a; ret; }"""

class BreakTheGpu(Op):
    def __init__(self, setup):
        self.done = Path(setup.options["marker"])

    def run(self, inputs, ctx):
        if not self.done.exists():
            self.done.touch()
            cuda, (context, module, kernel) = ctypes.CDLL("libcuda.so.1"), (ctypes.c_void_p() for _ in range(3))
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            cuda.cuCtxSetCurrent(context)
            cuda.cuModuleLoadData(ctypes.byref(module), KERNEL)
            cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"crash")
            cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
            assert cuda.cuCtxSynchronize() == 700
        return {}
'''


@both_kinds
def test_an_fp32_export_generates_on_the_gpu(tmp_path, save_model):
    twin = save_model(tmp_path)
    runner = stepper_for(tmp_path, choose_device("gpu"))
    assert worst_error(runner, twin, encodes=save_model is save_translator) < 0.05


@both_kinds
def test_the_check_refuses_an_fp32_cache_on_the_gpu(tmp_path, monkeypatch, save_model):
    save_model(tmp_path)
    monkeypatch.setattr(half_attention, "_WITH_FP32_ATTENTION", ("cpu", "gpu:0"))
    with pytest.raises(StartupError, match=r"(would generate wrong text|cannot take a step) on gpu:0"):
        stepper_for(tmp_path, choose_device("gpu"))


def test_a_server_generates_on_the_gpu(serve, tmp_path):
    twin, words = save_decoder(tmp_path / "model", end_bias=-100), ["a", "hello", "long " * 20]
    with serve("--no-proxy", "--model", tmp_path / "model", "--device", "gpu").client() as client:
        answer = client.predict({"words": words}, parameters={"max_tokens": 12, "temperature": 0, "logprobs": 0})
    for text, ids, logprobs in zip(words, answer["ids"][:, 0].tolist(), answer["logprobs"], strict=True):
        for place, entry in enumerate(json.loads(logprobs)):
            logits = twin(encode(text), ids[:place])
            assert entry["logprob"] == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=0.05)


def test_a_worker_that_loses_its_gpu_is_replaced(serve, tmp_path):
    save(house(), tmp_path / "model.onnx")
    (tmp_path / "breaking.py").write_text(BREAK_THE_GPU)
    steps = [{"op": "breaking:BreakTheGpu", "marker": str(tmp_path / "done")}, {"op": "infer"}]
    config = write_config(tmp_path, {"model": {"source": "model.onnx", "device": "gpu", "pipeline": steps}})
    server, feed = serve("--no-proxy", "--config", config), {"x": random(2, 13)}
    with server.client() as client:
        np.testing.assert_allclose(client.predict(feed, "y")["y"], direct(house(), feed)["y"], atol=1e-4)
    assert "gpu:0 fails every call with error 700" in server.log


def test_callers_share_a_run_at_fp16(pipeline, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    save(encoder(), tmp_path / "model.onnx")
    served, feeds = pipeline(source="model.onnx", device="gpu", precision="fp16"), [*map(token_feed, ("a", "bcd"))]
    for feed, result in zip(feeds, served.run_batch(feeds), strict=True):
        expected = direct(encoder(), feed)["last_hidden_state"]
        np.testing.assert_allclose(result["last_hidden_state"], expected, atol=0.02 * np.abs(expected).max())
    assert served.batch_rows == [2]


def test_input_that_overflows_fp16_is_an_error(pipeline, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    save(house(), tmp_path / "model.onnx")
    with pytest.raises(Internal, match="do not fit fp16"):
        pipeline(source="model.onnx", device="gpu", precision="fp16")(x=random(1, 13) * 1e6)


def test_a_model_over_2_gb_loads_at_fp16_on_a_gpu_with_no_room_for_fp32(pipeline, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    width, layers = 4096, 34
    body = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(layers))
    # Each layer moves the columns along, by a step of its own.
    weights = {f"w{n}": np.roll(np.eye(width, dtype=np.float32), n, 1) for n in range(layers)}
    model = build(f"(float[N, {width}] x0) => (float[N, {width}] x{layers}) {{ {body} }}", **weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    served, x = pipeline(source="model.onnx", device="gpu", precision="fp16", memory_limit="1600MiB"), random(2, width)
    np.testing.assert_allclose(served(x0=x)[f"x{layers}"], np.roll(x, sum(range(layers)), 1), atol=0.01)

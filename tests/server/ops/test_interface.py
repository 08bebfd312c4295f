"""What the author of an op can use: traits, entry points, `opserve.testing`, `check --feed` and reloading."""

import base64
import contextlib
import io
import json
import os
import py_compile
import shutil
import subprocess
import sys
import time
import tomllib
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from opserve.testing import LocalPipeline, run_op
from opserve_protos.errors import Internal, InvalidArgument, SendAlone
from opserve_protos.messages import Request
from opserve_server.ops import Op, StartupError
from opserve_server.ops.registry import installed_ops
from tests.support.docs import code_blocks
from tests.support.models import build, house, random, save
from tests.support.servers import FREE_PORTS, ROOT, Server, wait_until, write_config

pytestmark = pytest.mark.slow

OPS = """
import numpy as np
from opserve_server.ops import Op

class CountCallers(Op):
    def run_many(self, requests):
        return [{"callers": np.array([len(requests)])} for _ in requests]
"""
SCALE = """
from opserve_server.ops import Op
from helper import FACTOR

class Scale(Op):
    def run(self, inputs, ctx):
        return {"x": inputs["x"] * FACTOR}
"""
READER = {"op": "reader", "inputs": {"x": {"dtype": "float32", "shape": [-1]}}}
HALVE = "(float[N, T] waveform) => (float[N, T] enhanced) { enhanced = Mul(waveform, half) }"
# About a millisecond of work for each row.
SLOW = "(float[N, 1] x) => (float[N, 1] y) { wide = MatMul(x, w)  s = Sin(wide)  y = ReduceSum(s, axes) }"


def install(site, entry_points):
    """Lays out a distribution's metadata as pip does."""
    (info := site / "wav_ops-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: wav-ops\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[opserve.ops]\n" + "".join(f"{k} = {v}\n" for k, v in entry_points.items()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("authors")


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    example, site = ROOT / "examples/wav_ops", tmp_path_factory.mktemp("site")
    install(site, tomllib.loads((example / "pyproject.toml").read_text())["project"]["entry-points"]["opserve.ops"])
    shutil.copy(example / "wav_ops.py", site)
    save(build(HALVE, half=np.float32(0.5)), folder / "halve.onnx")
    save(build(SLOW, w=np.ones((1, 2**18), np.float32), axes=np.array([1])), folder / "slow.onnx")
    for name, code in {"counting": OPS, "scaling": SCALE, "helper": "FACTOR = 2"}.items():
        (folder / f"{name}.py").write_text(code)
    # Python would use this whatever became of the source.
    py_compile.compile(folder / "helper.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    models = {
        "count": {"pipeline": [READER, {"op": "counting:CountCallers"}], "max_wait_ms": 10_000, "max_batch_size": 3},
        "slow": {"source": "slow.onnx", "timeout_s": 1, "max_batch_size": 4},
        "scale": {"pipeline": [READER, {"op": "scaling:Scale"}]},
    }
    config = write_config(folder, models, reload_interval=0.1, proxy_processes=1)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
    server = Server("serve", *FREE_PORTS, "--config", config, "--model", folder / "halve.onnx", env=env)
    try:
        yield server.ready()
    finally:
        server.stop()


def wav(samples):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.array(samples, np.int16).tobytes())
    return base64.b64encode(buffer.getvalue()).decode()


def test_an_installed_package_adds_a_kind_of_input_and_output(server):
    reply = server.predict("halve", [{"wav": wav([100, -200, 4])}, {"wav": wav([8])}], ["enhanced_wav"])
    assert reply.result["enhanced_wav"] == [wav([50, -100, 2]), wav([4])]
    assert "not a WAV file" in str(server.predict("halve", {"wav": "AAAA"}).error(400))
    assert "not a WAV file" in str(server.predict("halve", {"wav": wav([1] * 5)[:-8]}).error(400))


@pytest.mark.parametrize(
    ("entry", "cause"), [({"infer": "a:B"}, "as another op is"), ({"mine": "nowhere:B"}, '"mine": cannot import')]
)
def test_a_broken_entry_point_is_named(tmp_path, monkeypatch, request, entry, cause):
    installed_ops.cache_clear()
    request.addfinalizer(installed_ops.cache_clear)
    install(tmp_path, entry)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StartupError, match=cause):
        LocalPipeline(source="builtin:example")


def test_max_wait_ms_fills_the_batch_of_a_users_op(server):
    with server.client("count") as client, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: client.predict({"x": 1.0}), range(3)))
    assert [reply["callers"].tolist() for reply in replies] == [[3]] * 3


def test_a_large_request_that_keeps_making_progress_outlasts_timeout_s(server):
    rows, seconds = 50, 0.0
    with server.client("slow") as client:
        # The request grows until it takes that long on this machine.
        while seconds < 1.5:
            rows, began = int(rows * min(20, 2 / (seconds or 1))), time.monotonic()
            answer = client.predict({"x": np.ones((rows, 1), np.float32)})["y"]
            seconds = time.monotonic() - began
    np.testing.assert_allclose(answer, np.full((rows, 1), np.sin(1) * 2**18), rtol=1e-2)


def test_an_edit_reloads_the_model_and_a_broken_one_does_not_stop_it(server, folder):
    def answer():
        return server.predict("scale", {"x": 1.0}).result["x"]

    assert answer() == [2]
    (folder / "helper.py").write_text("FACTOR = 3")
    wait_until(lambda: answer() == [3])
    (folder / "scaling.py").write_text(SCALE.replace("helper", "unwritten"))
    wait_until(lambda: "No module named 'unwritten'" in server.log)
    assert answer() == [3]
    for worker in server.workers():
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    wait_until(lambda: server.predict("scale", {"x": 1.0}).status == 200)
    assert answer() == [3]
    (folder / "unwritten.py").write_text("FACTOR = (")
    wait_until(lambda: "SyntaxError" in server.log)
    (folder / "unwritten.py").write_text("FACTOR = 4")
    wait_until(lambda: answer() == [4])


class Negate(Op):
    def run(self, inputs, ctx):
        return {"x": -inputs["x"] * ctx.parameters.get("times", 1)}


class RowWiseNegate(Negate):
    row_wise = True


class Repeat(Op):
    row_wise = changes_rows = True

    def run(self, inputs, ctx):
        return {"x": np.tile(inputs["x"], (2, 1))}


class Cut(Op):
    row_wise = True

    def run(self, inputs, ctx):
        ctx.mark_truncated([0])
        return {"x": inputs["x"]}


@pytest.mark.parametrize(
    ("op", "settings", "stackable"),
    [
        (RowWiseNegate, {}, True),
        (Negate, {}, False),
        (Repeat, {}, False),
        (RowWiseNegate, {"max_request_rows": 8}, False),
        (RowWiseNegate, {"batching": False}, False),
    ],
)
def test_a_model_is_stackable_if_every_step_is_row_wise(tmp_path, op, settings, stackable):
    save(house(), tmp_path / "house.onnx")
    with LocalPipeline(tmp_path, source="house.onnx", pipeline=[{"op": op}, {"op": "infer"}], **settings) as model:
        assert model.metadata.stackable is stackable


@pytest.mark.parametrize("op", [Repeat, Cut])
def test_a_group_goes_alone_if_its_answer_does_not_split_by_rows(tmp_path, op):
    save(house(), tmp_path / "house.onnx")
    requests = [Request("model", inputs={"x": random(2, 13)}, member_ids=ids) for ids in (["a", "b"], [])]
    with LocalPipeline(tmp_path, source="house.onnx", pipeline=[{"op": op}, {"op": "infer"}]) as model:
        assert [isinstance(outcome, SendAlone) for outcome in model.run_requests(requests)] == [True, False]


@pytest.mark.parametrize("body", ["y = Softmax<axis = 0>(x)  z = Neg(x)", "y = Neg(x)  z = Identity(fixed)"])
def test_a_model_that_mixes_rows_or_has_a_shared_output_is_not_stackable(tmp_path, body):
    z = "[3]" if "fixed" in body else "[N, 2]"
    save(build(f"(float[N, 2] x) => (float[N, 2] y, float{z} z) {{ {body} }}", fixed=random(3)), tmp_path / "m.onnx")
    with LocalPipeline(tmp_path, source="m.onnx") as model:
        assert not model.metadata.stackable


def test_an_op_runs_alone_with_the_servers_checks():
    assert run_op(Negate, {"x": np.array([1, 2])}, {"times": 3})["x"].tolist() == [-3, -6]
    with pytest.raises(Internal, match='step "Negate" failed: KeyError'):
        run_op(Negate, {"y": np.array([1])})
    with pytest.raises(InvalidArgument, match="measurements"), LocalPipeline(source="builtin:example") as model:
        model.predict({"measurements": [1, 2]})


@pytest.mark.parametrize("texts", [["a", "bc"], np.array(["a", "bc"])])
def test_an_op_alone_takes_lists_and_numpys_own_strings(texts):
    assert run_op("copy", {"text": texts})["text"].tolist() == ["a", "bc"]


def test_two_classes_of_one_name_each_run():
    other = type("Negate", (Op,), {"run": lambda _, inputs, ctx: {"x": inputs["x"] + 5}})
    with LocalPipeline(pipeline=[READER, {"op": Negate}, {"op": other}]) as model:
        assert model.predict({"x": 1.0})["x"].tolist() == [4]


@pytest.mark.parametrize("step", ["infer", Negate, {"name": "infer"}, {"op": int}])
def test_a_malformed_step_is_named(step):
    with pytest.raises(StartupError, match=r"pipeline\[0\]"):
        LocalPipeline(source="builtin:example", pipeline=[step])


def classify(parameters, *steps):
    with LocalPipeline(source="builtin:example", pipeline=[{"op": "infer"}, *steps, {"op": "classify"}]) as model:
        return model.predict({"measurements": [5, 3, 1, 0.5]}, ["label_ids"], parameters)["label_ids"]


@pytest.mark.parametrize(("name", "meant"), [("topk", "top_k"), ("Top_K", "top_k"), ("treshold", "threshold")])
def test_a_misspelt_parameter_is_refused(name, meant):
    with pytest.raises(InvalidArgument, match=f'unknown parameter "{name}" .did you mean "{meant}"'):
        classify({name: 1})


def test_a_dialects_own_parameter_passes_and_so_does_any_that_a_users_op_may_read():
    silent = type("Silent", (Op,), {"run": lambda *_: {}})
    declaring = type("Declaring", (silent,), {"request_parameters": ("top_p",)})
    assert classify({"top_k": 2, "priority": 1, "classification": 1, "prob_limit": 0.5}).shape == (1, 2)
    assert classify({"topk": 2}, {"op": silent}).shape == classify({"top_p": 2}, {"op": declaring}).shape == (1, 1)
    with pytest.raises(InvalidArgument, match="topk"):
        classify({"topk": 2}, {"op": declaring})


def test_a_skippable_op_that_declares_nothing_still_runs():
    skippable = type("Skippable", (Negate,), {"skippable": True})
    assert run_op(skippable, {"x": np.array([1])})["x"].tolist() == [-1]


def test_the_docs_test_passes(monkeypatch):
    monkeypatch.chdir(ROOT / "examples/custom_op")
    monkeypatch.syspath_prepend(".")
    [block] = [block for block in code_blocks("docs/writing-ops.md", "python") if "opserve.testing" in block]
    exec(block, names := {})
    names["test_scale"]()
    names["test_pipeline"]()


def test_check_shows_each_steps_tensors(launch):
    feed = json.dumps({"measurements": [50, 30, 10, 5]})
    check = launch("check", "--config", ROOT / "examples/custom_op/config.yaml", "--feed", feed)
    assert check.process.wait(90) == 0
    assert 'Scale gave "measurements" (float32 [1, 4]): 5.0, 3.0, 1.0, 0.5' in check.log
    assert "infer gave" in check.log


def test_a_model_that_does_not_generate_does_not_import_generate():
    load = "import sys, opserve.testing; opserve.testing.LocalPipeline(source='builtin:example')"
    subprocess.run([sys.executable, "-c", f"{load}; assert 'jinja2' not in sys.modules"], check=True)


def test_neither_the_interface_nor_the_commands_import_the_runtime():
    code = "import sys, opserve_server.ops, opserve_server.cli.main; assert 'onnxruntime' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

"""config.pbtxt, from the file to a pipeline in the test's own process."""

import asyncio
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as tritons

from opserve_protos.errors import TextTooLong
from opserve_protos.messages import Request
from opserve_protos.v1 import model_config_pb2 as ours
from opserve_server.base.config.loading import load_config
from opserve_server.base.config.schema import VersionPolicy
from opserve_server.base.errors import StartupError
from opserve_server.cli.wiring import open_manager
from opserve_server.compat.formats import FORMATS
from opserve_server.compat.triton.format.support import HINTS, ONLY_FOR, REFUSED
from opserve_server.runtime.files import Files
from opserve_server.runtime.private_copy import PrivateCopy
from opserve_server.runtime.session import StopSignal
from opserve_server.serving.models.discovery import find_models
from opserve_server.worker.pipeline.builder import build_pipeline
from tests.support.generators import END
from tests.support.models import build, direct, house, random
from tests.support.servers import ROOT
from tests.support.translators import save_translator
from tests.support.triton import LABELS, SIMPLE, TWICE, add_house, add_model, add_simple, ensemble, step, tensors

# With everything under them, but for what is in HINTS and REFUSED.
HONOURED = (
    *("name", "platform", "backend", "max_batch_size", "input", "output", "version_policy"),
    *("default_model_filename", "model_warmup", "ensemble_scheduling.step", "parameters", "runtime"),
    *("instance_group.name", "instance_group.kind", "instance_group.gpus"),
    *("dynamic_batching.max_queue_delay_microseconds", "dynamic_batching.preserve_ordering"),
    *("dynamic_batching.default_queue_policy", "dynamic_batching.priority_queue_policy", "sequence_batching"),
    *("dynamic_batching.priority_levels", "dynamic_batching.default_priority_level"),
    *ONLY_FOR,
)
X_IN, Y_OUT = tensors("input", "FP32", "[13]", "x"), tensors("output", "FP32", "[1]", "y")
HOUSE = f"max_batch_size: 4\n{X_IN}{Y_OUT}"
A, B = np.int32([[1, 9, 4, 7]]), np.int32([[1, 1, 2, 2]])
SUM = step("simple", {"INPUT0": "a", "INPUT1": "a"}, {"OUTPUT0": "y"})


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


def find(repository, name, **flags):
    return find_models(load_config(None, (), (), {"model_repository": str(repository), **flags}), FORMATS).models[name]


def load(repository, name):
    """Raises StartupError, whether the fault is in the file or shows only beside the model."""
    found = find(repository, name)
    if found.fault:
        raise StartupError(found.fault)
    model = found.versions[max(found.versions)]
    private = PrivateCopy(
        Path(tempfile.mkdtemp(dir=repository.parent)), filling=True, on_read=lambda *_: None, formats=FORMATS
    )
    return build_pipeline(model, 1, Files(model.base_dir, private))


def fault_of(repository, name):
    with pytest.raises(StartupError) as failure:
        load(repository, name)
    return str(failure.value)


def run(pipeline, *feeds, fetch=()):
    outcomes, _, rows = pipeline.run([Request("", inputs=feed, fetch=fetch) for feed in feeds], StopSignal())
    return [{name: array.tolist() for name, array in outcome.items()} for outcome in outcomes], rows


def test_our_schema_has_every_field_of_tritons_under_the_same_number():
    def outline(message):
        return {
            (field.name, field.number, field.type, field.is_repeated): (
                outline(field.message_type)
                if field.message_type
                else field.enum_type and {value.name: value.number for value in field.enum_type.values}
            )
            for field in message.fields
        }

    assert outline(ours.ModelConfig.DESCRIPTOR) == outline(tritons.ModelConfig.DESCRIPTOR)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("", {"max_request_rows": None, "max_batch_size": None, "batching": True, "device": "cpu"}),
        ("max_batch_size: 1024", {"max_request_rows": 1024, "max_batch_size": 1024}),
        (X_IN, {"max_request_rows": None, "batching": False}),
        ("dynamic_batching { max_queue_delay_microseconds: 2500 }", {"max_wait_ms": 2.5}),
        (
            "dynamic_batching { default_queue_policy { max_queue_size: 7 default_timeout_microseconds: 500000 } }",
            {"max_queue_size": 7, "max_queue_wait_s": 0.5},
        ),
        ("instance_group [{ kind: KIND_GPU gpus: [1] }]", {"device": "gpu:1"}),
        ("instance_group [{ count: 1 }]", {"device": "auto"}),
        ("version_policy: { all { } }", {"version_policy": VersionPolicy()}),
        ("version_policy: { latest: { num_versions: 2 } }", {"version_policy": VersionPolicy(latest=2)}),
        ("version_policy: { specific: { versions: [1, 3] } }", {"version_policy": VersionPolicy(listed=(1, 3))}),
    ],
)
def test_settings(repository, config, expected):
    add_house(repository, config)
    found = find(repository, "house")
    assert (found.fault, found.warning) == ("", "")
    for model in (found.model, found.versions[1]):
        assert {key: getattr(model, key) for key in expected} == expected


def test_a_flag_overrides_the_file_and_a_folder_given_as_a_model_is_read_too(repository):
    folder = add_house(repository, "max_batch_size: 2 instance_group { kind: KIND_GPU }")
    assert find(repository, "house", device="cpu").versions[1].device == "cpu"
    assert (
        find_models(load_config(None, [str(folder)], (), {}), FORMATS).models["house"].versions[1].max_request_rows == 2
    )


def test_what_is_ignored_is_named(repository):
    config = """
        instance_group [{ count: 3 kind: KIND_CPU }, { kind: KIND_GPU rate_limiter { priority: 1 } }]
        dynamic_batching { preferred_batch_size: 2 }
        optimization { graph: {level: 1} execution_accelerators { cpu_execution_accelerator: [{ name: "openvino" }] } }
        parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
        parameters: [{ key: "execution_mode", value: { string_value: "0" } }]
        model_transaction_policy { decoupled: False }
        response_cache { enable: true }
    """
    add_house(repository, config)
    assert set(find(repository, "house").warning.partition(": ")[2].split(", ")) == {
        *("instance_group.count", "instance_group.rate_limiter.priority", "instance_group after its first device"),
        *("dynamic_batching.preferred_batch_size", "optimization"),
        *("parameters.execution_mode", "parameters.intra_op_thread_count", "response_cache"),
    }


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('platform: "custom"', "loads no .so library"),
        ('platform: "tensorrt_plan"', "the ONNX file that the plan was built from"),
        ('backend: "python"', "1/model.py"),
        ('platform: "pytorch_libtorch"', "export the model to ONNX"),
        ("model_transaction_policy { decoupled: true }", "decoupled is not supported"),
        ('input { name: "x" allow_ragged_batch: true }', "must list the model's inputs and outputs"),
        ('cc_model_filenames { key: "7.5" value: "other.onnx" }', "cc_model_filenames is not supported"),
        ('runtime: "model.py"', 'runtime is "model.py"'),
        ("instance_group { passive: true }", "passive is not supported"),
        ('instance_group { rate_limiter { resources { name: "R" count: 1 } } }', "resources is not supported"),
        ("dynamic_batching { priority_queue_policy { key: 2 value { max_queue_size: 1 } } }", "priority_levels is 1"),
        ('parameters { key: "gpu_mem_limit" value { string_value: "9" } }', "use --memory-limit"),
        ('parameters { key: "beam_size" value { string_value: "2" } }', 'parameters has "beam_size"'),
        (
            'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" '
            'parameters { key: "precision_mode" value: "INT8" } } } }',
            'precision_mode to "INT8"',
        ),
        ('name: "home"', 'name is "home", but the folder is "house"'),
        ('\ninput { nam: "x" }', 'line 2: unknown key "nam" (did you mean "name"?)'),
        ("input { data_type: TYPE_FLOAT }", "no value named TYPE_FLOAT"),
        ("input { name: 'x' data_type: 99 }", "needs a data_type"),
        ("input [ {", "line 1"),
        ("max_batch_size: -1", "max_batch_size is -1"),
        ("version_policy { specific {} }", "lists no versions"),
        ("#" * 2**21, "the limit is 1048576 bytes"),
        ('default_model_filename: "../../x.onnx"', "expected a name within"),
        ('output { name: "y" label_filename: "/labels.txt" }', "expected a name within"),
        ('output { name: "y" label_filename: "labels.txt" }', "there is no such file"),
        (X_IN + X_IN, 'input "x" is given twice'),
        ('input { name: "x" dims: 13 reshape { shape: [2, 6] } }', "has dims [13] and reshape [2, 6]"),
        (HOUSE.replace("FP32", "FP64", 1), "is float32, but the configuration says float64"),
        (HOUSE.replace("[13]", "[-1, 13]"), "has shape [-1, 13], but the configuration says [-1, -1, 13]"),
        (HOUSE.replace('"y"', '"price"'), 'has no output "price"; it has "y", "z"'),
    ],
    ids=lambda value: value[:40],
)
def test_refusals_name_the_cause(repository, config, cause):
    add_house(repository, config)
    assert cause in fault_of(repository, "house")


@pytest.mark.parametrize(("data", "cause"), [(b"\n", "which is empty"), (LABELS.encode("utf-16"), "save it as UTF-8")])
def test_a_label_file_that_cannot_be_read(repository, data, cause):
    (add_simple(repository) / "labels.txt").write_bytes(data)
    assert cause in fault_of(repository, "simple")


def test_an_input_that_the_file_leaves_out_is_a_disagreement(repository):
    folder = add_simple(repository)
    (folder / "config.pbtxt").write_text("max_batch_size: 8\n" + tensors("input", "INT32", "[4]", "INPUT0"))
    assert 'takes "INPUT1" (int32 [-1, 4]), but the configuration gives it only "INPUT0"' in fault_of(
        repository, "simple"
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.rstrip().encode(),
        lambda text: (text.replace("\n", " \t\n") + "\n\n").encode(),
    ],
    ids=["crlf", "cr", "bom", "no last newline", "trailing space"],
)
def test_files_as_people_save_them(repository, saved):
    folder = add_simple(repository)
    clean = find(repository, "simple")
    (folder / "config.pbtxt").write_bytes(saved(SIMPLE))
    (folder / "labels.txt").write_bytes(saved(LABELS))
    found = find(repository, "simple")
    assert found.versions == clean.versions != {}
    assert (
        found.native_config.SerializeToString() == text_format.Parse(SIMPLE, tritons.ModelConfig()).SerializeToString()
    )


@pytest.mark.parametrize(
    ("config", "file"), [('default_model_filename: "net.bin"', "net.bin"), (None, "model.onnx/model.onnx")]
)
def test_where_the_model_lies(repository, config, file):
    add_house(repository, config, file=file)
    x = random(1, 13)
    [answer], _ = run(load(repository, "house"), {"x": x})
    np.testing.assert_allclose(answer["y"], direct(house(), {"x": x})["y"], rtol=1e-5)


def test_reshape_and_optional_inputs_with_callers_merged(repository):
    model = build(
        """(float[N, 2, 2] x, float[N] scale, float[1] shift) => (float[N] y) {
            sums = ReduceSum<keepdims = 0>(x, axes)
            scaled = Mul(sums, scale)
            y = Add(scaled, shift)
        }""",
        axes=[1, 2],
        shift=np.float32([100]),
    )
    config = """max_batch_size: 3
        input { name: "x" data_type: TYPE_FP32 dims: [4] reshape { shape: [2, 2] } }
        input { name: "scale" data_type: TYPE_FP32 dims: [1] reshape: { shape: [ ] } }
        output { name: "y" data_type: TYPE_FP32 dims: [1] reshape: { shape: [ ] } }"""
    add_model(repository, "model", config, model)
    pipeline = load(repository, "model")
    assert {name: spec.shape for name, spec in pipeline.wiring.inputs.items()} == {"x": (-1, 4), "scale": (-1, 1)}
    feeds = [{"x": np.float32([[1, 2, 3, 4]]), "scale": np.float32([[scale]])} for scale in range(5)]
    answers, rows = run(pipeline, *feeds)
    assert answers == [{"y": [[100 + 10 * scale]]} for scale in range(5)]
    assert (sum(rows), 1 < max(rows) <= 3) == (5, True)

    config = """input [{ name: "x" data_type: TYPE_FP32 dims: [-1, 2, 2] },
        { name: "scale" data_type: TYPE_FP32 dims: -1 },
        { name: "shift" data_type: TYPE_FP32 dims: 1 optional: true }]"""
    add_model(repository, "model", config)
    feed = {"x": np.ones((1, 2, 2), np.float32), "scale": np.float32([2])}
    assert run(load(repository, "model"), feed, feed | {"shift": np.float32([1])})[0] == [{"y": [108]}, {"y": [9]}]


def test_warm_up_runs_the_samples_and_a_bad_one_fails_the_load(repository):
    model = build("(int64[N, 2] ids) => (float[N, 2, 3] y) { y = Gather(table, ids) }", table=random(5, 3))
    sample = """model_warmup {{
        name: "{0}" batch_size: 2 count: 2 inputs {{ key: "ids" value {{ data_type: TYPE_INT64 dims: 2 {1} }} }}
    }}"""
    kinds = {"zeros": "zero_data: true", "any": "random_data: true", "file": 'input_data_file: "ids"'}
    folder = add_model(
        repository, "model", "max_batch_size: 2" + "".join(f"\n{sample.format(*kind)}" for kind in kinds.items()), model
    )
    (folder / "warmup").mkdir()
    (folder / "warmup/ids").write_bytes(np.int64([4, 1]).tobytes())
    assert list(load(repository, "model").wiring.outputs) == ["y"]
    for data, cause in [(np.int64([4, 5]).tobytes(), "has the id 5"), (b"abc", "has 3 bytes")]:
        (folder / "warmup/ids").write_bytes(data)
        assert 'model_warmup "file" failed' in (fault := fault_of(repository, "model"))
        assert cause in fault


def test_under_lightseqs_names_a_limit_still_shows(repository):
    config = 'input { name: "src_ids:0" data_type: TYPE_INT32 } output { name: "trg_ids:0" data_type: TYPE_INT32 }'
    save_translator(add_model(repository, "model", config, versions=()) / "1", end_bias=-100)
    pipeline = load(repository, "model")
    requests = [
        Request("", inputs={"src_ids:0": ids}) for ids in (np.int32([[5, END]]), np.full((1, 129), 5, np.int32))
    ]
    (result, refusal), _, _ = pipeline.run(requests, StopSignal())
    pipeline.close()
    assert (result["trg_ids:0"].shape, result.truncated_rows) == ((1, 4, 2 + 50 - 1), (0,))
    assert isinstance(refusal, TextTooLong)
    assert '"src_ids:0" is too long' in refusal.message


def test_ensembles_nest_branch_and_use_one_tensor_twice(repository):
    add_simple(repository)
    add_model(repository, "twice", TWICE, versions=())
    steps = [
        step("twice", {"a": "a", "b": "b"}, {"twice_a": "two_a"}),
        step("twice", {"a": "b", "b": "a"}, {"twice_a": "two_b", "OUTPUT1": "sum"}),
        step("simple", {"INPUT0": "two_a", "INPUT1": "two_a"}, {"OUTPUT0": "four_a"}, version=1),
    ]
    add_model(repository, "outer", ensemble(["a", "b"], ["four_a", "two_b", "sum"], *steps))
    pipeline = load(repository, "outer")
    expected = {"four_a": (4 * A).tolist(), "two_b": (2 * B).tolist(), "sum": (B - A).tolist()}
    assert run(pipeline, {"a": A, "b": B})[0] == [expected]
    assert run(pipeline, {"a": A, "b": B}, fetch=("sum",))[0] == [{"sum": expected["sum"]}]


def test_an_ensemble_follows_the_newest_version_of_a_step_with_no_configuration(repository):
    add_house(repository, None)
    add_model(repository, "house", None, house(seed=1), versions=(10,))
    config = ensemble([], [], step("house", {"x": "x"}, {"y": "y"})) + X_IN + Y_OUT
    add_model(repository, "whole", config)
    x = random(2, 13)
    [answer], _ = run(load(repository, "whole"), {"x": x})
    assert list(answer) == ["y"]
    np.testing.assert_allclose(answer["y"], direct(house(seed=1), {"x": x})["y"], rtol=1e-5)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (ensemble(["a"], ["y"], SUM.replace("simple", "nobody")), 'step "nobody": the repository has no such model'),
        (ensemble(["a"], ["y"], SUM.replace("simple", "../models/simple")), "the repository has no such model"),
        (ensemble(["a"], ["y"], SUM.replace("simple", "whole")), "cycle: whole -> whole"),
        (ensemble(["a"], ["y"], SUM.replace("simple", "script")), 'its config.pbtxt: backend "pytorch"'),
        (ensemble(["a"], ["y"], SUM.replace("-1", "3")), "has no version 3"),
        (ensemble(["a"], ["y"], SUM.replace("INPUT1", "INPUT2")), 'input_map has the key "INPUT2"'),
        (ensemble(["a"], ["y"], step("simple", {"INPUT0": "a"}, {"OUTPUT0": "y"})), 'takes "INPUT1"'),
        (ensemble(["b"], ["y"], SUM), 'step "simple" takes "a", which is not an input'),
        (ensemble(["a"], ["z"], SUM), 'has the output "z"'),
        (ensemble(["a"], ["y"], SUM, SUM), '"y" comes from both'),
        (ensemble(["a"], ["y"], SUM, dims="[5]"), "(int32 [-1, 4]), but the ensemble says int32 [-1, 5]"),
        (ensemble(["a"], ["y"], SUM.replace('"a"', '"y"')), "cycle"),
        ('platform: "ensemble"', "at least one step"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_ensemble_names_the_cause(repository, config, cause):
    add_simple(repository)
    add_model(repository, "script", 'backend: "pytorch"')
    add_model(repository, "whole", config)
    assert cause in fault_of(repository, "whole")


@pytest.mark.parametrize(("mode", "names"), [("poll", ["house", "simple"]), ("none", ["house"]), ("explicit", [])])
def test_only_poll_follows_storage(repository, mode, names):
    add_house(repository, 'backend: "pytorch"')
    flags = {"model_repository": str(repository), "model_control_mode": mode, "reload_interval": 0.01}

    async def start_and_watch():
        async with open_manager(load_config(None, (), (), flags)) as manager:
            await manager.loader.load()
            watching = asyncio.create_task(manager.watch())
            add_model(repository, "simple", 'backend: "pytorch"', house())
            await asyncio.sleep(0.2)
            while len(manager.models) < len(names):
                await asyncio.sleep(0.01)
            watching.cancel()
            return list(manager.models), manager.loader.outage

    assert asyncio.run(start_and_watch()) == (names, "")


def test_load_model_needs_explicit_mode_and_a_model_that_exists(repository):
    add_house(repository, None)
    flags = {"model_repository": str(repository), "load_model": ("hause",)}
    with pytest.raises(StartupError, match="needs --model-control-mode explicit"):
        load_config(None, (), (), flags)

    async def start():
        async with open_manager(load_config(None, (), (), flags | {"model_control_mode": "explicit"})) as manager:
            await manager.loader.load()

    with pytest.raises(StartupError, match='did you mean "house"'):
        asyncio.run(start())


def test_each_of_tritons_fields_is_honoured_or_refused_or_a_hint():
    def unplaced(message, prefix=""):
        for field in message.fields:
            key = prefix + field.name
            if key not in (*HONOURED, *REFUSED, *HINTS):
                yield from unplaced(field.message_type, f"{key}.") if field.message_type else [key]

    assert list(unplaced(tritons.ModelConfig.DESCRIPTOR)) == []


def test_the_migration_page_has_every_setting():
    page = (ROOT / "docs/triton.md").read_text()
    honoured, rest = page.split("### Honoured")[1].split("### Ignored")
    ignored, refused = rest.split("### Refused")
    for keys, section in [(HONOURED, honoured), (HINTS, ignored), (REFUSED, refused)]:
        assert [key for key in keys if key.rpartition(".")[2] not in section] == []

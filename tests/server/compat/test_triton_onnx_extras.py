"""Ragged batches and custom operators under a config.pbtxt."""

import importlib.metadata

import numpy as np
import onnx
import pytest

from tests.server.compat.test_triton_config import fault_of, load, repository, run  # noqa: F401
from tests.support.models import build
from tests.support.triton import add_model, tensors

RAGGED = """max_batch_size: 8 dynamic_batching {}
    input { name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
    output { name: "y" data_type: TYPE_FP32 dims: [-1] }
"""
SCATTER = 'batch_output { target_name: "y" kind: BATCH_SCATTER_WITH_INPUT_SHAPE source_input: "x" }'
FEEDS = [{"x": np.float32(rows)} for rows in ([[1, 2, 3]], [[4], [5]], [[6, 7, 8, 9]])]


def batch_input(kind, source="x"):
    return f'batch_input {{ kind: BATCH_{kind} target_name: "made" data_type: TYPE_FP32 source_input: "{source}" }}'


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ELEMENT_COUNT", [3, 2, 4]),
        ("ACCUMULATED_ELEMENT_COUNT", [3, 5, 9]),
        ("ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 3, 5, 9]),
        ("MAX_ELEMENT_COUNT_AS_SHAPE", [0, 0, 0, 0]),
        ("ITEM_SHAPE", [3, 1, 1, 4]),
        ("ITEM_SHAPE_FLATTEN", [3, 1, 1, 4]),
    ],
)
def test_the_model_gets_each_kind_of_batch_input(repository, kind, expected):  # noqa: F811
    model = build(
        f"""(float[T] x, float[{"R, 1" if kind == "ITEM_SHAPE" else "R"}] made) => (float[4, K] y) {{
            row = Reshape(made, flat)
            y = Expand(row, four)
        }}""",
        flat=[1, -1],
        four=[4, 1],
    )
    add_model(repository, "model", RAGGED + batch_input(kind), model)
    answers, rows = run(load(repository, "model"), *FEEDS)
    assert (answers, rows) == ([{"y": [expected]}, {"y": [expected] * 2}, {"y": [expected]}], [4])


def test_a_batch_output_takes_its_requests_shapes(repository):  # noqa: F811
    add_model(repository, "model", RAGGED + SCATTER, build("(float[T] x) => (float[T] y) { y = Neg(x) }"))
    pipeline = load(repository, "model")
    assert run(pipeline, *FEEDS) == ([{"y": (-feed["x"]).tolist()} for feed in FEEDS], [4])
    add_model(repository, "model", RAGGED + SCATTER + batch_input("ITEM_SHAPE", "z"))
    assert 'source_input of "made" is "z"; expected one of "x"' in fault_of(repository, "model")


def test_a_library_gives_custom_operators(repository):  # noqa: F811
    model = build("(string[N] x) => (string[N] y) { y = Identity(x) }")
    model.graph.node[0].CopyFrom(onnx.helper.make_node("StringUpper", ["x"], ["y"], domain="ai.onnx.contrib"))
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    config = tensors("input", "STRING", "[-1]", "x") + tensors("output", "STRING", "[-1]", "y")
    folder = add_model(repository, "model", config, model)
    assert "StringUpper" in fault_of(repository, "model")
    add_model(repository, "model", config + 'model_operations { op_library_filename: "libops.so" }')
    assert 'op_library_filename is "libops.so", but there is no such file' in fault_of(repository, "model")
    (folder / "libops.so").write_text("not a library")
    assert "libops.so" in fault_of(repository, "model")
    # Importing the package would make every process that the tests start use protobuf's slow parser.
    [library] = (file for file in importlib.metadata.files("onnxruntime_extensions") if file.suffix == ".so")
    (folder / "1/libops.so").symlink_to(library.locate())
    assert run(load(repository, "model"), {"x": np.array(["abc"], object)})[0] == [{"y": ["ABC"]}]

"""Builds Triton repositories, and calls a server with Triton's own client."""

import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from tests.support.models import build, house, save

ADD_AND_SUBTRACT = build(
    """(int32[N, 4] INPUT0, int32[N, 4] INPUT1) => (int32[N, 4] OUTPUT0, int32[N, 4] OUTPUT1, int32[N, 4] UNLISTED) {
        OUTPUT0 = Add(INPUT0, INPUT1)
        OUTPUT1 = Sub(INPUT0, INPUT1)
        UNLISTED = Mul(INPUT0, INPUT1)
    }"""
)
SIMPLE = """# Adds and subtracts.
name: "simple"
platform: "onnxruntime_onnx"
max_batch_size: 8
input [
  {
    name: "INPUT0"
    data_type: TYPE_INT32
    dims: [ 4 ]
  },
  { name: 'INPUT1', data_type: TYPE_INT32, dims: 4 }
]
output { name: "OUTPUT0" data_type: TYPE_INT32 dims: [4] label_filename: "labels.txt" }
output: { name: "OUTPUT1"; data_type: TYPE_INT32; dims: [4] }
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
instance_group [ { count: 2, kind: KIND_CPU } ]
"""
LABELS = "tench\ngreat white shark\n\ncafé: au lait\n"


def connect(api, server, **options):
    """`api` is tritonclient.http or tritonclient.grpc."""
    return api.InferenceServerClient(server.http if api is tritonclient.http else server.grpc, **options)


def inputs_for(api, **arrays):
    inputs = [
        api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)) for name, array in arrays.items()
    ]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array)
    return inputs


def add_model(repository, name, config, model=None, versions=(1,), file="model.onnx"):
    folder = repository / name
    for version in versions:
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        if model is not None:
            save(model, folder / str(version) / file)
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.pbtxt").write_text(config)
    return folder


def add_simple(repository):
    folder = add_model(repository, "simple", SIMPLE, ADD_AND_SUBTRACT)
    (folder / "labels.txt").write_text(LABELS)
    return folder


def add_house(repository, config, **options):
    return add_model(repository, "house", config, house(), **options)


def tensors(role, datatype, dims, *names):
    return "".join(f'{role} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} }}\n' for name in names)


def step(model, inputs, outputs, version=-1):
    maps = [("input_map", inputs), ("output_map", outputs)]
    entries = " ".join(
        f'{role} {{ key: "{key}" value: "{value}" }}' for role, pairs in maps for key, value in pairs.items()
    )
    return f'{{ model_name: "{model}" model_version: {version} {entries} }}'


def ensemble(inputs, outputs, *steps, datatype="INT32", dims="[4]"):
    ends = tensors("input", datatype, dims, *inputs) + tensors("output", datatype, dims, *outputs)
    return f'platform: "ensemble"\nmax_batch_size: 8\n{ends}ensemble_scheduling {{ step [ {", ".join(steps)} ] }}\n'


# twice_a is (a + b) + (a - b). The steps are out of order, and one hidden output has the name of a live tensor.
TWICE = ensemble(
    ["a", "b"],
    ["twice_a", "OUTPUT1"],
    step("simple", {"INPUT0": "sum", "INPUT1": "OUTPUT1"}, {"OUTPUT0": "twice_a"}),
    step("simple", {"INPUT0": "a", "INPUT1": "b"}, {"OUTPUT0": "sum", "OUTPUT1": "OUTPUT1"}),
)

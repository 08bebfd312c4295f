"""The models of the server that most end-to-end tests share."""

import numpy as np
import onnx
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from opserve_protos.dtypes import TO_NUMPY
from tests.support.models import build, encoder, house, random, save, save_encoder

NUMERIC = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
NARROW_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
ODD_INPUTS, ODD_OUTPUTS = ("onnx::Shape_9", "ids:0"), ("head/scale_0.tmp_1", "350")


def identities(dtypes):
    """Each input, named as its type, comes back as out_NAME."""
    model = build("() => () {}")
    for dtype in dtypes:
        element = onnx.helper.np_dtype_to_tensor_dtype(TO_NUMPY[dtype])
        model.graph.input.append(onnx.helper.make_tensor_value_info(dtype, element, ["N", None]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"out_{dtype}", element, ["N", None]))
        model.graph.node.append(onnx.helper.make_node("Identity", [dtype], [f"out_{dtype}"]))
    return model


def classifier():
    features = random(60, 4)
    return LogisticRegression().fit(features, np.array(["dog", "cat", "owl"])[features[:, :3].argmax(1)])


MODELS = {
    "house": house(),
    "tokens": encoder(),
    "types": identities((*NUMERIC, "string")),
    "narrow": identities(NARROW_FLOATS),
    "ratio": build("(float[N, 2, 3] a, float[N, 2, 3] b) => (float[N, 2, 3] y) { y = Div(a, b) }"),
    "quotient": build("(int64[N, 1] n) => (int64[N, 1] y) { y = Div(whole, n) }", whole=60),
    "wide": build("(float[N, M] x) => (float[N, M] y) { y = Neg(x) }"),
    "scalar": build("(float x, int64[3] v) => (float y, int64[3] w) { y = Exp(x)  w = Neg(v) }"),
    "any_rank": build("(float[] x) => (float[] y) { y = Neg(x) }"),
    "fixed": house(rows=4),
    "fixed_mixing": build("(float[2, 3] x) => (float[2, 3] y) { y = Softmax<axis = 0>(x) }"),
    "optional": build(
        """(float[N, 2] x, float[2] shift, optional(float[N, 2]) extra) => (float[N, 2] y, bool given) {
            y = Add(x, shift)
            given = OptionalHasElement(extra)
        }""",
        shift=np.float32([10, 20]),
    ),
    "sequence": build("(seq(float[2]) x) => (seq(float[2]) y, int64 n) { y = Identity(x)  n = SequenceLength(x) }"),
    "zipmap": to_onnx(classifier(), random(1, 4)),
    "org/odd": build(
        """(float[N, 2] "onnx::Shape_9", float[N, 2] "ids:0")
            => (float[N, 2] "head/scale_0.tmp_1", float[N, 2] "350") {
            "head/scale_0.tmp_1" = Add("onnx::Shape_9", "ids:0")
            "350" = Sub("onnx::Shape_9", "ids:0")
        }"""
    ),
    "detector": build(
        """(float[1, M] scores) => (int64[K, 2] found) {
            high = Greater(scores, half)
            places = NonZero(high)
            found = Transpose(places)
        }""",
        half=np.float32(0.5),
    ),
    "picky": build("(float[N, M] x) => (float[N, 2, K] y) { y = Reshape(x, shape) }", shape=[0, 2, -1]),
}


def save_zoo(folder):
    """Writes the models' files, and returns their configuration."""
    models = {name: {"source": str(save(model, folder / f"{name}.onnx"))} for name, model in MODELS.items()}
    save(house(), folder / "external/model.onnx", save_as_external_data=True, size_threshold=0)
    every_type = {dtype: {"dtype": dtype, "optional": True} for dtype in TO_NUMPY}
    return models | {
        "text": {"source": str(save_encoder(folder / "text"))},
        "cutting": {"source": "text", "truncate": True, "allow_token_ids": True},
        "tokens": models["tokens"] | {"allow_token_ids": True},
        "external": {"source": "external"},
        "unchecked": models["tokens"] | {"inputs": {"input_ids": {"check_ids": False}}},
        "aliased": {
            "source": "org/odd.onnx",
            "inputs": {"onnx::Shape_9": {"alias": "a"}, "ids:0": {"alias": "b"}},
            "outputs": {"350": {"alias": "difference"}},
        },
        "echo": {"pipeline": [{"op": "reader", "inputs": every_type}, {"op": "sample_ops:Echo"}]},
        "obey": models["house"] | {"pipeline": [{"op": "infer"}, {"op": "sample_ops:Obey"}]},
    }

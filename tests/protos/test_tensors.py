import struct

import numpy as np
import pytest

from opserve_protos.dtypes import TO_NUMPY
from opserve_protos.errors import InvalidArgument
from opserve_protos.messages import Request
from opserve_protos.tensors import read_headers
from opserve_protos.v1 import inference_pb2 as pb
from tests.support.tensors import any_tensor


def encode(inputs):
    return pb.PredictRequest.FromString(b"".join(Request("model", inputs=inputs).to_wire())).inputs


def decode(*tensors):
    read_headers(tensors)
    return Request.from_parts(pb.PredictRequest(inputs=tensors), [tensor.data for tensor in tensors], "", None).inputs


@pytest.mark.parametrize("dtype", TO_NUMPY)
def test_any_tensor_survives_the_codec_exactly(dtype):
    random = np.random.default_rng(1)
    for _ in range(100):
        # Transposed, since the wire is row-major whatever the array's layout.
        array = any_tensor(dtype, random).T
        back = decode(*encode({"x": array}))["x"]
        assert (back.dtype, back.shape) == (array.dtype, array.shape)
        assert back.tolist() == array.tolist() if dtype == "string" else back.tobytes() == array.tobytes()


def test_the_bytes_are_as_the_proto_file_says():
    inputs = {"n": np.array([[1, 2]], np.int16), "s": np.array(["é", ""], object)}
    numbers, strings = encode(inputs)
    assert numbers.data == struct.pack("<2h", 1, 2)
    assert strings.data == b"\2\0\0\0\xc3\xa9\0\0\0\0"


@pytest.mark.parametrize(
    ("dtype", "shape", "data", "cause"),
    [
        (pb.FLOAT32, [2], b"1234", "has 4 bytes; float32 of shape [2] takes 8"),
        (pb.FLOAT32, [-1], b"1234", "cannot be negative"),
        (pb.FLOAT32, [2**32, 2**32], b"", "the limit is 268435456 elements"),
        (pb.FLOAT32, [0, 2**62, 2**62], b"", "the limit is 268435456 elements"),
        (pb.FLOAT32, [1] * 33, b"1234", "has 33 axes"),
        (0, [1], b"1", "no known dtype"),
        (99, [1], b"1", "no known dtype"),
        (pb.BOOL, [1], b"\2", "not 0 or 1"),
        (pb.STRING, [1], b"\5\0\0\0abc", "ends inside string 0"),
        (pb.STRING, [1], b"\1\0\0\0abc", "2 bytes left over"),
        (pb.STRING, [2**20], b"", "the limit is 262144"),
    ],
)
def test_a_malformed_tensor_is_refused(dtype, shape, data, cause):
    with pytest.raises(InvalidArgument) as refusal:
        decode(pb.Tensor(name="x", dtype=dtype, shape=shape, data=data))
    assert cause in refusal.value.message


def test_a_name_cannot_repeat():
    with pytest.raises(InvalidArgument, match="given twice"):
        decode(*[pb.Tensor(name="x", dtype=pb.INT8, data=b"1")] * 2)

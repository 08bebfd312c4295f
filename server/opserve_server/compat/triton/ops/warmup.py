"""Runs the samples of a config.pbtxt's model_warmup."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError
from opserve_protos.metadata import shapes_agree
from opserve_protos.tensors import array_from_bytes
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError, explaining
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.format.tensors import Declared, dtype_of
from opserve_server.ops.interface import Context, Tensors


def warm_up(member: Member, names: Collection[str], run: Callable[[Tensors, Context], object]) -> None:
    """`names` are the model's own inputs, which `run` takes. It may return an exception. Raises StartupError."""
    for sample in member.config.model_warmup:
        with explaining(f"model_warmup {shown(sample.name)} failed: ", catch=(StartupError, ServingError, ValueError)):
            rows, limit = max(sample.batch_size, 1), member.config.max_batch_size
            if 0 < limit < rows:
                raise StartupError(f"it has batch_size {rows}; max_batch_size is {limit}")
            inputs = {}
            for name, tensor in sorted(sample.inputs.items()):
                if name not in names:
                    raise StartupError(f"the model has no input {shown(name)}; it has {listed(names)}")
                row, stated = (
                    _row(tensor, f"input {shown(name)}", member.warmup_data),
                    member.inputs.get(name, Declared()),
                )
                array = np.stack([row] * rows) if limit else row
                inputs[name] = stated.inwards(array) if shapes_agree(array.shape, stated.shape) else array
            for _ in range(max(sample.count, 1)):
                if isinstance(result := run(inputs, Context("warmup", {})), Exception):
                    raise result


def _row(tensor: pb.Warmup.Tensor, label: str, files: Mapping[str, bytes]) -> Array:
    dtype, shape = dtype_of(tensor.data_type, label), list(tensor.dims)
    if min(shape, default=0) < 0:
        raise StartupError(f"{label} has dims {shape}; give real sizes")
    if tensor.input_data_file:
        with explaining(f"the input_data_file of {label} ", catch=ValueError):
            return array_from_bytes(dtype, shape, files[tensor.input_data_file])
    if dtype == "string":
        return np.full(shape, "", object)
    # From 0 to 1, since a larger integer may not be a valid id.
    values = np.random.default_rng(0).random(shape) if tensor.random_data else np.zeros(shape)
    return np.asarray(values if dtypes.is_float(dtype) else np.rint(values)).astype(dtype)

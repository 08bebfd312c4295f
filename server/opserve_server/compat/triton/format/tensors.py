"""A config.pbtxt's inputs and outputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opserve_common.open_inference.datatypes import FROM_CONFIG_TYPE
from opserve_protos.dtypes import Array
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.compat.triton.format.files import read_labels


@dataclass(frozen=True)
class Declared:
    """One input or output. Its shapes are whole, or None where the file leaves them to the model."""

    dtype: str | None = None
    # As callers see it, and as the model has it.
    shape: tuple[int, ...] | None = None
    model_shape: tuple[int, ...] | None = None
    batch_axis: bool | None = None
    optional: bool = False
    labels: tuple[str, ...] = ()

    @property
    def reshaped(self) -> bool:
        return self.shape != self.model_shape

    def inwards(self, array: Array) -> Array:
        return _reshaped(array, self.shape or (), self.model_shape or ()) if self.reshaped else array

    def outwards(self, array: Array) -> Array:
        return _reshaped(array, self.model_shape or (), self.shape or ()) if self.reshaped else array

    def config(self, shape: tuple[int, ...] | None) -> dict[str, Any]:
        """The keys of a TensorConfig, with one of its two shapes."""
        return {"dtype": self.dtype, "shape": shape, "batch_axis": self.batch_axis}


def declared(config: pb.ModelConfig, role: str, folder: Path) -> dict[str, Declared]:
    """`role` is "input" or "output". Raises StartupError."""
    tensors: dict[str, Declared] = {}
    batch = (-1,) if config.max_batch_size else ()
    for tensor in getattr(config, role):
        label = f"{role} {shown(tensor.name)}"
        if not tensor.name or tensor.name in tensors:
            raise StartupError(f"{label} is given twice" if tensor.name else f"an {role} has no name")
        shape = model_shape = (*batch, *_sizes(tensor.dims, label)) if tensor.dims else None
        if tensor.HasField("reshape"):
            model_shape = (*batch, *_sizes(tensor.reshape.shape, label))
            if shape is None or (math.prod(shape), shape.count(-1)) != (math.prod(model_shape), model_shape.count(-1)):
                raise StartupError(
                    f"{label} has dims {list(tensor.dims)} and reshape {list(tensor.reshape.shape)}; "
                    "they need as many elements, and as many of -1"
                )
        tensors[tensor.name] = Declared(
            dtype_of(tensor.data_type, label) if tensor.data_type else None,
            shape,
            model_shape,
            # A file with no inputs and no max_batch_size leaves batching to the model.
            bool(batch) if batch or config.input else None,
            role == "input" and tensor.optional,
            read_labels(folder, tensor.label_filename) if role == "output" and tensor.label_filename else (),
        )
    return tensors


def _reshaped(array: Array, given: Iterable[int], wanted: Iterable[int]) -> Array:
    """The sizes of -1 in one shape stand, in order, for those in the other."""
    open_sizes = (size for size, stated in zip(array.shape, given, strict=True) if stated == -1)
    return array.reshape([next(open_sizes) if size == -1 else size for size in wanted])


def _sizes(dims: Iterable[int], label: str) -> tuple[int, ...]:
    if min(sizes := tuple(dims), default=0) < -1:
        raise StartupError(f"{label} has the sizes {list(sizes)}; the only negative size is -1, for any")
    return sizes


def dtype_of(number: int, label: str) -> str:
    name = pb.DataType.Name(number) if number in pb.DataType.values() else ""  # type: ignore[arg-type]
    if name not in FROM_CONFIG_TYPE:
        raise StartupError(f"{label} needs a data_type, one of {listed(FROM_CONFIG_TYPE)}")
    return FROM_CONFIG_TYPE[name]

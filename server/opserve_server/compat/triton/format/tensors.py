"""A config.pbtxt's inputs, outputs and warm-up, as the options of the step that runs its model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opserve_common.open_inference.datatypes import FROM_CONFIG_TYPE
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.compat.triton.format.files import read_labels, read_warmup_data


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
            _dtype(tensor.data_type, label) if tensor.data_type else None,
            shape,
            model_shape,
            # A file with no inputs and no max_batch_size leaves batching to the model.
            bool(batch) if batch or config.input else None,
            role == "input" and tensor.optional,
            read_labels(folder, tensor.label_filename) if role == "output" and tensor.label_filename else (),
        )
    return tensors


def warmups(config: pb.ModelConfig, folder: Path) -> list[dict[str, Any]]:
    """The `warmups` of a MappedInfer step."""
    samples = []
    for sample in config.model_warmup:
        rows = max(sample.batch_size, 1) if config.max_batch_size else None
        if (rows or 0) > config.max_batch_size:
            raise StartupError(
                f"model_warmup {shown(sample.name)} has batch_size {rows}; max_batch_size is {config.max_batch_size}"
            )
        inputs = {}
        for name, tensor in sorted(sample.inputs.items()):
            label = f"input {shown(name)} of model_warmup {shown(sample.name)}"
            if min(tensor.dims, default=0) < 0:
                raise StartupError(f"{label} has dims {list(tensor.dims)}; give real sizes")
            inputs[name] = {
                "dtype": _dtype(tensor.data_type, label),
                "shape": tuple(tensor.dims),
                "random": tensor.random_data,
                "data": read_warmup_data(folder, tensor.input_data_file) if tensor.input_data_file else None,
            }
        samples.append({"name": sample.name, "rows": rows, "count": max(sample.count, 1), "inputs": inputs})
    return samples


def _sizes(dims: Iterable[int], label: str) -> tuple[int, ...]:
    if min(sizes := tuple(dims), default=0) < -1:
        raise StartupError(f"{label} has the sizes {list(sizes)}; the only negative size is -1, for any")
    return sizes


def _dtype(number: int, label: str) -> str:
    name = pb.DataType.Name(number) if number in pb.DataType.values() else ""  # type: ignore[arg-type]
    if name not in FROM_CONFIG_TYPE:
        raise StartupError(f"{label} needs a data_type, one of {listed(FROM_CONFIG_TYPE)}")
    return FROM_CONFIG_TYPE[name]

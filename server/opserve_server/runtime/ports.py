"""Presents each of a graph's inputs and outputs as plain tensors.

A sequence of tensors is one tensor with an extra first axis. A map NAME is the tensor NAME, with
its values, and the tensor NAME.keys; a sequence of maps, which is what ZipMap gives, has a row of
values for each map.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, Unimplemented
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.runtime.graph import Graph, attribute, shape_of

# Before this IR version every weight was also listed as an input, and none could be fed.
_OVERRIDABLE_WEIGHTS_IR = 4


@dataclass(frozen=True)
class Port:
    kind: Literal["tensor", "sequence", "map", "maps"]
    spec: TensorSpec
    keys: TensorSpec | None = None
    # The symbolic name of each axis, or "".
    axis_names: tuple[str, ...] = ()
    # The keys of a sequence of maps, in the model's own order, when the graph lists them.
    labels: tuple[Any, ...] = ()

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (self.spec, self.keys) if self.keys else (self.spec,)

    def to_runtime(self, tensors: Mapping[str, Array]) -> Any:
        values = tensors[self.spec.name]
        if self.kind == "sequence":
            if not values.ndim:
                raise InvalidArgument(f"input {shown(self.spec.name)} is a scalar; expected a list of tensors")
            return [values[index, ...] for index in range(len(values))]
        if self.keys:
            keys = tensors[self.keys.name].tolist()
            if len(keys) != len(values) or len(set(keys)) != len(keys):
                raise InvalidArgument(
                    f"input {shown(self.keys.name)} needs one distinct key for each of the {len(values)} "
                    f"values of {shown(self.spec.name)}"
                )
            return dict(zip(keys, values.tolist(), strict=True))
        return values

    def from_runtime(self, value: Any) -> dict[str, Array]:
        name, dtype = self.spec.name, dtypes.TO_NUMPY[self.spec.dtype]
        if value is None:
            return {}
        if self.kind == "sequence":
            if len({item.shape for item in value}) > 1:
                raise Unimplemented(f"output {shown(name)} is a sequence of tensors that differ in shape")
            return {name: np.array(value, dtype)}
        if self.keys:
            maps = [value] if self.kind == "map" else value
            keys = list(self.labels or (maps[0] if maps else ()))
            rows = np.array([[row[key] for key in keys] for row in maps], dtype).reshape(len(maps), len(keys))
            return {
                name: rows[0] if self.kind == "map" else rows,
                self.keys.name: np.array(keys, dtypes.TO_NUMPY[self.keys.dtype]),
            }
        return {name: value}


def input_ports(graph: Graph) -> list[Port]:
    overridable = graph.model.ir_version >= _OVERRIDABLE_WEIGHTS_IR
    values = [value for value in graph.model.graph.input if overridable or value.name not in graph.constants]
    return [_port(graph, value.name, value.type, value.name in graph.constants) for value in values]


def output_ports(graph: Graph) -> list[Port]:
    return [_port(graph, value.name, value.type, False) for value in graph.model.graph.output]


def _port(graph: Graph, name: str, kind: onnx.TypeProto, optional: bool) -> Port:
    if kind.HasField("optional_type"):
        return _port(graph, name, kind.optional_type.elem_type, True)
    if kind.HasField("tensor_type"):
        tensor = kind.tensor_type
        spec = TensorSpec(name, _dtype(name, tensor.elem_type), shape_of(tensor), optional=optional)
        return Port("tensor", spec, axis_names=tuple(dim.dim_param for dim in tensor.shape.dim))
    element = kind.sequence_type.elem_type
    if element.HasField("tensor_type"):
        shape = shape_of(element.tensor_type)
        dtype = _dtype(name, element.tensor_type.elem_type)
        return Port("sequence", TensorSpec(name, dtype, None if shape is None else (-1, *shape), False, optional))
    if not kind.HasField("map_type") and not element.HasField("map_type"):
        raise StartupError(f"{shown(name)} is not a tensor, a sequence or a map, so no request can carry it")

    single = kind.HasField("map_type")
    mapping = (kind if single else element).map_type
    labels = _labels(graph.producers.get(name))
    count = len(labels) or -1
    dtype = _dtype(name, mapping.value_type.tensor_type.elem_type)
    spec = TensorSpec(name, dtype, (count,) if single else (-1, count), not single, optional)
    keys = TensorSpec(f"{name}.keys", _dtype(name, mapping.key_type), (count,), False, optional)
    return Port("map" if single else "maps", spec, keys, labels=labels)


def _labels(node: onnx.NodeProto | None) -> tuple[Any, ...]:
    if node is None or node.op_type != "ZipMap":
        return ()
    texts = attribute(node, "classlabels_strings", ())
    return tuple(text.decode() for text in texts) or tuple(attribute(node, "classlabels_int64s", ()))


def _dtype(name: str, element_type: int) -> str:
    dtype = dtypes.FROM_NUMPY.get(onnx.helper.tensor_dtype_to_np_dtype(element_type)) if element_type else None
    if dtype is None:
        spelt = onnx.TensorProto.DataType.Name(element_type).lower()
        raise StartupError(f"{shown(name)} has the element type {spelt}, which no request can carry")
    return dtype

"""Reads the structure of an ONNX file, without its weights."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from opserve_protos.dtypes import Array
from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.base.load_cache import cached_per_load

Shape = tuple[int, ...]

# Larger constants are weights, whose values say nothing about the structure.
_SMALL_CONSTANT_BYTES = 4096
# Integers are positions or shapes.
_SMALL_INT64_BYTES = 2**20


class Graph:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = _read_structure(path)
        graph = self.model.graph
        # Includes the bodies of If, Loop and Scan, each after the node that holds it.
        self.nodes = list(all_nodes(graph))
        self.constants = dict(_constants(graph))
        self.types = {value.name: value.type for value in (*graph.value_info, *graph.output, *graph.input)}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[onnx.NodeProto]] = {}
        for node in self.nodes:
            for name in node.input:
                self.consumers.setdefault(name, []).append(node)

    def editable(self) -> onnx.ModelProto:
        """A new copy. Unlike `model`, it has the weights that are stored inside the file."""
        return onnx.load(self.path, load_external_data=False)

    def shape(self, name: str) -> Shape | None:
        """With -1 for a size that is not fixed. None if even the rank is unknown."""
        if name in self.constants:
            return tuple(self.constants[name].dims)
        return shape_of(self.types[name].tensor_type) if name in self.types else None

    def value(self, name: str) -> Array | None:
        """The value of a small constant."""
        tensor = self.constants.get(name)
        if tensor is None or tensor.data_location == onnx.TensorProto.EXTERNAL:
            return None
        return numpy_helper.to_array(tensor)

    def reached_from(self, names: Iterable[str], passes: Callable[[onnx.NodeProto, str], bool]) -> set[str]:
        """These tensors, and all made from them. `passes` says whether to follow a tensor through a node."""
        reached = set(pending := list(names))
        while pending:
            for node, name in self.readers([pending.pop()]):
                if passes(node, name):
                    pending += set(node.output) - reached
                    reached.update(node.output)
        return reached

    def readers(self, names: Iterable[str]) -> Iterator[tuple[onnx.NodeProto, str]]:
        """Each node that reads one of these tensors, with the tensor."""
        return ((node, name) for name in names for node in self.consumers.get(name, ()))

    def follows_inputs(self, name: str) -> bool:
        """Whether the tensor depends on a request at all, if only on a shape."""
        return name in self._from_inputs

    @functools.cached_property
    def _from_inputs(self) -> set[str]:
        inputs = {value.name for value in self.model.graph.input} - self.constants.keys()
        from_bodies = {name for node in self.nodes if subgraphs(node) for name in node.output}
        return self.reached_from(inputs | from_bodies, lambda *_: True)

    def weight_files(self) -> dict[str, int]:
        """Each file of external weights, relative to the graph's folder, with the size that it needs."""
        sizes: dict[str, int] = {}
        for tensor in self.constants.values():
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if location := entries.get("location"):
                end = int(entries.get("offset", 0)) + int(entries.get("length", 0))
                sizes[location] = max(sizes.get(location, 0), end)
        return sizes


read_graph = cached_per_load(Graph)


def shape_of(tensor: onnx.TypeProto.Tensor) -> Shape | None:
    if not tensor.HasField("shape"):
        return None
    return tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [item.g for item in node.attribute if item.HasField("g")]


def names_read(node: onnx.NodeProto) -> list[str]:
    """With those that its subgraphs read."""
    return [*node.input, *(name for body in subgraphs(node) for inner in all_nodes(body) for name in inner.input)]


def upstream(
    nodes: Sequence[onnx.NodeProto], names: Iterable[str], inputs_of: Callable[[onnx.NodeProto], Iterable[str]]
) -> set[str]:
    """`names`, and the tensors that they come from. `nodes` are in running order."""
    found = set(names)
    for node in reversed(nodes):
        if not found.isdisjoint(node.output):
            found.update(filter(None, inputs_of(node)))
    return found


def node_label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {shown(node.name or node.output[0])}"


def _read_structure(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as fault:
        raise StartupError(f"cannot read {path}: {fault.strerror}") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise StartupError(
            f"{path} ({path.stat().st_size} bytes) is not a whole ONNX model; it may be cut short, "
            "in another format, or a Git LFS pointer"
        )
    for tensor in all_tensors(model):
        if _holds_weights(tensor):
            bare = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            bare.data_location = onnx.TensorProto.EXTERNAL
            tensor.CopyFrom(bare)
    # A message keeps its memory until it is dropped whole, so carry on with a copy.
    model = onnx.load_model_from_string(model.SerializeToString())
    inputs = [value.SerializeToString() for value in model.graph.input]
    # Both steps only add knowledge. ONNX Runtime is the judge of whether the model is sound.
    with contextlib.suppress(Exception):
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    with contextlib.suppress(Exception):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    for value, declared in zip(model.graph.input, inputs, strict=True):
        value.ParseFromString(declared)
    return model


def _holds_weights(tensor: onnx.TensorProto) -> bool:
    most = _SMALL_INT64_BYTES if tensor.data_type == tensor.INT64 else _SMALL_CONSTANT_BYTES
    # ByteSize copies the values, so the shape decides where it can. No type takes less than 2 bits.
    return (not tensor.external_data and math.prod(tensor.dims) > 4 * most) or tensor.ByteSize() > most


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for _, tensor in _constants(model.graph))


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for tensor in graph.initializer:
        yield tensor.name, tensor
    for node in graph.node:
        if node.op_type == "Constant":
            value = attribute(node, "value")
            integers = attribute(node, "value_ints", attribute(node, "value_int"))
            if value is None and integers is not None:
                shape = [len(integers)] if isinstance(integers, list) else []
                value = onnx.helper.make_tensor("", onnx.TensorProto.INT64, shape, integers if shape else [integers])
            if value is not None:
                yield node.output[0], value
        for body in subgraphs(node):
            yield from _constants(body)

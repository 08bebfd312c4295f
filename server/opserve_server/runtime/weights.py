"""Says how a model's weights are stored, reads them, and checks them against its graph."""

import math
from pathlib import Path

import onnx
from onnx import TensorProto

from opserve_protos.metadata import shapes_agree
from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.runtime.graph import Graph, Shape, attribute, node_label, shape_of

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "PRelu"}
_QUANTISED = {
    *("MatMulNBits", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "ConvInteger"),
    # The runtime fuses these with the products beside them, which then round their inputs too.
    *("QuantizeLinear", "DequantizeLinear"),
}
_BITS: dict[int, int] = {TensorProto.INT4: 4, TensorProto.UINT4: 4, TensorProto.INT8: 8, TensorProto.UINT8: 8}
_FLOATS: dict[int, str] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.DOUBLE: "fp64",
}


def is_quantised(graph: Graph) -> bool:
    return any(node.op_type in _QUANTISED for node in graph.nodes)


def stored_precision(graph: Graph) -> str:
    """That of its narrowest quantised weights, or else of its largest weight."""
    bits = [
        attribute(node, "bits", 4) if node.op_type == "MatMulNBits" else _BITS[weight.data_type]
        for name, weight in graph.constants.items()
        for node, _ in graph.readers([name])
        if node.op_type in _QUANTISED and weight.data_type in _BITS
    ]
    floats = [weight for weight in graph.constants.values() if weight.data_type in _FLOATS]
    largest = max(floats, key=lambda weight: math.prod(weight.dims), default=TensorProto())
    return f"int{min(bits)}" if bits else _FLOATS.get(largest.data_type, "fp32")


def load_external(tensor: onnx.TensorProto, folder: Path) -> onnx.TensorProto:
    """Moves its values into `tensor`, if they are in a file, and returns it.

    onnx's own loader refuses the links that a Hugging Face cache is made of.
    """
    if entries := {entry.key: entry.value for entry in tensor.external_data}:
        with (folder / entries["location"]).open("rb") as file:
            file.seek(int(entries.get("offset", 0)))
            tensor.raw_data = file.read(int(entries.get("length", -1)))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return tensor


def check_weights(graph: Graph) -> None:
    """ONNX Runtime's own messages give no shapes."""
    for name, needed in graph.weight_files().items():
        file = graph.path.parent / name
        if not file.is_file():
            raise StartupError(f"the weights file {shown(name)} is missing from beside {graph.path}")
        if (size := file.stat().st_size) < needed:
            raise StartupError(f"the weights file {shown(name)} has {size} bytes; {graph.path} needs {needed}")
    for value in graph.model.graph.input:
        declared, stored = shape_of(value.type.tensor_type), graph.shape(value.name)
        if value.name in graph.constants and not shapes_agree(declared, stored):
            raise StartupError(
                f"the weight {shown(value.name)} has shape {list(stored or ())}, but {graph.path.name} "
                f"declares {list(declared or ())}"
            )
    for node in graph.model.graph.node:
        operands = node.input[:2]
        shapes = [shape for name in operands if (shape := graph.shape(name))]
        if len(shapes) == 2 and any(name in graph.constants for name in operands) and _clash(node, *shapes):
            first, second = (
                f"{'the weight ' if name in graph.constants else ''}{shown(name)} of shape {list(shape)}"
                for name, shape in zip(operands, shapes, strict=True)
            )
            raise StartupError(f"in {graph.path.name}, the {node_label(node)} cannot combine {first} with {second}")


def _clash(node: onnx.NodeProto, left: Shape, right: Shape) -> bool:
    if node.domain not in ("", "ai.onnx"):
        return False
    if node.op_type in _BROADCASTING:
        pairs = [pair for pair in zip(reversed(left), reversed(right), strict=False) if 1 not in pair]
    elif node.op_type == "MatMul":
        pairs = [(left[-1], right[-2:][0])]
    elif node.op_type == "Gemm":
        pairs = [(left[0 if attribute(node, "transA") else -1], right[-1 if attribute(node, "transB") else 0])]
    elif node.op_type == "Conv" and min(len(left), len(right)) > 1:
        pairs = [(left[1], right[1] * attribute(node, "group", 1))]
    else:
        pairs = []
    return any(a != b and min(a, b) >= 0 for a, b in pairs)

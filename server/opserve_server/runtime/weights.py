"""Checks a model's weights against its graph. ONNX Runtime's own messages give no shapes."""

import onnx

from opserve_protos.metadata import shapes_agree
from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.runtime.graph import Graph, Shape, attribute, node_label, shape_of

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "PRelu"}


def check_weights(graph: Graph) -> None:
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

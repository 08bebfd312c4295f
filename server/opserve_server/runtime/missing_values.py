"""Finds the inputs for which a graph treats NaN as a missing value."""

import math

import onnx

from opserve_server.runtime.graph import Graph, attribute

# A NaN that goes into one of these comes out as a NaN, and changes no other value.
_PASS_ON = {
    *("Identity", "Concat", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather"),
    *("ArrayFeatureExtractor", "FeatureVectorizer", "Scaler", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Log", "Sqrt"),
}
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def handles_missing(graph: Graph, name: str) -> bool:
    """Whether every path from the tensor ends at a node that imputes a NaN, or has a branch for it.

    One path that does not is enough to spoil an answer, and a comparison or an ArgMax would hide that.
    """
    carriers = graph.reached_from([name], _passes_on)
    if not carriers <= graph.consumers.keys() - {value.name for value in graph.model.graph.output}:
        return False
    ends = [end for end in graph.readers(carriers) if not _passes_on(*end) and end[0].op_type not in ("Shape", "Size")]
    return bool(ends) and all(_handles(graph, *end) for end in ends)


def _passes_on(node: onnx.NodeProto, tensor: str) -> bool:
    return node.op_type in _PASS_ON or (node.op_type == "Cast" and attribute(node, "to") in _FLOATS)


def _handles(graph: Graph, node: onnx.NodeProto, tensor: str) -> bool:
    if node.op_type == "Imputer":
        return math.isnan(attribute(node, "replaced_value_float", 0.0))
    if node.op_type.startswith("TreeEnsemble"):
        # Exporters write all zeros for trees that know nothing of missing values.
        return any(attribute(node, "nodes_missing_value_tracks_true", ()))
    if node.op_type == "Where":
        test = graph.producers.get(node.input[0])
        return test is not None and (test.op_type, *test.input) == ("IsNaN", tensor) and node.input[1] != tensor
    return node.op_type == "IsNaN"

"""Lets a run choose the positions that get logits, in a graph that was exported to give only the last one's."""

import onnx

from opserve_server.runtime.graph import Graph, attribute, upstream

POSITIONS = "logit_positions"


def choose_positions(graph: Graph, model: onnx.ModelProto) -> None:
    """Gives `model`, an editable copy of `graph`, the input POSITIONS. At [-1], the model computes what it did."""
    attended = (name for node in model.graph.node if node.op_type == "GroupQueryAttention" for name in node.input)
    before_attention = upstream(model.graph.node, filter(None, attended), lambda node: node.input)
    nodes = {node.output[0]: node for node in model.graph.node}
    for name, node in nodes.items():
        if node.op_type != "Gather" or attribute(node, "axis") != 1 or name in before_attention:
            continue
        index, readers = _value(graph, node.input[1]), graph.consumers.get(name, [])
        if index == [-1]:
            node.input[1] = POSITIONS
        elif index == -1 and all(_restores_the_axis(graph, reader) for reader in readers):
            node.input[1] = POSITIONS
            for reader in readers:
                nodes[reader.output[0]].CopyFrom(onnx.helper.make_node("Identity", [name], reader.output))
    model.graph.input.append(onnx.helper.make_tensor_value_info(POSITIONS, onnx.TensorProto.INT64, ["positions"]))
    # The shapes that the graph states from there on are those of one position.
    for value in (*model.graph.value_info, *model.graph.output):
        if value.name == "logits" or (value.name in nodes and value.name not in before_attention):
            value.type.tensor_type.ClearField("shape")


def _restores_the_axis(graph: Graph, node: onnx.NodeProto) -> bool:
    return node.op_type == "Unsqueeze" and [_value(graph, name) for name in node.input[1:]] == [[1]]


def _value(graph: Graph, name: str) -> object:
    return None if (value := graph.value(name)) is None else value.tolist()

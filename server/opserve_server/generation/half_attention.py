"""Moves a graph's attention and cache to fp16, and leaves the rest of it at fp32.

CUDA has no GroupQueryAttention for fp32. The runtime would run those nodes on the CPU, over a copy of the cache that it
takes only once, and every step would then see the same stale keys. The other layers stay as they are, since some
models, such as T5 and Gemma, overflow fp16 there.
"""

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

_WITH_FP32_ATTENTION = ("cpu",)
# By position: queries, keys and values; the rotary tables; a bias; sinks; and the weights that normalise heads.
_FLOAT_INPUTS = (0, 1, 2, 7, 8, 10, 11, 14, 15)


def cache_dtype(element_type: int, device: str) -> np.dtype[np.generic]:
    """For a graph that was exported with a cache of `element_type`."""
    return onnx.helper.tensor_dtype_to_np_dtype(
        TensorProto.FLOAT16 if needs_half(element_type, device) else element_type
    )


def needs_half(element_type: int, device: str) -> bool:
    return element_type == TensorProto.FLOAT and device not in _WITH_FP32_ATTENTION


def attend_at_half(model: onnx.ModelProto) -> None:
    """Edits each GroupQueryAttention whose cache is an input of the graph."""
    graph = model.graph
    inputs = {value.name for value in graph.input}
    nodes: list[onnx.NodeProto] = []
    halved: set[str] = set()
    planes: set[str] = set()
    for node in graph.node:
        if node.op_type != "GroupQueryAttention" or inputs.isdisjoint(node.input[3:4]):
            nodes.append(node)
            continue
        planes.update(node.input[3:5], node.output[1:3])
        for place, name in enumerate(node.input):
            if name and place in _FLOAT_INPUTS:
                node.input[place] = _half(name)
                if name not in halved:
                    halved.add(name)
                    nodes.append(make_node("Cast", [name], [_half(name)], to=TensorProto.FLOAT16))
        seen = node.output[0]
        node.output[0] = _half(seen)
        nodes += [node, make_node("Cast", [_half(seen)], [seen], to=TensorProto.FLOAT)]
    del graph.node[:]
    graph.node.extend(nodes)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in planes and value.HasField("type"):
            value.type.tensor_type.elem_type = TensorProto.FLOAT16


def _half(name: str) -> str:
    return f"{name}/fp16"

"""GPT-2 in the form that onnxruntime-genai's builder gives other decoders: GroupQueryAttention over a cache."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Gelu's attribute "approximate", for each of transformers' names.
_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_fast": "tanh", "gelu_pytorch_tanh": "tanh"}
_CACHES = ("past_key_values", "present")


class _Graph:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def constant(self, array: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"constant.{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, tensor: Any) -> str:
        return self.constant(tensor.detach().numpy().astype(self.dtype))

    def node(self, op: str, *inputs: str, outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        name = f"{op}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, outputs or [name], name, **attributes))
        return self.nodes[-1].output[0]

    def linear(self, hidden: str, layer: Any) -> str:
        return self.node("Add", self.node("MatMul", hidden, self.weight(layer.weight)), self.weight(layer.bias))

    def norm(self, hidden: str, layer: Any) -> str:
        scale, bias = self.weight(layer.weight), self.weight(layer.bias)
        return self.node("LayerNormalization", hidden, scale, bias, epsilon=layer.eps)


def build(model: Any, out: Path, precision: str) -> None:
    config, body = model.config, model.transformer
    if config.activation_function not in _GELUS:
        sys.exit(f"its activation_function is {config.activation_function}; expected one of {', '.join(_GELUS)}")
    graph = _Graph(np.dtype(np.float16 if precision == "fp16" else np.float32))
    node, element = graph.node, helper.np_dtype_to_tensor_dtype(graph.dtype)
    heads, head_size = config.n_head, config.n_embd // config.n_head
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch_size", length])
        for name, length in (("input_ids", "length"), ("attention_mask", "total_length"), ("position_ids", "length"))
    ]
    outputs = [helper.make_tensor_value_info("logits", element, ["batch_size", 1, config.vocab_size])]

    one, second_axis = graph.constant(1), graph.constant([1])
    lengths = node("ReduceSum", "attention_mask", second_axis, keepdims=0)
    last_positions = node("Cast", node("Sub", lengths, one), to=TensorProto.INT32)
    longest = node("Cast", node("Gather", node("Shape", "attention_mask"), one), to=TensorProto.INT32)
    tokens = node("Gather", graph.weight(body.wte.weight), "input_ids")
    hidden = node("Add", tokens, node("Gather", graph.weight(body.wpe.weight), "position_ids"))
    for index, block in enumerate(body.h):
        pasts, presents = ([f"{when}.{index}.{part}" for part in ("key", "value")] for when in _CACHES)
        for values, names, length in ((inputs, pasts, "past_length"), (outputs, presents, "total_length")):
            shape = ["batch_size", heads, length, head_size]
            values += [helper.make_tensor_value_info(name, element, shape) for name in names]
        scale = head_size**-0.5 if config.scale_attn_weights else 1.0
        attended = node(
            "GroupQueryAttention",
            # Queries, keys and values are side by side in the first input.
            *(graph.linear(graph.norm(hidden, block.ln_1), block.attn.c_attn), "", ""),
            *(*pasts, last_positions, longest),
            outputs=(f"attended.{index}", *presents),
            domain="com.microsoft",
            num_heads=heads,
            kv_num_heads=heads,
            scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        )
        hidden = node("Add", hidden, graph.linear(attended, block.attn.c_proj))
        inner = graph.linear(graph.norm(hidden, block.ln_2), block.mlp.c_fc)
        inner = node("Gelu", inner, approximate=_GELUS[config.activation_function])
        hidden = node("Add", hidden, graph.linear(inner, block.mlp.c_proj))
    last = node("Unsqueeze", node("Gather", graph.norm(hidden, body.ln_f), graph.constant(-1), axis=1), second_axis)
    node("MatMul", last, graph.weight(model.lm_head.weight.T), outputs=("logits",))

    whole = helper.make_model(
        helper.make_graph(graph.nodes, "gpt2", inputs, outputs),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
    )
    # One by one, since protobuf copies no more than 2 GB at once.
    for weight in graph.weights:
        whole.graph.initializer.add().CopyFrom(weight)
    onnx.save(whole, out / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    (out / "genai_config.json").write_text(json.dumps({"model": {"context_length": config.n_positions}}))

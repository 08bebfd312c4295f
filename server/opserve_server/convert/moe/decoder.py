"""Writes ERNIE 4.5, Qwen2-MoE and Qwen3-MoE in the form that onnxruntime-genai's builder gives other decoders.

The builder has none of these mixtures, and holds a whole model in memory. The experts of a layer are one MoE or
QMoE node, which groups the tokens by expert and runs only the experts that have some.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper

from .graph_writer import BLOCK, INT8_ACTIVATIONS, MICROSOFT, GraphWriter

# The others change their table of positions as a sequence grows.
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
# Its gate and up rows alternate, which is the only layout that the CPU's kernel takes.
_SWIGLU: dict[str, Any] = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
}


def export(model: Any, out: Path, quantize: str | None, precision: str) -> None:
    """`model` is from `checkpoint.open_model`."""
    config = model.config
    if config.hidden_act not in ("silu", "swish"):
        sys.exit(f'its hidden_act is "{config.hidden_act}"; this architecture is exported only with "silu"')
    if (rope := config.rope_parameters["rope_type"]) not in _FIXED_ROPES:
        sys.exit(f'its rope_type is "{rope}"; this architecture is exported only with {", ".join(_FIXED_ROPES)}')
    with (out / "model.onnx.data").open("wb") as data, torch.no_grad():
        bits = int(quantize.removeprefix("int")) if quantize else None
        writer = GraphWriter(data, half=precision == "fp16", bits=bits)
        _Decoder(model, writer).write()
    (out / "model.onnx").write_bytes(writer.model().SerializeToString())
    # The server knows a decoder by this file.
    traits = {"type": config.model_type, "context_length": config.max_position_embeddings}
    (out / "genai_config.json").write_text(json.dumps({"model": traits}))


class _Decoder:
    """Each method takes one of transformers' modules and the name of its input, and gives the name of its output."""

    def __init__(self, model: Any, writer: GraphWriter) -> None:
        self._model, self._config, self._writer, self._node = model, model.config, writer, writer.node
        self._paths = {module: path for path, module in model.named_modules()}
        self._width = model.config.hidden_size

    def write(self) -> None:
        writer, body = self._writer, self._model.model
        for name, length in (("input_ids", "length"), ("attention_mask", "total_length")):
            writer.graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length]))
        writer.graph.output.append(writer.floats("logits", ["batch", 1, self._config.vocab_size]))
        positions = [*self._lengths(), *self._rotary_tables()]
        x = self._node("Gather", writer.weight("model.embed_tokens.weight", body.embed_tokens.weight), "input_ids")
        for layer in body.layers:
            writer.scope = self._paths[layer]
            x = self._node("Add", x, self._attention(layer.self_attn, self._norm(layer.input_layernorm, x), positions))
            feed_forward = self._mixture if hasattr(layer.mlp, "experts") else self._mlp
            x = self._node("Add", x, feed_forward(layer.mlp, self._norm(layer.post_attention_layernorm, x)))
        writer.scope = "lm_head"
        last = self._node("Gather", x, writer.constant([-1]), axis=1)
        logits = self._linear(self._model.lm_head, self._norm(body.norm, last))
        writer.graph.node.append(helper.make_node("Identity", [logits], ["logits"]))

    def _lengths(self) -> list[str]:
        """Each row's last position, and the longest row's length."""
        node, constant = self._node, self._writer.constant
        last = node("Sub", node("ReduceSum", "attention_mask", constant([1]), keepdims=0), constant(1))
        longest = node("Gather", node("Shape", "attention_mask"), constant(1))
        return [node("Cast", name, to=TensorProto.INT32) for name in (last, longest)]

    def _rotary_tables(self) -> list[str]:
        positions = torch.arange(self._config.max_position_embeddings)[None]
        tables = zip(("cos_cache", "sin_cache"), self._model.model.rotary_emb(torch.empty(0), positions), strict=True)
        # transformers repeats each row.
        return [self._writer.weight(name, table[0].chunk(2, -1)[0]) for name, table in tables]

    def _attention(self, module: Any, x: str, positions: list[str]) -> str:
        writer, size = self._writer, module.head_dim
        heads, kv_heads = self._config.num_attention_heads, self._config.num_key_value_heads
        queries, keys, values = (self._linear(part, x) for part in (module.q_proj, module.k_proj, module.v_proj))
        if hasattr(module, "q_norm"):
            queries = self._norm_by_head(module.q_norm, queries, heads, size)
            keys = self._norm_by_head(module.k_norm, keys, kv_heads, size)
        past, present = (
            [f"{role}.{module.layer_idx}.{plane}" for plane in ("key", "value")]
            for role in ("past_key_values", "present")
        )
        writer.graph.input.extend(writer.floats(name, ["batch", kv_heads, "past_length", size]) for name in past)
        writer.graph.output.extend(writer.floats(name, ["batch", kv_heads, None, size]) for name in present)
        seen = self._node(
            "GroupQueryAttention",
            *(queries, keys, values, *past, *positions),
            also=present,
            width=heads * size,
            domain=MICROSOFT,
            num_heads=heads,
            kv_num_heads=kv_heads,
            local_window_size=getattr(module, "sliding_window", None) or -1,
            do_rotary=1,
            rotary_interleaved=int(self._config.model_type.startswith("ernie4_5")),
        )
        return self._linear(module.o_proj, seen)

    def _mlp(self, module: Any, x: str) -> str:
        gate = self._linear(module.gate_proj, x)
        silu = self._node("Mul", gate, self._node("Sigmoid", gate))
        return self._linear(module.down_proj, self._node("Mul", silu, self._linear(module.up_proj, x)))

    def _mixture(self, module: Any, x: str) -> str:
        node, router = self._node, module.gate
        # The router is never rounded, since a small error there chooses another expert.
        weight = self._writer.weight(f"{self._paths[router]}.weight", router.weight.T, torch.float32)
        logits = node("MatMul", node("Cast", x, to=TensorProto.FLOAT), weight)
        logits, scale = self._route(router, logits)
        y = self._experts(module, x, logits)
        if scale:
            y = node("Mul", y, node("Cast", scale, to=self._writer.float_type))
        if shared := getattr(module, "shared_experts", None):
            y = node("Add", y, self._mlp(shared, x))
        if gate := getattr(module, "shared_expert_gate", None):
            opening = node("Sigmoid", node("MatMul", x, self._writer.weight(self._paths[gate], gate.weight.T)))
            y = node("Add", y, node("Mul", self._mlp(module.shared_expert, x), opening))
        return y

    def _route(self, router: Any, logits: str) -> tuple[str, str | None]:
        """The operator mixes the experts with the highest logits, in shares that add up to 1; QMoE does so even when
        told not to. Gives the logits for it, and the factor that its result then needs, if any.
        """
        if getattr(router, "norm_topk_prob", False):
            return logits, None
        node, writer = self._node, self._writer
        probabilities, last_axis, k = node("Softmax", logits), writer.constant([-1]), writer.constant([router.top_k])
        chosen = f"{writer.scope}/chosen"
        if not hasattr(router, "moe_statics"):
            return logits, node("ReduceSum", node("TopK", probabilities, k, also=[chosen]), last_axis)
        # ERNIE chooses by probability plus a bias, but mixes by probability alone, so the others are ruled out.
        bias = router.moe_statics.e_score_correction_bias.flatten()
        scores = node("Add", probabilities, writer.weight(f"{self._paths[router]}.bias", bias, torch.float32))
        is_chosen = node("GreaterOrEqual", scores, node("ReduceMin", node("TopK", scores, k, also=[chosen]), last_axis))
        total = node("ReduceSum", node("GatherElements", probabilities, chosen, axis=-1), last_axis)
        scale = node("Div", total, node("Max", total, writer.constant(router.norm_min, np.float32)))
        return node("Where", is_chosen, logits, writer.constant(-np.inf, np.float32)), scale

    def _experts(self, module: Any, x: str, logits: str) -> str:
        writer, path = self._writer, self._paths[module.experts]
        gate_up, down = module.experts.gate_up_proj, module.experts.down_proj
        numbers = range(count := down.shape[0])
        interleaved = (torch.stack(gate_up[number].chunk(2), 1).flatten(0, 1) for number in numbers)
        opening = writer.stack(f"{path}.gate_up_proj", gate_up.shape, interleaved)
        closing = writer.stack(f"{path}.down_proj", down.shape, (down[number] for number in numbers))
        by_token = self._node("Reshape", self._node("Cast", logits, to=writer.float_type), writer.constant([-1, count]))
        form: dict[str, Any] = _SWIGLU | {"k": module.gate.top_k, "normalize_routing_weights": 1}
        if writer.bits:
            form |= {"expert_weight_bits": writer.bits, "block_size": BLOCK}
            form |= {"weights_prepacked": 0, "accuracy_level": INT8_ACTIVATIONS}
        inputs = (x, by_token, *opening, "", *closing)
        return self._node("QMoE" if writer.bits else "MoE", *inputs, width=self._width, domain=MICROSOFT, **form)

    def _linear(self, module: Any, x: str) -> str:
        return self._writer.linear(self._paths[module], module, x)

    def _norm(self, module: Any, x: str) -> str:
        weight = self._writer.weight(f"{self._paths[module]}.weight", module.weight)
        form = {"axis": -1, "epsilon": module.variance_epsilon, "stash_type": TensorProto.FLOAT}
        return self._node("SimplifiedLayerNormalization", x, weight, width=len(module.weight), **form)

    def _norm_by_head(self, module: Any, x: str, heads: int, size: int) -> str:
        normed = self._norm(module, self._node("Reshape", x, self._writer.constant([0, -1, size])))
        return self._node("Reshape", normed, self._writer.constant([0, -1, heads * size]))

"""Saves a tiny mixture of experts with random weights, and prints what transformers makes of some prompts.

It runs in the reference environment. Its input is a folder, a model's name, the prompts and a length.
"""

import json
import sys

import torch
import transformers

SIZES = {
    **{"vocab_size": 259, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128},
    **{"num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 256},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.08},
}
QWEN = {"num_experts": 8, "num_experts_per_tok": 2, "mlp_only_layers": [1]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
# The mixtures have a dense layer too. Between them they have every option that changes the graph.
CONFIGS = {
    "ernie4_5": {"head_dim": 32},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 2, "use_bias": True, "moe_norm_min": 0.4},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 256, "use_sliding_window": True, "sliding_window": 8},
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe.large": QWEN | {"num_experts": 256, "hidden_size": 512, "mlp_only_layers": []},
}
SAVING = {"ernie4_5_moe": {"max_shard_size": "1MB"}, "qwen3_moe": {"save_original_format": False}}


def make(name):
    """All but six experts of each layer are never chosen, and hold NaN, which would spoil any sum that it joined."""
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name.partition(".")[0], **SIZES | CONFIGS[name])
    )
    for key, weight in model.named_parameters():
        if key.endswith("e_score_correction_bias"):
            weight.normal_(0, 0.2)[:, 6:] = -10
        elif key.endswith("mlp.gate.weight"):
            # In each of three pairs, one expert has a logit above zero.
            weight[3:6], weight[6:] = -weight[:3].normal_(0, 0.1), 0
        elif ".experts." in key:
            weight.normal_(0, 0.15)[6:] = torch.nan
        elif weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
    return model.bfloat16()


def greedy(model, prompt, length):
    ids, logprobs = list(prompt), []
    for _ in range(length):
        best = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(0)
        ids.append(int(best.indices))
        logprobs.append(float(best.values))
    return {"tokens": ids[len(prompt) :], "logprobs": logprobs}


@torch.no_grad()
def answers(folder, name, prompts, length):
    make(name).save_pretrained(folder, **SAVING.get(name, {}))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    right = [greedy(model, prompt, length) for prompt in prompts]
    if name == "ernie4_5":
        return right
    # The tokens must depend on the router's finer points, or the tests could not see a fault there.
    for router in (layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")):
        if name == "ernie4_5_moe":
            router.moe_statics.e_score_correction_bias[:, :6] = 0
        else:
            router.norm_topk_prob = not router.norm_topk_prob
    assert any(greedy(model, ids, length)["tokens"] != own["tokens"] for ids, own in zip(prompts, right, strict=True))
    return right


if __name__ == "__main__":
    print(json.dumps(answers(*json.load(sys.stdin))))

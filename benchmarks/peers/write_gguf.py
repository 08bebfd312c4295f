"""Writes a Llama model from the Hugging Face hub as an f32 GGUF file, for llama.cpp."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  It teaches NumPy the checkpoint's bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def main(repository: str, target: str) -> None:
    def document(name: str) -> Any:
        return json.loads(Path(hf_hub_download(repository, name)).read_text())

    config, writer = document("config.json"), gguf.GGUFWriter(target, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(document("tokenizer_config.json")["chat_template"])
    _add_tokenizer(writer, document("tokenizer.json"))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(hf_hub_download(repository, "model.safetensors")).items():
        weight = stored.astype(np.float32)
        if count := heads.get(name.split(".")[-2]):
            weight = weight[_rotary_order(len(weight), count)]
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _rotary_order(rows: int, heads: int) -> list[int]:
    """transformers rotates the rows of a head that lie half a head apart, and llama.cpp rotates neighbours."""
    half = rows // heads // 2
    return [head + row + side for head in range(0, rows, 2 * half) for row in range(half) for side in (0, half)]


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs in the reference environment: transformers generates from the logits of our NumPy twins, and renders chats.

Reads cases as JSON, and writes the answers.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from tests.support.generators import save_decoder
from tests.support.translators import save_translator


class Twin(PreTrainedModel, GenerationMixin):
    def __init__(self, twin, encodes):
        super().__init__(PreTrainedConfig(is_encoder_decoder=encodes, vocab_size=259))
        self.twin, self.unused, self.encoder = twin, torch.nn.Parameter(torch.zeros(1)), Copy()

    def forward(self, input_ids=None, attention_mask=None, decoder_input_ids=None, encoder_outputs=None, **_):
        if encoder_outputs is None:
            rows = [(ids, []) for ids in input_ids.tolist()]
        else:
            rows = zip(encoder_outputs.last_hidden_state.tolist(), decoder_input_ids[:, 1:].tolist(), strict=True)
        return CausalLMOutput(logits=torch.tensor(np.array([[self.twin(*row)] for row in rows], np.float32)))


class Copy(torch.nn.Module):
    main_input_name = "input_ids"

    def forward(self, input_ids, **_):
        return BaseModelOutput(last_hidden_state=input_ids)


def generate(kind, fields, prompts):
    """For each prompt, the sequences with any scores; or when it samples, the first token's distribution."""
    twin, tokenizer = TWINS[kind]
    model = Twin(twin, kind == "translator")
    model.generation_config = GenerationConfig.from_dict(fields)
    beams = {"num_return_sequences": fields.get("num_beams", 1)}
    for prompt in prompts:
        ids = tokenizer([prompt], return_tensors="pt").input_ids
        result = model.generate(
            ids, tokenizer=tokenizer, use_cache=False, return_dict_in_generate=True, output_scores=True, **beams
        )
        yield {
            "ids": result.sequences[:, 1 if kind == "translator" else ids.shape[1] :].tolist(),
            "scores": result.get("sequences_scores", torch.zeros(0)).tolist(),
            "first": result.scores[0][0].softmax(-1).tolist(),
        }


def chat(folder, prepend, template, chats, texts):
    """Saves a tokenizer that, like T5's, has its special tokens among its pieces."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁be", "▁to", "n't", *map(chr, range(33, 127)), "\n"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend)
    backend.decoder = decoders.Metaspace(prepend_scheme=prepend)
    tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokens["extra_special_tokens"] = {"turn_token": AddedToken("[TURN]", rstrip=True, special=True, normalized=False)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=True, **tokens)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<|user|>", "</think>", "<b>")])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    encoded = [tokenizer.encode(text) for text in texts]
    return {
        "chats": [tokenizer.apply_chat_template(one, add_generation_prompt=True, return_dict=False) for one in chats],
        "texts": [[ids, tokenizer.decode(ids)] for ids in encoded],
    }


TWINS = {}
with tempfile.TemporaryDirectory() as scratch:
    for kind, save in (("decoder", save_decoder), ("translator", save_translator)):
        TWINS[kind] = save(Path(scratch, kind)), PreTrainedTokenizerFast.from_pretrained(Path(scratch, kind))
cases = json.load(sys.stdin)
answers = {"generate": [list(generate(*case)) for case in cases["generate"]], "chat": [chat(*c) for c in cases["chat"]]}
json.dump(answers, sys.stdout)

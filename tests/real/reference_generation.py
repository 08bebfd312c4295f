"""Runs in the reference environment: reads jobs as JSON, and writes transformers' ids and texts for each."""

import itertools
import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer


def answers(repository, prompts, max_tokens, beam_sizes):
    chats = not isinstance(prompts[0], str)
    tokenizer = AutoTokenizer.from_pretrained(repository, padding_side="left" if chats else "right")
    model = (AutoModelForCausalLM if chats else AutoModelForSeq2SeqLM).from_pretrained(repository, dtype=torch.float32)

    def generate(batch, beams):
        form = {"padding": True, "return_tensors": "pt"}
        if chats:
            inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, return_dict=True, **form)
        else:
            inputs = tokenizer(batch, **form)
        search = {"num_beams": beams, "length_penalty": 0.0} if beams > 1 else {}
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens, **search)
        ids = ids[:, inputs["input_ids"].shape[1] if chats else 1 :].tolist()
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        return zip(ids, texts, strict=True)

    # Short prompts are not padded to the length of long ones.
    batches = [list(batch) for _, batch in itertools.groupby(prompts, lambda prompt: len(str(prompt)) > 300)]
    for beams in beam_sizes:
        yield [answer for batch in batches for answer in generate(batch, beams)]


json.dump({name: list(answers(*job)) for name, job in json.load(sys.stdin).items()}, sys.stdout)

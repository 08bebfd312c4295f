"""Runs with transformers 4, the last to answer questions: reads a job as JSON, and writes its pipelines' answers.

A model that is named by a path is made there first: a tiny one with random weights, beside its graph.
A task that is followed by the name of a published model uses that model's tokenizer.
"""

import json
import string
import sys
from pathlib import Path

import torch
import transformers

LETTERS = [*string.ascii_lowercase, *string.digits, *string.punctuation]
WORDPIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *LETTERS, *(f"##{c}" for c in LETTERS)]
BYTES = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
NLI = {"id2label": dict(enumerate(["contradiction", "neutral", "entailment"]))}
NLI["label2id"] = {name: id for id, name in NLI["id2label"].items()}


def make(folder, task, published):
    folder.mkdir()
    if published:
        tokenizer = transformers.AutoTokenizer.from_pretrained(published, model_max_length=64)
        kind, config, outputs = transformers.RobertaForQuestionAnswering, {}, ["start_logits", "end_logits"]
    elif task == "question-answering":
        (folder / "vocab.txt").write_text("\n".join(WORDPIECES))
        tokenizer = transformers.BertTokenizerFast(folder / "vocab.txt", model_max_length=64)
        kind, config, outputs = transformers.BertForQuestionAnswering, {}, ["start_logits", "end_logits"]
    else:
        (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(BYTES)}))
        (folder / "merges.txt").write_text("#version: 0.2\n")
        tokenizer = transformers.RobertaTokenizerFast(folder / "vocab.json", folder / "merges.txt", model_max_length=64)
        kind, config, outputs = transformers.RobertaForSequenceClassification, NLI, ["logits"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = kind.config_class(**sizes, **config, vocab_size=len(tokenizer), initializer_range=0.5)
    model = kind._from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    sample = tokenizer(["a b c", "a"], ["d", "e"], padding=True, return_tensors="pt")
    names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in sample]
    axes = {name: {0: "rows", 1: "tokens"} for name in (*names, *outputs)} | {"logits": {0: "rows"}}
    options = {"input_names": names, "output_names": outputs, "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(model, tuple(sample[name] for name in names), folder / "model.onnx", **options)


torch.manual_seed(0)
answers = {}
for key, (source, calls) in json.load(sys.stdin).items():
    task, _, published = key.partition(" ")
    if Path(source).is_absolute():
        make(Path(source), task, published)
    pipeline = transformers.pipeline(task, source, device="cpu")
    answers[key] = [pipeline(**call) for call in calls]
json.dump(answers, sys.stdout)

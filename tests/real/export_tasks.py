"""Runs in the reference environment: exports three Hugging Face models to ONNX, each into a folder of its own."""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

MODELS = {
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification"),
    "ner": ("dslim/bert-base-NER", "TokenClassification"),
    "resnet": ("microsoft/resnet-50", "ImageClassification"),
}
# The publishers' own files, unchanged, are what users have.
PUBLISHED = ["config.json", "tokenizer_config.json", "vocab.txt", "preprocessor_config.json"]


def export(repository, task, folder):
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(repository, attn_implementation="eager")
    if task == "ImageClassification":
        inputs, axes = {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch", 2: "height", 3: "width"}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
        tokens = tokenizer(["short", "a longer text"], padding=True, return_tensors="pt")
        names = ["input_ids", "attention_mask", *["token_type_ids"] * (model.config.model_type == "bert")]
        inputs, axes = {name: tokens[name] for name in names}, {0: "batch", 1: "length"}
    shutil.copytree(snapshot_download(repository, allow_patterns=PUBLISHED), folder, ignore=unpublished)
    torch.onnx.export(
        Logits(model, list(inputs)).eval(),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_axes=dict.fromkeys(inputs, axes) | {"logits": axes if task == "TokenClassification" else {0: "batch"}},
        dynamo=False,
    )


def unpublished(_, names):
    return set(names) - set(PUBLISHED)


class Logits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True))).logits


if __name__ == "__main__":
    for name, (repository, task) in MODELS.items():
        shutil.rmtree(folder := Path(sys.argv[1], name), ignore_errors=True)
        export(repository, task, folder)

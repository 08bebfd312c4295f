"""Runs in the reference environment: reads a job as JSON, and writes what transformers makes of it."""

import json
import sys

import transformers

job = json.load(sys.stdin)
sst2, ner, resnet = (
    transformers.pipeline(task, repository, device="cpu")
    for task, repository in (
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        ("ner", "dslim/bert-base-NER"),
        ("image-classification", "microsoft/resnet-50"),
    )
)
sst2.tokenizer.split_special_tokens = True
answers = {
    "sst2": sst2(job["texts"], top_k=None, truncation=True),
    "ner": {name: ner(job["entities"], aggregation_strategy=name) for name in job["aggregations"]},
    "resnet": resnet(job["images"], top_k=5),
    "offsets": {},
}
for repository in job["tokenizers"]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    encoded = tokenizer(job["awkward"], add_special_tokens=False, return_offsets_mapping=True)
    answers["offsets"][repository] = dict(encoded, word_ids=[row.word_ids for row in encoded.encodings])
json.dump(answers, sys.stdout, default=lambda number: number.item())

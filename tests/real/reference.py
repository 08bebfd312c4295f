"""Runs in the reference environment: reads texts as JSON, and writes sentence-transformers' answers."""

import json
import sys

from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
# As opserve does: a text that spells [SEP] does not become that token.
model.tokenizer.split_special_tokens = True
texts, pairs = json.load(sys.stdin)
tokens = model.tokenizer([pair[0] for pair in pairs], [pair[1] for pair in pairs], truncation=True, max_length=256)
json.dump({"vectors": model.encode(texts).tolist(), "pairs": dict(tokens)}, sys.stdout)

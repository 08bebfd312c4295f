"""sentence-transformers' CrossEncoder, in process. For each job that it reads as a line of JSON, it writes one."""

import json
import sys
import time

import torch
from sentence_transformers import CrossEncoder

name, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
model = CrossEncoder(name, device="cpu")
for line in sys.stdin:
    job, began = json.loads(line), time.perf_counter()
    rankings = [model.rank(query, documents, batch_size=job["batch_size"]) for query, documents in job["searches"]]
    seconds = time.perf_counter() - began
    scores = [
        [float(each["score"]) for each in sorted(ranking, key=lambda each: each["corpus_id"])] for ranking in rankings
    ]
    print(json.dumps({"seconds": seconds, "scores": scores}), flush=True)

"""Translates on CTranslate2, with no server. Each line in is a job, and each line out its result."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ctranslate2
import tokenizers


def main(model: str, tokenizer: str, precision: str, workers: int, threads: int, batch: int) -> None:
    codec = tokenizers.Tokenizer.from_file(tokenizer).compile()
    translator = ctranslate2.Translator(model, compute_type=precision, inter_threads=workers, intra_threads=threads)

    def translate(texts: list[str]) -> list[Any]:
        sources = [[codec.id_to_token(id) for id in codec.encode(text).ids] for text in texts]
        results: Any = translator.translate_batch(sources, beam_size=4, length_penalty=0, return_end_token=True)
        return [[codec.token_to_id(token) for token in result.hypotheses[0]] for result in results]

    for line in sys.stdin:
        job = json.loads(line)
        batches = [job["prompts"][start : start + batch] for start in range(0, len(job["prompts"]), batch)]
        # As many sentences are under way as there are callers.
        with ThreadPoolExecutor(job["callers"] // batch) as pool:
            found = [ids for rows in pool.map(translate, batches) for ids in rows]
        print(json.dumps({"answers": [*map(codec.decode, found)], "tokens": sum(map(len, found))}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

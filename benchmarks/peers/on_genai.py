"""Continues prompts on onnxruntime-genai, with no server. Each line in is a job, and each line out its result."""

import json
import sys
import time

import numpy as np
import onnxruntime_genai as genai

# SmolLM2's "<empty_output>", which it does not write. As the end id, it lets every sequence run to its full length.
_NEVER = 16


def main(model: str, threads: int) -> None:
    config = genai.Config(model)
    decoder = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": decoder, "eos_token_id": _NEVER}}))
    loaded = genai.Model(config)
    for line in sys.stdin:
        job, began, first_token_ms = json.loads(line), time.perf_counter(), None
        prompts = np.array(job["prompts"], np.int32)
        rows, start = prompts.shape
        length = start + job["parameters"]["max_tokens"]
        parameters = genai.GeneratorParams(loaded)
        parameters.set_search_options(batch_size=rows, max_length=length, do_sample=False)
        generator = genai.Generator(loaded, parameters)
        generator.append_tokens(prompts)
        while not generator.is_done():
            generator.generate_next_token()
            first_token_ms = first_token_ms or 1000 * (time.perf_counter() - began)
        answers = [generator.get_sequence(row)[start:].tolist() for row in range(rows)]
        outcome = {"answers": answers, "tokens": sum(map(len, answers)), "first_token_ms": first_token_ms}
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

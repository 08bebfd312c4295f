"""Drives a model's runner directly, to compare its logits with those of its NumPy twin."""

import numpy as np

from opserve_server.base.config.schema import ModelSettings
from opserve_server.generation.factory import open_runner
from opserve_server.runtime.files import LocalModel
from opserve_server.runtime.session import Placement
from tests.support.generators import PAD


def stepper_for(folder, device="cpu", slots=3, length=96):
    [graph] = [file for name in ("model.onnx", "decoder_with_past_model.onnx") if (file := folder / name).exists()]
    runner = open_runner(LocalModel(graph, folder, folder), ModelSettings(), Placement(device, 1))
    runner.reserve(slots, length)
    return runner


def worst_error(runner, twin, *, encodes, prompt_lengths=(70, 1, 9), steps=6):
    """Sequences join one step apart. Each prompt is read in the last slot and then moved, as the scheduler does."""
    random, last, rows, errors = np.random.default_rng(1), len(prompt_lengths) - 1, [], []
    for step in range(steps):
        if step <= last:
            prompt = random.integers(3, runner.vocabulary, prompt_lengths[step]).tolist()
            chunk = len(prompt) if encodes else 32
            for start in range(0, len(prompt), chunk):
                runner.prefill(last, prompt[start : start + chunk], start)
            if step != last:
                runner.move(last, step, len(prompt))
            rows.append((prompt, []))
        lengths = [len(prompt) + len(fed) for prompt, fed in rows]
        for _, fed in rows:
            fed.append(PAD if encodes and not fed else int(random.integers(3, runner.vocabulary)))
        for (prompt, fed), logits in zip(rows, runner.step([fed[-1] for _, fed in rows], lengths), strict=True):
            errors.append(np.abs(logits - twin(prompt, fed[1:] if encodes else fed)).max())
    return np.max(errors)

"""Serves an export as `--model` would, and compares its answers with the original's."""

import collections
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError
from opserve_protos.messages import Request
from opserve_protos.wording import shown
from opserve_server.base.config.schema import Config, ModelConfig, ModelSettings, ServerSettings, StepConfig
from opserve_server.base.errors import StartupError, explaining
from opserve_server.cli.wiring import open_manager

Tensors = Mapping[str, Array]
# As a share of an output's largest value.
_MAX_ERROR = 1e-3
# The mean error in a token's log-probability. A broken export is out by several units.
_MAX_LOGPROB_ERROR, _MAX_HALF_LOGPROB_ERROR, _MAX_QUANTISED_LOGPROB_ERROR = 0.01, 0.1, 2.0
_NAME = "export"


async def compare(
    folder: Path, answers: Path, *, generates: bool, quantised: bool, half: bool = False, max_error: float = _MAX_ERROR
) -> str:
    """A sentence on how close the two are. Raises StartupError if they are not close."""
    cases = _read_cases(answers)
    expected = [case["output"] for case in cases]
    # A CPU computes most of an fp16 graph at fp32, which would hide an overflow.
    device = "auto" if half else "cpu"
    # The original's logits are its own, before any penalty or forced token.
    steps = (StepConfig(op="generate", options={"ignore_generation_config": True}),) if generates else None
    if "samples" in cases[0]["input"]:
        # Converting does not need the extra that decodes files.
        steps = (StepConfig(op="transcribe", options={"audio_files": False, "timestamps": False}),)
    model = ModelConfig(
        name=_NAME, source=str(folder), base_dir=folder, pipeline=steps, device=device, max_num_seqs=1, timeout_s=3600
    )
    async with open_manager(Config(ServerSettings(), (model,), ModelSettings())) as manager:
        await manager.loader.load()
        with explaining("the export does not run: ", catch=ServingError):
            served = [(await manager.predict(_request(case, generates))).outputs for case in cases]
    limit = _MAX_QUANTISED_LOGPROB_ERROR if quantised else _MAX_HALF_LOGPROB_ERROR if half else _MAX_LOGPROB_ERROR
    return compare_tokens(served, expected, limit) if generates else compare_tensors(served, expected, max_error)


def compare_tensors(served: Sequence[Tensors], expected: Sequence[Tensors], limit: float = _MAX_ERROR) -> str:
    worst = 0.0
    for ours, theirs in zip(served, expected, strict=True):
        for name, original in theirs.items():
            if ours[name].shape != original.shape:
                raise StartupError(
                    f"the export's {shown(name)} has shape {list(ours[name].shape)}, "
                    f"and the original's {list(original.shape)}"
                )
            if original.dtype.kind != "f":
                if wrong := np.count_nonzero(ours[name] != original):
                    raise StartupError(f"the export's {shown(name)} differs in {wrong} of {original.size} values")
                continue
            error = float(np.abs(ours[name] - original).max() / (np.abs(original).max() or 1))
            if not error <= limit:
                raise StartupError(
                    f"the export's {shown(name)} is out by {error:.2g} of the original's largest value; "
                    f"the limit is {limit}"
                )
            worst = max(worst, error)
    return f"Its outputs equal the original's to within {worst:.0e} of their largest value."


def compare_tokens(served: Sequence[Tensors], expected: Sequence[Tensors], limit: float) -> str:
    """Each greedy search is followed as far as the first token that differs, after which the contexts do."""
    errors, same = [], 0
    for ours, theirs in zip(served, expected, strict=True):
        for token, entry, original in zip(
            ours["ids"][0, 0], json.loads(ours["logprobs"][0]), theirs["logprobs"], strict=False
        ):
            # Both what it thinks of its token, and how far that is from the original's choice.
            errors.append(max(abs(entry["logprob"] - original[token]), original.max() - original[token]))
            if token != original.argmax():
                break
            same += 1
    error = float(np.mean(errors))
    figures = f"chose the original's token at {same} of {len(errors)} steps, with log-probabilities out by {error:.2g}"
    if not error <= limit:
        raise StartupError(f"the export {figures} on average; the limit is {limit}")
    return f"It {figures} on average."


def _read_cases(file: Path) -> list[dict[str, dict[str, Array]]]:
    cases: dict[str, dict[str, dict[str, Array]]] = collections.defaultdict(lambda: {"input": {}, "output": {}})
    with np.load(file) as arrays:
        for key, array in arrays.items():
            number, role, name = key.split("/", 2)
            cases[number][role][name] = array.astype(object) if array.dtype.kind == "U" else array
    return list(cases.values())


def _request(case: Mapping[str, dict[str, Array]], generates: bool) -> Request:
    if not generates:
        # The original was given the bare text, without sentence-transformers' default prompt.
        return Request(_NAME, inputs=case["input"], fetch=tuple(case["output"]), parameters={"prompt": ""})
    greedy = {"temperature": 0, "max_tokens": len(case["output"]["logprobs"]), "ignore_eos": True, "logprobs": 0}
    return Request(_NAME, inputs=case["input"], parameters=greedy)

"""Proves, as a model loads, that steps over its cache give the logits of one pass with no cache.

A cache that a device or an export handles wrongly raises no error. It only makes the model write other text.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError
from opserve_server.base.errors import StartupError, explaining
from opserve_server.generation.model_runner import DecoderRunner, ModelRunner
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.weights import is_quantised

_log = logging.getLogger(__name__)
# As a share of what the context is worth: the distance between the logits of two contexts that end in one token.
# A model that has lost its cache is out by about all of that. Rounding a run's own values to 8 bits costs some of it.
_MAX_ERROR, _MAX_QUANTISED_ERROR = 0.05, 0.35
# As a share of the logits' own spread, for a model that makes little of its context.
_ROUNDING = 0.002
# The tokens in the prompt and in the output of each sequence.
_LONG, _SHORT = (7, 3), (3, 2)


@dataclass(frozen=True)
class _Trial:
    prompt: list[int]
    output: list[int]
    expected: Array


class CacheCheck:
    """`uncached` gives the logits that follow a prompt and an output. Raises StartupError."""

    def __init__(
        self, graph: Graph, vocabulary: int, length: int, uncached: Callable[[list[int], list[int]], Array]
    ) -> None:
        self._name = graph.path.name
        self._limit = _MAX_QUANTISED_ERROR if is_quantised(graph) else _MAX_ERROR
        random, self._trials = np.random.default_rng(0), []
        last = int(random.integers(vocabulary))
        for prompt_length, steps in (_LONG, _SHORT):
            steps = max(min(steps, length - 1), 1)
            prompt = random.integers(vocabulary, size=max(min(prompt_length, length - steps), 1)).tolist()
            output = [*random.integers(vocabulary, size=steps - 1).tolist(), last]
            with explaining(f"{self._name} cannot run: ", catch=ServingError):
                self._trials.append(_Trial(prompt, output, uncached(prompt, output)))

    def verify(self, runner: ModelRunner, slots: int, device: str) -> None:
        long, short = self._trials
        with explaining(f"{self._name} cannot take a step on {device}: ", catch=ServingError):
            cached = _side_by_side(runner, long, short) if slots > 1 else _in_turn(runner, self._trials)
        error = max(_distance(logits, trial.expected) for logits, trial in zip(cached, self._trials, strict=True))
        spread = _distance(np.zeros_like(long.expected), long.expected)
        limit = self._limit * _distance(long.expected, short.expected) + _ROUNDING * spread
        figures = f"its logits differ from those of one pass with no cache by {error:.2g}, and the limit is {limit:.2g}"
        if not error <= limit:
            raise StartupError(
                f"{self._name} would generate wrong text on {device}: over its cache, {figures}. "
                "Export it again with `opserve convert`, or try another --device"
            )
        _log.debug("the cache of %s works: %s", self._name, figures)


def verifies_soundly(runner: DecoderRunner, length: int) -> bool:
    """Whether `verify` gives each position the logits that it gets when it is the last."""
    tokens = np.random.default_rng(0).integers(runner.vocabulary, size=min(length, 3)).tolist()
    expected = [runner.prefill(0, [token], start) for start, token in enumerate(tokens)][1:]
    try:
        found = runner.verify(0, tokens[1:], 1)
    except ServingError:
        return False
    return len(found) == len(expected) > 1 and all(
        _distance(one, other) <= _ROUNDING * _distance(np.zeros_like(other), other)
        for one, other in zip(found, expected, strict=True)
    )


def _side_by_side(runner: ModelRunner, long: _Trial, short: _Trial) -> list[Array]:
    """As under load: a sequence moves to another slot, and then shares its steps with a shorter one."""
    ahead = len(long.output) - len(short.output)
    _read(runner, long.prompt)
    for done in range(ahead):
        _step(runner, [(long, done)])
    runner.move(0, 1, len(long.prompt) + ahead)
    _read(runner, short.prompt)
    steps = [_step(runner, [(short, done), (long, ahead + done)]) for done in range(len(short.output))]
    return [steps[-1][1], steps[-1][0]]


def _in_turn(runner: ModelRunner, trials: Sequence[_Trial]) -> list[Array]:
    last = []
    for trial in trials:
        _read(runner, trial.prompt)
        steps = [_step(runner, [(trial, done)]) for done in range(len(trial.output))]
        last.append(steps[-1][0])
    return last


def _read(runner: ModelRunner, prompt: list[int]) -> None:
    middle = len(prompt) // 2 if isinstance(runner, DecoderRunner) else 0
    if middle:
        runner.prefill(0, prompt[:middle], 0)
    runner.prefill(0, prompt[middle:], middle)


def _step(runner: ModelRunner, rows: Sequence[tuple[_Trial, int]]) -> Array:
    """Each row has its number of steps so far."""
    return runner.step([trial.output[done] for trial, done in rows], [len(trial.prompt) + done for trial, done in rows])


def _distance(first: Array, second: Array) -> float:
    """Adding one number to all logits changes no probability. A model may rule a token out with minus infinity."""
    allowed = np.isfinite(second)
    return float((first[allowed] - second[allowed]).std())

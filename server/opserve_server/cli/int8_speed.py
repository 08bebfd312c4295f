"""Tells `opserve check` whether int8 pays on this machine."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from opserve_client.feed import feed_to_tensors
from opserve_protos.errors import ServingError
from opserve_protos.messages import Request
from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.errors import StartupError

_TOGETHER = 8
_LEAST_RUNS, _LEAST_SECONDS = 2, 0.1
# A smaller gain is within the noise of so short a trial.
_WORTHWHILE = 1.05


class Cost(NamedTuple):
    """The CPU time of one request."""

    alone_ms: float
    together_ms: float


def compare_with_fp32(load: Callable[[ModelConfig], Any], config: ModelConfig, feed: Any) -> tuple[str, str]:
    """A row of the report, for a model that is configured at int8. `load` gives a LocalPipeline."""
    try:
        return verdict(_cost(load, config, feed), _cost(load, replace(config, precision="fp32"), feed))
    except (ServingError, StartupError) as fault:
        return "speed", f"int8 could not be timed against fp32: {fault}"


def verdict(int8: Cost, fp32: Cost) -> tuple[str, str]:
    figures = (
        f"a request takes {int8.alone_ms:.3g} ms of CPU time against {fp32.alone_ms:.3g} ms, "
        f"and {int8.together_ms:.3g} ms against {fp32.together_ms:.3g} ms in a batch of {_TOGETHER}"
    )
    if (gain := fp32.together_ms / int8.together_ms) < _WORTHWHILE:
        return "warning", f"int8 is no faster than fp32 on this machine: {figures}; serve it without --precision int8"
    return "speed", f"int8 is {gain:.1f} times as fast as fp32 on this machine: {figures}"


def _cost(load: Callable[[ModelConfig], Any], config: ModelConfig, feed: Any) -> Cost:
    with load(config) as model:
        model.predict(feed)
        request = Request(config.name, inputs=feed_to_tensors(feed, model.metadata))
        return Cost(_least_ms(model, [request]), _least_ms(model, [request] * _TOGETHER) / _TOGETHER)


def _least_ms(model: Any, requests: list[Request]) -> float:
    """CPU time, so that whatever else the machine runs matters little."""
    times = list[float]()
    while len(times) < _LEAST_RUNS or sum(times) < _LEAST_SECONDS:
        began = time.process_time()
        model.run_requests(requests)
        times.append(time.process_time() - began)
    return 1000 * min(times)

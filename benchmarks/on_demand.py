"""A repository of 500 small models under a memory budget that holds about half of them."""

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.processes import opserve
from benchmarks.rounds import Bench
from opserve_client import Client

_MODELS, _BUDGET_MB = 500, 1000
_READY_S, _FIRST_REQUEST_RATIO = 5, 3
_INPUTS, _HIDDEN = 256, 768
# The server waits for files that are newer than this.
_SETTLE_S = 1


def save_network(file: Path, seed: int) -> None:
    """Three layers, with 3 MB of weights."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> m (float[N, {_INPUTS}] x) => (float[N, 4] y) '
        "{ a = MatMul(x, w0)  b = Relu(a)  c = MatMul(b, w1)  d = Relu(c)  y = MatMul(d, w2) }"
    )
    chance = np.random.default_rng(seed)
    for layer, shape in enumerate([(_INPUTS, _HIDDEN), (_HIDDEN, _HIDDEN), (_HIDDEN, 4)]):
        weights = (chance.random(shape, np.float32) - 0.5) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{layer}"))
    file.parent.mkdir(parents=True)
    onnx.save(model, file)


def bench_on_demand(bench: Bench, folder: Path) -> None:
    files = {f"m{number}": folder / f"m{number}/1/model.onnx" for number in range(_MODELS)}
    for seed, file in enumerate(files.values()):
        save_network(file, seed)
    time.sleep(_SETTLE_S)
    x = np.random.default_rng(0).random((1, _INPUTS), np.float32)
    opening_s, first_s, most_mb = [], [], 0.0
    with opserve("--model-repository", folder, "--memory-budget", f"{_BUDGET_MB}MB") as (server, address):
        for name, file in files.items():
            seconds, session = _timed(ort.InferenceSession, file, providers=["CPUExecutionProvider"])
            opening_s.append(seconds)
            seconds, answer = _first_request(address, name, x)
            first_s.append(seconds)
            np.testing.assert_allclose(answer["y"], session.run(None, {"x": x})[0], atol=1e-4)
            if len(first_s) % 10 == 0:
                most_mb = max(most_mb, server.memory_mb())
        with Client(address) as client:
            evicted = [model.name for model in client.status().models if model.state == "unloaded"]
        again_s = [_first_request(address, name, x)[0] for name in evicted[:50]]
    opening, first, again = (1000 * statistics.median(times) for times in (opening_s, first_s, again_s))
    met = server.ready_s <= _READY_S and most_mb <= _BUDGET_MB
    bench.results.facts |= {
        f"{_MODELS} models of 3 MB (aim: ready in {_READY_S} s, within {_BUDGET_MB} MB)": (
            f"ready in {server.ready_s:.1f} s; all answered, with {len(evicted)} evicted; "
            f"all processes took at most {most_mb:.0f} MB; {_verdict(met)}"
        ),
        f"First request to one of them, over opening its session (aim {_FIRST_REQUEST_RATIO}x)": (
            f"{first / opening:.1f}x ({first:.1f} ms, {opening:.1f} ms), "
            f"{_verdict(first <= _FIRST_REQUEST_RATIO * opening)}; {again / opening:.1f}x after an eviction"
        ),
    }


def _first_request(address: str, name: str, x: Any) -> tuple[float, Any]:
    with Client(address, name) as client:
        # This opens the connection.
        client.status()
        return _timed(client.predict, {"x": x})


def _timed(function: Any, *arguments: object, **options: object) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"

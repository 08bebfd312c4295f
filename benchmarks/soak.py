"""Checks every answer while workers are killed and versions swapped, and then under overload."""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import orjson
import psutil
import uvloop

from benchmarks.plain_http import Poster
from benchmarks.processes import Running, opserve
from opserve_client import AsyncClient, ServingError

CALLERS = 32
WIDTH = 64
# What each kind of bad request must get.
BAD = {"short": 400, "raise": 500, "crash": 500, "hang": 504}


def weights(version: int) -> Any:
    return np.random.default_rng(version).standard_normal((WIDTH, WIDTH)).astype(np.float32)


def publish(folder: Path, version: int) -> None:
    """Writes the version in place and in two parts, as a slow copy would, and removes older ones."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> m (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) '
        "{ y = MatMul(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights(version), "w"))
    data = model.SerializeToString()
    (folder / str(version)).mkdir(parents=True)
    with (folder / str(version) / "model.onnx").open("wb", buffering=0) as file:
        file.write(data[:1000])
        time.sleep(0.7)
        file.write(data[1000:])
    shutil.rmtree(folder / str(version - 2), ignore_errors=True)


class Callers:
    """Sends requests that are all different, and counts how each ended."""

    def __init__(self, poster: Poster, client: AsyncClient) -> None:
        self._poster, self._client = poster, client
        self._random = np.random.default_rng(0)
        self._weights: dict[str, Any] = {}
        self.counts: Counter[str] = Counter()

    async def call(self, action: str = "", *, grpc: bool = False, may_refuse: bool = False) -> None:
        x = self._random.standard_normal((1 + self.counts["sent"] % 3, WIDTH - (action == "short")), np.float32)
        self.counts["sent"] += 1
        status, version, y = await (self._by_grpc if grpc else self._by_http)(x, action)
        if action in BAD:
            outcome = "bad and refused" if status == BAD[action] else "wrong"
        elif status != 200:
            outcome = "503" if status == 503 and may_refuse else "lost"
        else:
            if version not in self._weights:
                self._weights[version] = weights(int(version))
            right = np.shape(y) == x.shape and np.allclose(y, x @ self._weights[version], atol=1e-4)
            outcome = "right" if right else "wrong"
        self.counts[outcome] += 1
        if outcome in ("wrong", "lost"):
            print(f"{outcome}: {action or 'a good request'} got {status}: {str(y)[:300]}", file=sys.stderr)

    async def _by_http(self, x: Any, action: str) -> tuple[int, str, Any]:
        body = orjson.dumps({"feed": {"x": x}, "parameters": {"do": action}}, option=orjson.OPT_SERIALIZE_NUMPY)
        try:
            reply = await self._poster.post(body)
        except (OSError, EOFError) as failure:
            return 0, "", repr(failure)
        document = orjson.loads(reply.body)
        y = document["result"]["y"] if reply.status == 200 else document["error"]
        return reply.status, reply.headers.get("x-model-version", ""), y

    async def _by_grpc(self, x: Any, action: str) -> tuple[int, str, Any]:
        try:
            result = await self._client.predict({"x": x}, parameters={"do": action})
        except ServingError as error:
            return error.http_status, "", error.message
        return 200, result.version, result["y"]


async def keep_calling(callers: Callers, seconds: float, action: str | None = None) -> None:
    """With no `action`, one request in 50 is bad."""
    until = time.monotonic() + seconds

    async def caller(number: int) -> None:
        choices = random.Random(number)
        while time.monotonic() < until:
            mixed = choices.choice(["short", "raise"]) if choices.random() < 0.02 else ""
            await callers.call(action or mixed, grpc=number % 4 == 0)

    await asyncio.gather(*map(caller, range(CALLERS)))


async def cause_faults(callers: Callers, server: Running, folder: Path, seconds: float) -> Counter[str]:
    faults: Counter[str] = Counter()
    until, versions = time.monotonic() + seconds, itertools.count(2)
    for fault in itertools.cycle(["kill", "swap", "crash", "kill", "swap", "hang"]):
        if time.monotonic() > until:
            break
        faults[fault] += 1
        if fault == "swap":
            await asyncio.to_thread(publish, folder, next(versions))
        elif fault == "kill":
            with contextlib.suppress(psutil.Error, StopIteration):
                next(child for child in server.family() if "opserve_server.worker.main" in child.cmdline()).kill()
        else:
            await callers.call(fault)
        await asyncio.sleep(3)
    return faults


async def send_at_rate(callers: Callers, per_second: float, seconds: float) -> tuple[int, int]:
    """Sends whether or not replies come. Returns how many were sent, and how many were right in that time."""
    began, right_before, sent = time.monotonic(), callers.counts["right"], 0
    async with asyncio.TaskGroup() as calls:
        while (elapsed := time.monotonic() - began) < seconds:
            while sent < elapsed * per_second:
                calls.create_task(callers.call("work", grpc=sent % 4 == 0, may_refuse=True))
                sent += 1
            await asyncio.sleep(0.01)
        return sent, callers.counts["right"] - right_before


async def soak(server: Running, grpc_address: str, folder: Path, seconds: float) -> bool:
    async with AsyncClient(grpc_address) as client, contextlib.AsyncExitStack() as stack:
        poster = stack.enter_context(contextlib.closing(Poster(f"{server.url}/soak/prediction")))
        callers = Callers(poster, client)
        await keep_calling(callers, 10)
        start_mb = server.memory_mb()
        faults, _ = await asyncio.gather(
            cause_faults(callers, server, folder, seconds), keep_calling(callers, seconds + 10)
        )
        end_mb, counts = server.memory_mb(), callers.counts
        print(f"Faults: {dict(faults)}")
        print(f"  sent {counts['sent']}, of which bad {counts['bad and refused']}")
        print(f"  wrong {counts['wrong']}, lost {counts['lost']}")
        print(f"  memory {start_mb:.0f} MB at the start, {end_mb:.0f} MB at the end ({end_mb / start_mb - 1:+.1%})")
        passed = not counts["wrong"] and not counts["lost"] and end_mb <= 1.1 * start_mb

        counts.clear()
        began = time.monotonic()
        await keep_calling(callers, 10, "work")
        capacity = counts["right"] / (time.monotonic() - began)
        sent, right = await send_at_rate(callers, 10 * capacity, 20)
        print(f"Overload: capacity {capacity:.0f}/s, sent {sent / 20:.0f}/s")
        print(f"  right {right / 20:.0f}/s ({right / 20 / capacity:.0%} of capacity), 503 {counts['503']}")
        print(f"  wrong {counts['wrong']}, neither right nor 503 {counts['lost']}")
        return passed and not counts["wrong"] and not counts["lost"] and right / 20 >= 0.8 * capacity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=90, help="how long faults go on")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        publish(folder / "soak", 1)
        shutil.copy(Path(__file__).with_name("soak_ops.py"), folder)
        pipeline = [{"op": "soak_ops:Mischief"}, {"op": "infer"}]
        model = {"source": "soak", "pipeline": pipeline, "timeout_s": 2, "max_queue_size": 128}
        (folder / "config.yaml").write_text(json.dumps({"format": 1, "models": {"soak": model}}))
        with opserve("--config", folder / "config.yaml", "--reload-interval", 0.5) as (server, grpc_address):
            passed = uvloop.run(asyncio.wait_for(soak(server, grpc_address, folder / "soak", seconds), seconds + 300))
    sys.exit(0 if passed else "The soak test failed.")


if __name__ == "__main__":
    main()

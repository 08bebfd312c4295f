"""Checks every answer from a repository in S3 that outgrows its budget, through rollouts and outages."""

import argparse
import asyncio
import contextlib
import functools
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import orjson
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.plain_http import Poster
from benchmarks.processes import Running, fetch, opserve
from benchmarks.seaweed import OPSERVE_WITH_STORAGE, Seaweed
from opserve_client import AsyncClient, ServingError

MODELS, HOT_MODELS, BUDGET_MB = 120, 4, 700
GRPC_CALLERS, HTTP_CALLERS = 96, 16
# The share of requests that go to any model, most of which are not in memory.
COLD_SHARE = 0.003
WIDTH = 16


@functools.cache
def weights(model: int, version: int) -> Any:
    return np.random.default_rng([model, version]).standard_normal((WIDTH, WIDTH)).astype(np.float32)


def model_file(model: int, version: int) -> bytes:
    """A table of zeros gives it 4 MB."""
    graph = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> m (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) '
        "{ row = ArgMax<axis = 1, keepdims = 0>(x)  zeros = Gather(table, row)  a = MatMul(x, w)  y = Add(a, zeros) }"
    )
    for name, array in {"w": weights(model, version), "table": np.zeros((2**16, WIDTH), np.float32)}.items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return bytes(graph.SerializeToString())


class Callers:
    """Sends requests that are all different, and checks each answer against the version that it names."""

    def __init__(self, url: str, address: str) -> None:
        self.clients = [AsyncClient(address, f"m{model}", timeout_s=60) for model in range(MODELS)]
        self.posters = [Poster(f"{url}/m{model}/prediction") for model in range(MODELS)]
        self._random = np.random.default_rng(0)
        self.counts: Counter[str] = Counter()
        # The versions that no request sent from now on may reach.
        self.retired: defaultdict[int, frozenset[int]] = defaultdict(frozenset)

    async def call(self, model: int, *, grpc: bool) -> None:
        x, retired = self._random.standard_normal((1, WIDTH), np.float32), self.retired[model]
        self.counts["sent"] += 1
        try:
            version, y = await (self._by_grpc if grpc else self._by_http)(model, x)
        except (ServingError, OSError, EOFError) as failure:
            self.counts["lost"] += 1
            print(f"lost: m{model}: {failure!r}", file=sys.stderr)
            return
        if version in retired or np.shape(y) != x.shape or np.abs(y - x @ weights(model, version)).max() > 1e-4:
            self.counts["wrong"] += 1
            print(f"wrong: m{model} version {version}", file=sys.stderr)

    async def keep_calling(self, requests: int, number: int) -> None:
        chance = random.Random(number)
        while self.counts["sent"] < requests:
            model = chance.randrange(MODELS if chance.random() < COLD_SHARE else HOT_MODELS)
            await self.call(model, grpc=number < GRPC_CALLERS)

    async def aclose(self) -> None:
        for client, poster in zip(self.clients, self.posters, strict=True):
            poster.close()
            await client.close()

    async def _by_grpc(self, model: int, x: Any) -> tuple[int, Any]:
        result = await self.clients[model].predict({"x": x})
        return int(result.version), result["y"]

    async def _by_http(self, model: int, x: Any) -> tuple[int, Any]:
        reply = await self.posters[model].post(orjson.dumps({"feed": {"x": x}}, option=orjson.OPT_SERIALIZE_NUMPY))
        if reply.status != 200:
            raise OSError(reply.body)
        return int(reply.headers["x-model-version"]), orjson.loads(reply.body)["result"]["y"]


class Operator:
    """Publishes, promotes and rolls back versions, takes storage away, and kills the shared worker."""

    def __init__(self, storage: Seaweed, server: Running, address: str, callers: Callers) -> None:
        self._storage, self._server, self._address, self._callers = storage, server, address, callers
        self._stable = dict.fromkeys(range(HOT_MODELS), 1)
        self.events: Counter[str] = Counter()

    async def work(self, done: asyncio.Event) -> None:
        events = itertools.cycle(["promote", "outage", "rollback", "kill", "promote", "hang", "rollback"])
        for version, event in enumerate(events, 2):
            if done.is_set():
                return
            if event in ("promote", "rollback"):
                await self._roll_out(version % HOT_MODELS, version, event)
            elif event == "outage":
                self._storage.stop()
                await asyncio.sleep(5)
                await asyncio.to_thread(self._storage.start)
            elif event == "hang":
                with self._storage.frozen():
                    await asyncio.sleep(10)
            else:
                next(each for each in self._server.family() if "opserve_server.worker.shared" in each.cmdline()).kill()
            self.events[event] += 1

    async def _roll_out(self, model: int, version: int, verdict: str) -> None:
        """The first upload is cut short."""
        name, whole = f"m{model}", model_file(model, version)
        for contents in (whole[: len(whole) // 2], whole):
            await asyncio.to_thread(self._storage.put, f"all/{name}/{version}/model.onnx", contents)
            await asyncio.sleep(2)
        while not await self._is_on_trial(model, version):
            await asyncio.sleep(0.5)
        await asyncio.sleep(3)
        command = await asyncio.create_subprocess_exec(
            *OPSERVE_WITH_STORAGE, verdict, name, "--server", self._address, stdout=asyncio.subprocess.DEVNULL
        )
        if await command.wait():
            raise RuntimeError(f"opserve {verdict} {name} failed")
        self._callers.retired[model] |= {self._stable[model] if verdict == "promote" else version}
        if verdict == "promote":
            self._stable[model] = version

    async def _is_on_trial(self, model: int, version: int) -> bool:
        statuses = (await self._callers.clients[model].status()).models
        return any(each.canary for each in statuses if (each.name, each.version) == (f"m{model}", str(version)))


def measure(server: Running) -> tuple[float, float]:
    """The megabytes of all processes, and of those that are not workers. The budget would hide a leak in the first."""
    front = 0
    for process in server.family():
        with contextlib.suppress(psutil.Error):
            front += 0 if "opserve_server.worker" in " ".join(process.cmdline()) else process.memory_full_info().pss
    return server.memory_mb(), front / 1e6


async def soak(storage: Seaweed, server: Running, address: str, requests: int) -> bool:
    callers, done, began = Callers(server.url, address), asyncio.Event(), time.monotonic()
    operator, readings = Operator(storage, server, address, callers), []

    async def keep_measuring() -> None:
        while not done.is_set():
            await asyncio.sleep(2)
            readings.append(await asyncio.to_thread(measure, server))

    async with contextlib.aclosing(callers), asyncio.TaskGroup() as tasks:
        # A model that has never been downloaded cannot answer during an outage.
        for model in range(MODELS):
            await callers.call(model, grpc=True)
        tasks.create_task(operator.work(done))
        tasks.create_task(keep_measuring())
        await asyncio.gather(*(callers.keep_calling(requests, n) for n in range(GRPC_CALLERS + HTTP_CALLERS)))
        done.set()
    samples = (
        s for family in text_string_to_metric_families(fetch(f"{server.url}/metrics").decode()) for s in family.samples
    )
    evictions = sum(sample.value for sample in samples if sample.name == "opserve_evictions_total")
    counts, quarter = callers.counts, max(len(readings) // 4, 1)
    print(f"Sent {counts['sent']} in {time.monotonic() - began:.0f} s: wrong {counts['wrong']}, lost {counts['lost']}")
    print(f"  {evictions:.0f} evictions, and {dict(operator.events)}")
    flat = True
    for title, sizes in zip(("all processes", "the server and its proxies"), zip(*readings, strict=True), strict=True):
        early, late = statistics.median(sizes[:quarter]), statistics.median(sizes[-quarter:])
        print(f"  {title}: {early:.0f} MB in the first quarter, {late:.0f} MB in the last, at most {max(sizes):.0f} MB")
        flat &= late <= 1.1 * early
    return flat and evictions > 0 and not counts["wrong"] and not counts["lost"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    requests = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
        storage = Seaweed(Path(name, "s3")).start()
        running.callback(storage.stop)
        for model in range(MODELS):
            storage.put(f"all/m{model}/1/model.onnx", model_file(model, 1))
        flags = (
            *("--model-repository", storage.url("all"), "--memory-budget", f"{BUDGET_MB}MB", "--reload-interval", 2),
            *("--storage-settle-s", 1, "--storage-timeout-s", 5),
            *("--canary-percent", 20, "--canary-max-latency-ratio", 1000, "--state-dir", Path(name, "state")),
        )
        env = storage.environment | {"XDG_CACHE_HOME": str(Path(name, "cache"))}
        server, address = running.enter_context(opserve(*flags, python=OPSERVE_WITH_STORAGE[0], env=env))
        passed = uvloop.run(asyncio.wait_for(soak(storage, server, address, requests), 300 + requests / 1000))
    sys.exit(0 if passed else "The soak test failed.")


if __name__ == "__main__":
    main()

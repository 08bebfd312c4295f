"""Runs of each kind that the benchmark times, other than wrk's."""

import asyncio
import functools
import queue
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import uvloop
from tritonclient.grpc import service_pb2

from benchmarks.contenders import CORES, Contender, Sample
from benchmarks.peers.model import Model
from benchmarks.workloads import Workload
from opserve_client import AsyncClient
from opserve_protos.messages import Request, Response
from opserve_protos.v1.inference_pb2 import PredictResponse
from opserve_server.runtime.batching.costs import CPU, padded_lengths

CALLERS = 32


def direct_model(work: Workload, threads: int) -> Model:
    return Model(str(work.model), str(work.tokenizer or ""), threads)


def direct_latency(model: Model, work: Workload) -> Sample:
    """One call after another, in this process."""
    seconds = []
    for text in work.samples:
        began = time.perf_counter()
        model([text])
        seconds.append(time.perf_counter() - began)
    # Its threads spin for a while after the last call.
    time.sleep(0.2)
    percentiles = statistics.quantiles(seconds, n=100)
    return Sample(len(seconds) / sum(seconds), 1000 * percentiles[49], 1000 * percentiles[98])


def in_process_limit(model: Model, work: Workload) -> Sample:
    """A thread for each core takes 32 texts at a time, and runs them in batches grouped by length."""
    windows: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
    for start in range(0, len(work.samples), CALLERS):
        windows.put(work.samples[start : start + CALLERS])

    def run(_: int) -> None:
        rows = model.encode(windows.get())
        lengths = [len(row) for row in rows]
        padded = padded_lengths({length: lengths.count(length) for length in lengths}, CPU.call_tokens)
        for length in set(padded.values()):
            model.embed([row for row in rows if padded[len(row)] == length])

    began = time.perf_counter()
    with ThreadPoolExecutor(CORES) as threads:
        list(threads.map(run, range(windows.qsize())))
    return Sample(len(work.samples) / (time.perf_counter() - began))


async def closed_loop(call: Callable[[], Awaitable[Any]], seconds: float, callers: int = CALLERS) -> Sample:
    await call()
    latencies, began = [], time.perf_counter()

    async def caller() -> None:
        while (start := time.perf_counter()) < began + seconds:
            await call()
            latencies.append(time.perf_counter() - start)

    await asyncio.gather(*(caller() for _ in range(callers)))
    p50, p99 = np.percentile(latencies, [50, 99]) * 1000
    return Sample(len(latencies) / (time.perf_counter() - began), p50, p99)


def by_async_client(server: Contender, value: Any, seconds: float, callers: int = CALLERS) -> Sample:
    async def run() -> Sample:
        async with AsyncClient(server.grpc_address) as client:
            return await closed_loop(lambda: client.predict({"x": value}), seconds, callers)

    return uvloop.run(run())


def by_unary_calls(server: Contender, value: Any, seconds: float) -> Sample:
    """Bare grpc.aio, with none of the client's checks."""

    async def run() -> Sample:
        async with grpc.aio.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
            predict: Any = channel.unary_unary("/opserve.v1.Inference/Predict", b"".join, PredictResponse.FromString)

            async def call() -> None:
                Response.from_proto(await predict(Request("", inputs={"x": value[np.newaxis]}).to_wire()))

            return await closed_loop(call, seconds)

    return uvloop.run(run())


def by_open_inference_grpc(server: Contender, model: str, expected: Any, seconds: float) -> Sample:
    """The request is written once, so that the caller takes as little of the machine as it can."""
    value = server.workload.samples[0]
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, *value.shape]}
    request = service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=[value.tobytes()])

    async def run() -> Sample:
        async with grpc.aio.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
            infer: Any = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            call = functools.partial(infer, request.SerializeToString())
            reply = service_pb2.ModelInferResponse.FromString(await call())
            np.testing.assert_allclose(np.frombuffer(reply.raw_output_contents[0], "<f4"), expected, atol=1e-4)
            return await closed_loop(call, seconds)

    return uvloop.run(run())

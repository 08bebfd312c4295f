"""Starts opserve or a peer on a workload, and loads it with wrk."""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from benchmarks.processes import Running, fetch, free_port, opserve, running
from benchmarks.workloads import Workload

CORES = len(os.sched_getaffinity(0))
_ROOT = Path(__file__).parents[1]
_PATHS = {
    "mosec": ("/", "/inference"),
    "litserve": ("/health", "/predict"),
    "mlserver": ("/v2/models/model/ready", "/v2/models/model/infer"),
}


@dataclass(frozen=True)
class Sample:
    """One timed run."""

    per_second: float
    p50_ms: float | None = None
    p99_ms: float | None = None
    first_token_ms: float | None = None


@dataclass(frozen=True)
class Contender:
    server: Running
    workload: Workload
    path: str
    grpc_address: str
    binary: bool = False
    api_key: str = ""

    def answers(self) -> Any:
        with ThreadPoolExecutor(8) as callers:
            replies = list(callers.map(lambda body: self._post(*body), self._bodies))
        if self.path.startswith("/v2"):
            return np.array([reply["outputs"][0]["data"] for reply in replies])
        return np.array([reply["result"][self.workload.fetch][0] for reply in replies])

    def load(self, seconds: int, connections: int = 32) -> Sample:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(b"".join(b"%d %d\n%b" % (len(body), cut, body) for body, cut in self._bodies))
            options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s"]
            script = ["-s", str(Path(__file__).with_name("load.lua")), self.server.url + self.path, "--", file.name]
            script += [self.api_key] if self.api_key else []
            figures = json.loads(subprocess.check_output(["wrk", *options, *script]).splitlines()[-1])
        if errors := figures.pop("errors"):
            raise RuntimeError(f"{errors} requests to {self.path} failed")
        # What wrk left unanswered must end before anything else is timed.
        self._post(*self._bodies[0])
        return Sample(**figures)

    def _post(self, body: bytes, json_length: int) -> Any:
        headers = {"Inference-Header-Content-Length": str(json_length)} if json_length else {}
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return json.loads(fetch(self.server.url + self.path, body, headers | key))

    @functools.cached_property
    def _bodies(self) -> list[tuple[bytes, int]]:
        """Each with the length of its JSON, if bytes follow that."""
        return list(map(self._body, self.workload.samples))

    def _body(self, sample: Any) -> tuple[bytes, int]:
        work = self.workload
        if not self.path.startswith("/v2"):
            return orjson.dumps({"feed": [{work.feed: np.asarray(sample).tolist()}], "fetch": [work.fetch]}), 0
        tensor = {"name": work.feed, "shape": [1, *sample.shape], "datatype": "FP32"}
        if not self.binary:
            return orjson.dumps({"inputs": [tensor | {"data": sample.ravel().tolist()}]}), 0
        header = orjson.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": sample.nbytes}}]})
        return header + sample.tobytes(), len(header)


@contextlib.contextmanager
def ours(work: Workload, *flags: object) -> Iterator[Contender]:
    """At default settings. The text workload is the default model."""
    with opserve(*(() if work.tokenizer else ("--model", work.model)), *flags) as (server, grpc_address):
        yield Contender(server, work, f"/{'bert' if work.tokenizer else work.name}/prediction", grpc_address)


@contextlib.contextmanager
def peer(name: str, work: Workload, settings: Mapping[str, object]) -> Iterator[Contender]:
    port, grpc_port, (ready_path, path) = free_port(), free_port(), _PATHS[name]
    described = {"model": work.model, "tokenizer": work.tokenizer or "", "feed": work.feed, "fetch": work.fetch}
    values = {**described, "port": port, "grpc_port": grpc_port, "threads": 1, "batch": 1, **settings}
    env = {f"PEER_{key.upper()}": str(value) for key, value in values.items()} | {
        "PYTHONPATH": str(_ROOT),
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "MOSEC_ADDRESS": "127.0.0.1",
        "MOSEC_PORT": str(port),
        "MOSEC_TIMEOUT": "60000",
        "MOSEC_LOG_LEVEL": "error",
    }
    command = [_ROOT / ".venv-peers" / name / "bin/python", "-m", f"benchmarks.peers.on_{name}"]
    with running(command, port, ready_path, env) as server:
        yield Contender(server, work, path, f"127.0.0.1:{grpc_port}")

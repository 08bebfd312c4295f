"""Runs a server under test on loopback, and measures its memory."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_START_S = 180
_CLONE_NEWNET = 0x40000000


def leave_the_network() -> None:
    """For Ray and MPI, which may listen on every interface or probe an outside address. It needs root."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
        sys.exit(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def fetch(url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> bytes:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", **(headers or {})})
    with _NO_PROXY.open(request, timeout=120) as reply:
        return bytes(reply.read())


def events(url: str, body: bytes) -> Iterator[Any]:
    """The JSON of each server-sent event, as it arrives."""
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with _NO_PROXY.open(request, timeout=120) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


@dataclass(frozen=True)
class Running:
    process: psutil.Process
    url: str
    ready_s: float
    # What it wrote until it was ready.
    log: str = ""

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def memory_mb(self) -> float:
        """Proportional set size, summed over its processes."""
        total = 0
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total / 1e6

    def pause(self) -> None:
        """Some servers poll while idle, which would slow the one being timed."""
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.suspend()

    def resume(self) -> None:
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.resume()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        self.resume()
        yield
        self.pause()


@contextlib.contextmanager
def running(command: Sequence[object], port: int, ready_path: str, env: Mapping[str, str]) -> Iterator[Running]:
    url, began = f"http://127.0.0.1:{port}", time.monotonic()
    with tempfile.NamedTemporaryFile() as log, tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [*map(str, command)], stdout=log, stderr=log, env={**os.environ, **env}, cwd=folder, start_new_session=True
        )
        try:
            while not _answers(url + ready_path):
                if process.poll() is not None or time.monotonic() - began > _START_S:
                    raise RuntimeError(f"{command} did not start:\n{Path(log.name).read_text()[-3000:]}")
                time.sleep(0.02)
            yield Running(psutil.Process(process.pid), url, time.monotonic() - began, Path(log.name).read_text())
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def opserve(
    *arguments: object, python: object = sys.executable, env: Mapping[str, str] = {}
) -> Iterator[tuple[Running, str]]:
    """The server, and its gRPC address."""
    port, grpc_port = free_port(), free_port()
    command = [python, "-m", "opserve_server", "serve", "--port", port, "--grpc-port", grpc_port, *arguments]
    with running(command, port, "/health/ready", env) as server:
        yield server, f"127.0.0.1:{grpc_port}"


def _answers(url: str) -> bool:
    try:
        fetch(url)
    except OSError:
        return False
    return True

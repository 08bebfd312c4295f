"""Starts the real `opserve` command on free loopback ports, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from opserve_client import Client

OPSERVE = (sys.executable, "-m", "opserve_server")
FREE_PORTS = ("--port", "0", "--grpc-port", "0")
ROOT = Path(__file__).parents[2]


def wait_until(condition, timeout_s=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_config(folder, models, **server):
    """Its pipelines can use the ops in `sample_ops`."""
    (folder / "sample_ops.py").write_text(Path(__file__).with_name("sample_ops.py").read_text())
    file = folder / "config.yaml"
    file.write_text(yaml.safe_dump({"format": 1, "server": server, "models": models}, sort_keys=False))
    return file


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @classmethod
    def read(cls, response):
        return cls(response.status, response.headers, response.read())

    @property
    def json(self):
        assert self.headers["Content-Type"] == "application/json"
        return json.loads(self.body, parse_constant=_not_json)

    @property
    def result(self):
        assert self.status == 200, self.body
        return self.json["result"]

    def error(self, status, code=None):
        """The message of an error that has this status and the documented shape."""
        assert self.status == status, self.body[:500]
        error = self.json["error"]
        assert error.keys() - {"reason"} == {"code", "message", "request_id"}
        assert error["request_id"] == self.headers["X-Request-Id"]
        assert code in (None, error["code"])
        return error["message"]

    def metric(self, name, **labels):
        """The sum of the samples of opserve_NAME that have these labels."""
        families = text_string_to_metric_families(self.body.decode())
        samples = (sample for family in families for sample in family.samples if sample.name == f"opserve_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def bearer(api_key):
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def request(address, method, path, body=None, headers=None, tls=None):
    connection = http.client.HTTPConnection(address, timeout=90)
    if tls:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
        connection = http.client.HTTPSConnection(address, timeout=90, context=context)
    with contextlib.closing(connection):
        connection.request(method, path, body, headers or {})
        return Reply.read(connection.getresponse())


class Server:
    """One command's process. `http`, `grpc` and `metrics` are known once `ready` has returned.

    Its requests and clients use `api_key` and `tls`. Neither is given to the command.
    """

    def __init__(self, *arguments, command=OPSERVE, env=None, cwd=None, api_key=None, tls=None):
        self.api_key, self.tls = api_key, tls
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115  (closed by stop)
        self.process = subprocess.Popen(
            [*map(str, (*command, *arguments))],
            stdout=self._output,
            stderr=subprocess.STDOUT,
            # Each proxy process costs half a second to start. A test that needs several asks with the flag.
            env=os.environ | {"OPSERVE_PROXY_PROCESSES": "1"} | (env or {}),
            cwd=cwd,
        )
        self.http = self.grpc = self.metrics = None

    @property
    def log(self):
        return Path(self._output.name).read_text()

    def ready(self, timeout_s=150):
        wait_until(lambda: "opserve is ready" in self.log or self.process.poll() is not None, timeout_s)
        assert self.process.poll() is None, self.log
        self.http, self.grpc, self.metrics = (
            (found := re.search(pattern, self.log)) and found[1]
            for pattern in (r"  HTTP +https?://(\S+)", r"  gRPC +(\S+)", r"  stats +https?://(\S+)/")
        )
        return self

    def failure(self):
        """The one message of a start that fails."""
        assert self.process.wait(90) != 0
        assert "Traceback" not in self.log, self.log
        assert self.log.count("Error: ") >= 1, self.log
        return self.log.partition("Error: ")[2]

    def stop(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.process.kill()
        self.process.wait()
        self._output.close()

    def children(self, module=""):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] if module in " ".join(child.cmdline()) else []
        return found

    def client(self, model=None, **options):
        return Client(self.grpc, model, **{"api_key": self.api_key, "tls": self.tls} | options)

    def request(self, method, path, body=None, headers=None):
        return request(self.http, method, path, body, bearer(self.api_key) | (headers or {}), self.tls)

    def get(self, path):
        return self.request("GET", path)

    def post(self, model, body, headers=None):
        body = body.encode() if isinstance(body, str) else body
        return self.request("POST", f"/{quote(model)}/prediction", body, headers)

    def predict(self, model, feed, fetch=None, headers=None, **keys):
        document = {"feed": feed, **({} if fetch is None else {"fetch": fetch}), **keys}
        return self.post(model, json.dumps(document, default=lambda array: array.tolist()), headers)

    def metric(self, name, **labels):
        return self.get("/metrics").metric(name, **labels)

    def statuses(self):
        with self.client() as client:
            return {(status.name, status.version): status for status in client.status().models}

    def workers(self):
        return self.children("worker.main")

    def begin_upload(self, model, content_length, sent):
        """A raw connection on which `sent` is all of the body so far."""
        host, _, port = self.http.rpartition(":")
        connection = socket.create_connection((host, int(port)), timeout=90)
        head = f"POST /{model}/prediction HTTP/1.1\r\nHost: {self.http}\r\nContent-Length: {content_length}\r\n\r\n"
        connection.sendall(head.encode() + sent)
        return connection


def read_reply(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return Reply.read(response)

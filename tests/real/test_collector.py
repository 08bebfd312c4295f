"""Spans, as the OpenTelemetry Collector's own receiver takes them. otel-tui holds one, and draws what it gets."""

import contextlib
import os
import socket
import subprocess
import termios

import pytest

from tests.support.servers import ROOT, free_port, wait_until

pytestmark = pytest.mark.real


class Viewer:
    def __init__(self, folder):
        self.ports, self._drawn = {"http/protobuf": free_port(), "grpc": free_port()}, b""
        self._screen, terminal = os.openpty()
        termios.tcsetwinsize(terminal, (50, 300))
        os.set_blocking(self._screen, False)
        command = [ROOT / ".tools/otel-tui/bin/otel-tui", "--host", "127.0.0.1", "--disable-internal-metrics"]
        command += ["--http", str(self.ports["http/protobuf"]), "--grpc", str(self.ports["grpc"])]
        env = {"TERM": "xterm", "HOME": folder, "PATH": os.defpath}
        self.process = subprocess.Popen(["setsid", "--ctty", *command], stdin=terminal, stdout=terminal, env=env)
        os.close(terminal)

    def listens(self, port):
        assert self.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def shows(self, text):
        with contextlib.suppress(BlockingIOError):
            self._drawn += os.read(self._screen, 2**20)
        return text.encode() in self._drawn

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_collector_takes_the_spans_of_the_proxy_and_the_server(serve, tmp_path, protocol):
    with contextlib.closing(Viewer(tmp_path)) as viewer:
        wait_until(lambda: viewer.listens(viewer.ports[protocol]))
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{viewer.ports[protocol]}"}
        env |= {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        server = serve("--model", "builtin:example", env=env)
        assert server.predict("example", {"measurements": [5.1, 3.5, 1.4, 0.2]}).status == 200
        wait_until(
            lambda: viewer.shows("/prediction") and viewer.shows("opserve-proxy") and viewer.shows("example"), 30
        )
        assert "export" not in server.log

"""Spans, as an OTLP receiver gets them."""

import asyncio
import secrets
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import pytest
import tritonclient.grpc as triton_grpc
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server
from opentelemetry.sdk.trace import TracerProvider

from opserve_client import AsyncClient
from opserve_protos.tracing import tracer_for
from tests.support.models import house, random, save
from tests.support.servers import FREE_PORTS, Server, wait_until, write_config
from tests.support.triton import inputs_for

X = random(1, 13)
PARENT = "00f067aa0ba902b7"
STEPS = ["queue", "reader", "infer", "response"]


class Receiver:
    """OTLP over HTTP and gRPC, on loopback."""

    def __init__(self):
        self.spans = []
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.http.serve_forever, daemon=True).start()
        self.grpc = grpc.server(ThreadPoolExecutor(1))
        add_TraceServiceServicer_to_server(self, self.grpc)
        self.grpc_port = self.grpc.add_insecure_port("127.0.0.1:0")
        self.grpc.start()

    def Export(self, request, context):
        for each in request.resource_spans:
            [service] = [pair.value.string_value for pair in each.resource.attributes if pair.key == "service.name"]
            self.spans += [(service, span) for scope in each.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def of(self, trace_id):
        return [(service, span) for service, span in self.spans if span.trace_id.hex() == trace_id]

    def tree(self, trace_id, count):
        """Each span by its name, once `count` have come."""
        wait_until(lambda: len(self.of(trace_id)) >= count, 30)
        spans = self.of(trace_id)
        assert len(spans) == count
        names = {span.span_id: span.name for _, span in spans}
        return {
            span.name: SimpleNamespace(
                service=service, parent=names.get(span.parent_span_id, span.parent_span_id.hex()), span=span
            )
            for service, span in spans
        }


@pytest.fixture(scope="module")
def receiver():
    receiver = Receiver()
    yield receiver
    receiver.http.shutdown()
    receiver.grpc.stop(0)


@pytest.fixture(scope="module")
def server(tmp_path_factory, receiver):
    folder = tmp_path_factory.mktemp("tracing")
    source = {"source": str(save(house(), folder / "house.onnx"))}
    models = {"house": source, "obey": source | {"pipeline": [{"op": "sample_ops:Obey"}, {"op": "infer"}]}}
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.http.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    server = Server("serve", *FREE_PORTS, "--config", write_config(folder, models, thread=1), env=env)
    try:
        yield server.ready()
    finally:
        server.stop()


def new_trace(flags="01"):
    return (trace_id := secrets.token_hex(16)), {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


@pytest.mark.slow
def test_each_http_request_continues_its_callers_trace_through_queue_and_ops(server, receiver):
    server.predict("house", {"x": X})
    traces = dict(new_trace() for _ in range(8))
    with ThreadPoolExecutor(8) as threads:
        list(
            threads.map(
                lambda sent: server.predict("house", {"x": X}, headers=sent | {"tracestate": "a=b"}), traces.values()
            )
        )
    for trace_id in traces:
        tree, route = receiver.tree(trace_id, 6), "POST /<path:name>/prediction"
        expected = {route: PARENT, "predict house": route} | dict.fromkeys(STEPS, "predict house")
        assert {name: node.parent for name, node in tree.items()} == expected
        assert [tree[name].service for name in (route, "infer")] == ["opserve-proxy", "opserve"]
        assert {node.span.trace_state for node in tree.values()} == {"a=b"}
        assert not any(node.span.status.code for node in tree.values())


@pytest.mark.slow
def test_the_op_that_fails_is_marked_and_those_after_it_have_no_span(server, receiver):
    trace_id, headers = new_trace()
    assert server.predict("obey", {"x": X}, headers=headers, parameters={"do": "missing"}).status == 500
    failed = {name: node.span.status.code == 2 for name, node in receiver.tree(trace_id, 5).items()}
    assert failed == {
        "POST /<path:name>/prediction": True,
        "predict obey": True,
        "queue": False,
        "reader": False,
        "Obey": True,
    }


@pytest.mark.slow
def test_grpc_metadata_is_continued_unless_it_is_unsampled_or_malformed(server, receiver):
    (unsampled, quiet), (trace_id, headers) = new_trace("00"), new_trace()
    with triton_grpc.InferenceServerClient(server.grpc) as client:
        for sent in (quiet, {"traceparent": "nonsense"}, headers):
            assert server.predict("house", {"x": X}, headers=quiet).status == 200
            client.infer("house", inputs_for(triton_grpc, x=X), headers=sent)
    assert receiver.tree(trace_id, 5)["predict house"].parent == PARENT
    assert not receiver.of(unsampled)


@pytest.mark.slow
def test_each_call_of_a_shared_stream_has_its_own_trace(server, receiver, monkeypatch):
    provider = TracerProvider()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)

    async def call(client):
        with provider.get_tracer("program").start_as_current_span("work") as span:
            await client.predict({"x": X})
        return f"{span.get_span_context().trace_id:032x}"

    async def together():
        async with AsyncClient(server.grpc, "house") as client:
            await client.metadata()
            return await asyncio.gather(*(call(client) for _ in range(4)))

    for trace_id in asyncio.run(together()):
        assert receiver.tree(trace_id, 5).keys() == {"predict house", *STEPS}


@pytest.mark.slow
def test_the_variables_alone_give_a_client_its_spans_and_without_them_nothing_is_imported(server, receiver):
    program = f"""if True:
        import sys, opserve_client
        opserve_client.Client({server.grpc!r}, "house").predict({{"x": [0] * 13}})
        print("opentelemetry" in sys.modules)"""
    env = ["OTEL_SERVICE_NAME=shop", "OTEL_EXPORTER_OTLP_PROTOCOL=grpc"]
    assert subprocess.check_output(["env", *env, sys.executable, "-c", program]) == b"False\n"
    env.append(f"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://127.0.0.1:{receiver.grpc_port}")
    assert subprocess.check_output(["env", *env, sys.executable, "-c", program]) == b"True\n"
    [root] = [span for service, span in receiver.spans if service == "shop"]
    assert receiver.tree(root.trace_id.hex(), 6)["predict house"].parent == "call house"


@pytest.mark.slow
def test_a_callers_malformed_tracestate_is_dropped_and_stays_out_of_the_log(server, receiver):
    trace_id, headers = new_trace()
    assert server.predict("house", {"x": X}, headers=headers | {"tracestate": "Not A State"}).status == 200
    assert {node.span.trace_state for node in receiver.tree(trace_id, 6).values()} == {""}
    assert "Not A State" not in server.log


@pytest.mark.slow
def test_a_silent_collector_does_not_keep_a_process_from_exiting(server):
    program = f"import opserve_client; opserve_client.Client({server.grpc!r}, 'house').predict({{'x': [0] * 13}})"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = f"OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:{silent.getsockname()[1]}"
        # The SDK alone would wait for 30 s.
        subprocess.run(
            ["env", env, "OTEL_EXPORTER_OTLP_TIMEOUT=600", sys.executable, "-c", program], check=True, timeout=25
        )


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, '"zipkin"; expected one of'),
        ({"OTEL_TRACES_EXPORTER": "console", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, '"http/json"; expected'),
        ({"OTEL_TRACES_EXPORTER": "console"}, r"pip install '\./client\[tracing\]'"),
    ],
)
def test_variables_that_cannot_be_honoured_are_named(monkeypatch, env, message):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        tracer_for("test")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    assert tracer_for.__wrapped__("test") is None

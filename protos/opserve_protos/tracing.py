"""OpenTelemetry's spans. Nothing of it is imported until the OTEL_ variables, or a client's program, turn it on."""

import atexit
import functools
import importlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Mapping
from typing import Any, Literal

from opserve_protos.callers import TRACEPARENT, TRACESTATE, Caller
from opserve_protos.wording import listed, shown

_OTLP_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}
_EXPORTERS = ("otlp", "console", "none")
# How long a process that exits waits for its last spans to leave.
_FLUSH_S = 1.0


class Span:
    """As a context manager, it gives `caller`, and ends with its block."""

    def __init__(self, span: Any, caller: Caller) -> None:
        self._span = span
        # Spans that start from it are this one's children, in any process.
        self.caller = caller

    def end(self, attributes: Mapping[str, Any] = {}, fault: str = "", at: float | None = None) -> None:
        """`fault` is an error's code. Its message stays out of the trace, since it may quote the request."""
        self._span.set_attributes(attributes)
        if fault:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", fault)
            self._span.set_status(StatusCode.ERROR)
        self._span.end(_since_1970_ns(at))

    def __enter__(self) -> Caller:
        return self.caller

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        self.end(fault=getattr(failure, "code", type(failure).__name__) if isinstance(failure, Exception) else "")


class Tracer:
    """Times are on the clock of `time.monotonic`."""

    def __init__(self, provider: Any = None) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._api, self._w3c = trace, TraceContextTextMapPropagator()
        self._tracer = trace.get_tracer("opserve", tracer_provider=provider)

    def start(
        self,
        name: str,
        caller: Caller,
        kind: Literal["CLIENT", "SERVER", "INTERNAL"],
        attributes: Mapping[str, Any],
        at: float | None = None,
    ) -> Span:
        """A client's span continues its program's current one. Any other continues `caller`'s, if that is valid."""
        offered = {TRACEPARENT: caller.traceparent, TRACESTATE: caller.tracestate}
        parent = None if kind == "CLIENT" else self._w3c.extract(offered)
        span = self._tracer.start_span(name, parent, self._api.SpanKind[kind], attributes, None, _since_1970_ns(at))
        own: dict[str, str] = {}
        self._w3c.inject(own, self._api.set_span_in_context(span))
        return Span(span, caller._replace(traceparent=own.get(TRACEPARENT, ""), tracestate=own.get(TRACESTATE, "")))


def is_sampled(caller: Caller) -> bool:
    """For a Span's caller, or one with no trace. A sampled request travels alone, so that its spans are its own."""
    return bool(caller.traceparent and int(caller.traceparent[-1], 16) & 1)


@functools.cache
def tracer_for(service: str = "opserve") -> Tracer | None:
    """The process's tracer as the variables set it up, or None if they leave tracing off. Raises ValueError."""
    default = "otlp" if _otlp_variable("ENDPOINT") else "none"
    names = {name.strip().lower() for name in (os.environ.get("OTEL_TRACES_EXPORTER") or default).split(",")}
    if names == {"none"} or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if unknown := names.difference(_EXPORTERS):
        raise ValueError(f"OTEL_TRACES_EXPORTER has {listed(unknown)}; expected one of {listed(_EXPORTERS)}")
    if (protocol := _otlp_variable("PROTOCOL") or "http/protobuf") not in _OTLP_PACKAGES:
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {shown(protocol)}; expected one of {listed(_OTLP_PACKAGES)}")
    try:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider, export

        otlp = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{_OTLP_PACKAGES[protocol]}.trace_exporter")
    except ImportError:
        raise ValueError(
            "the OTEL_ variables ask for traces, which need the tracing extra: in opserve's folder, run "
            "`pip install './client[tracing]'`; or set OTEL_SDK_DISABLED=true"
        ) from None
    resource = Resource.create({"service.name": service, **OTELResourceDetector().detect().attributes})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name, exporter in {"otlp": otlp.OTLPSpanExporter, "console": export.ConsoleSpanExporter}.items():
        if name in names:
            provider.add_span_processor(export.BatchSpanProcessor(exporter()))
    _flush_at_exit(provider)
    return Tracer(provider)


def client_tracer() -> Tracer | None:
    """The program's own tracing, if it has any; or else as the variables set it up."""
    api = sys.modules.get("opentelemetry.trace")
    if api and not isinstance(api.get_tracer_provider(), api.ProxyTracerProvider):
        return Tracer()
    try:
        # A program that has imported OpenTelemetry may yet set it up.
        return tracer_for("opserve-client") or (Tracer() if api else None)
    except ValueError as fault:
        # The variables may be meant for another part of the program, which must go on working.
        warnings.warn(f"opserve's client makes no spans: {fault}", stacklevel=3)
        return None


def _flush_at_exit(provider: Any) -> None:
    """The SDK's own handler waits for up to 30 s if the collector is down, and takes no timeout."""
    exiting = threading.Event()
    # Python 3.12 starts no thread once it is exiting.
    flushing = threading.Thread(target=lambda: exiting.wait() and provider.shutdown(), daemon=True)
    flushing.start()
    # They run in the reverse order.
    atexit.register(flushing.join, _FLUSH_S)
    atexit.register(exiting.set)


def _otlp_variable(name: str) -> str:
    values = (os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}{name}", "").strip() for signal in ("TRACES_", ""))
    return next(filter(None, values), "")


def _since_1970_ns(at: float | None) -> int | None:
    return None if at is None else time.time_ns() - int(1e9 * (time.monotonic() - at))

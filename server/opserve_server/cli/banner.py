"""What the commands print once they are ready."""

import json
import math
import shlex
from typing import Any
from urllib.parse import quote

import click

from opserve_protos import dtypes
from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_server.addresses import address, reachable
from opserve_server.config.schema import HttpSettings, ProxySettings, ServerSettings
from opserve_server.repository.catalog import Catalog

_MAX_EXAMPLE_VALUES = 32


def announce_server(settings: ServerSettings, catalog: Catalog) -> None:
    ready = [version.metadata for model in catalog.models.values() for version in model.serving]
    lines = ["opserve is ready"]
    lines += [] if settings.no_proxy else [f"  HTTP   {_url(settings, settings.host, settings.port)}"]
    lines += [f"  gRPC   {address(settings.host, settings.grpc_port)}"]
    lines += [f"  brpc   {address(settings.host, settings.brpc_port)}"] if settings.brpc_port else []
    if settings.metrics_port:
        lines += [f"  stats  {_url(settings, settings.host, settings.metrics_port)}/metrics"]
    for model in ready:
        lines += [f"  model  {model.name} (version {model.version}, on {model.device})"]
        lines += [f"  cache  {model.cache}"] if model.cache else []
    if ready and not settings.no_proxy:
        lines += ["Try it:", "  " + _curl_line(settings, ready[0])]
    click.echo("\n".join(lines))


def announce_proxy(settings: ProxySettings) -> None:
    url = _url(settings, settings.host, settings.port)
    click.echo(f"opserve is ready\n  HTTP   {url}\n  calls  {settings.upstream}")


def _url(settings: HttpSettings, host: str, port: int) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{address(host, port)}"


def _curl_line(settings: HttpSettings, model: ModelMetadata) -> str:
    url = f"{_url(settings, reachable(settings.host), settings.port)}/{quote(model.name)}"
    curl = 'curl -H "Authorization: Bearer $OPSERVE_API_KEY"' if settings.api_key else "curl"
    required = [spec for spec in model.inputs.values() if not spec.optional]
    if sum(abs(math.prod(_row_shape(spec))) for spec in required) > _MAX_EXAMPLE_VALUES:
        return f"{curl} {shlex.quote(url + '/metadata')}"
    sample = {spec.name: _example(spec) for spec in required}
    sample |= {"words": "hello"} if "words" in model.inputs and "words" not in sample else {}
    body: dict[str, Any] = {"feed": [sample]} | (
        {"fetch": ["pooled_output"]} if "pooled_output" in model.outputs else {}
    )
    body |= {"parameters": {"max_tokens": 32}} if any(step.op == "generate" for step in model.pipeline) else {}
    return f"{curl} -d {shlex.quote(json.dumps(body))} {shlex.quote(url + '/prediction')}"


def _row_shape(spec: TensorSpec) -> tuple[int, ...]:
    return (spec.shape or ())[1 if spec.batch_axis else 0 :]


def _example(spec: TensorSpec) -> Any:
    value: Any = {"string": "hello", "bool": True}.get(spec.dtype, 1.0 if dtypes.is_float(spec.dtype) else 1)
    for size in reversed(_row_shape(spec)):
        value = [value] * abs(size)
    return value

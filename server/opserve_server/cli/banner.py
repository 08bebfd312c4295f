"""What the commands print once they are ready."""

import json
import shlex
from urllib.parse import quote

import click

from opserve_common.examples import example_body
from opserve_protos.metadata import ModelMetadata
from opserve_protos.wording import counted
from opserve_server.base.addresses import address, reachable
from opserve_server.base.config.schema import HttpSettings, ProxySettings, ServerSettings, dialect_ports
from opserve_server.serving.models.manager import ModelManager

_MAX_EXAMPLE_CHARS = 300


def announce_server(settings: ServerSettings, manager: ModelManager) -> None:
    ready = [version.metadata for model in manager.models.values() for version in model.serving]
    lines = ["opserve is ready"]
    lines += [] if settings.no_proxy else [f"  HTTP   {_url(settings, settings.host, settings.port)}"]
    lines += [f"  gRPC   {address(settings.host, settings.grpc_port)}"]
    for key, port, _ in dialect_ports(settings):
        lines += [f"  {key.removesuffix('_port'):<6} {address(settings.host, port)}"]
    if settings.metrics_port:
        lines += [f"  stats  {_url(settings, settings.host, settings.metrics_port)}/metrics"]
    for model in ready:
        lines += [f"  model  {model.name} (version {model.version}, on {model.device})"]
        lines += [f"  cache  {model.cache}"] if model.cache else []
    if unloaded := sum(model.awaits_first_load for model in manager.models.values()):
        lines += [f"  {counted(unloaded, 'model')} will load on demand; `opserve status` lists them"]
    if ready and not settings.no_proxy:
        console = _url(settings, reachable(settings.host), settings.port)
        lines += ["Try it:", f"  open {console}/ for the console, or", "  " + _curl_line(settings, ready[0])]
    click.echo("\n".join(lines))


def announce_proxy(settings: ProxySettings) -> None:
    url = _url(settings, settings.host, settings.port)
    click.echo(f"opserve is ready\n  HTTP   {url}\n  calls  {settings.upstream}")


def _url(settings: HttpSettings, host: str, port: int) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{address(host, port)}"


def _curl_line(settings: HttpSettings, model: ModelMetadata) -> str:
    url = f"{_url(settings, reachable(settings.host), settings.port)}/{quote(model.name)}"
    curl = 'curl -H "Authorization: Bearer $OPSERVE_API_KEY"' if settings.api_key or settings.keys_file else "curl"
    example = example_body(model)
    if example is None or len(body := json.dumps(example)) > _MAX_EXAMPLE_CHARS:
        return f"{curl} {shlex.quote(url + '/metadata')}"
    return f"{curl} -d {shlex.quote(body)} {shlex.quote(url + '/prediction')}"

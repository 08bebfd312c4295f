"""The `opserve` command."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import uvloop

from opserve_server.base.config.loading import load_config, load_proxy_settings
from opserve_server.base.config.schema import Config, ModelSettings, ProxySettings, ServerSettings
from opserve_server.base.errors import StartupError
from opserve_server.cli import launcher
from opserve_server.cli.auto_convert import with_exports
from opserve_server.cli.check import check_models
from opserve_server.cli.convert import convert
from opserve_server.cli.load_table import load_table
from opserve_server.cli.new_key import new_key
from opserve_server.cli.options import ModelsCommand, config_option, model_options, settings_options
from opserve_server.cli.predict import predict
from opserve_server.cli.refresh import refresh
from opserve_server.cli.rollouts import canary, promote, rollback
from opserve_server.cli.status import status
from opserve_server.compat.formats import FORMATS


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as fault:
            raise click.ClickException(str(fault)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="opserve")
def main() -> None:
    """Serve ONNX models over HTTP and gRPC.

    Each flag of a server is also a variable, such as OPSERVE_GRPC_PORT, and a key in the configuration file.

    \b
    Example:
      opserve serve --model builtin:example
    """


for command in (canary, convert, load_table, new_key, predict, promote, refresh, rollback, status):
    main.add_command(command)


def _load(file: Path | None, models: Sequence[Sequence[str]], names: tuple[str, ...], flags: dict[str, Any]) -> Config:
    return with_exports(load_config(file, models, names, flags, FORMATS), [source for source, *_ in models])


@main.command(cls=ModelsCommand)
@model_options
@settings_options(ServerSettings, ModelSettings)
def serve(config: Path | None, model: Sequence[Sequence[str]], name: tuple[str, ...], **flags: Any) -> None:
    """Serve models. With none given, serves all-MiniLM-L6-v2 as "bert".

    \b
    Examples:
      opserve serve --model builtin:example
      opserve serve --model hf:Xenova/all-MiniLM-L6-v2 --name bert --device auto
      opserve serve hf:openai/whisper-tiny
      opserve serve --config models.yaml
      opserve serve --app server:app
      opserve serve --model-repository models/

    Paddle Serving's flags are taken too, under their own spellings.
    """
    uvloop.run(launcher.serve(_load(config, model, name, flags)))


@main.command(cls=ModelsCommand)
@model_options
@click.option("--feed", type=json.loads, metavar="JSON", help="Run this request, and show what each step gives.")
@settings_options(ServerSettings, ModelSettings)
def check(config: Path | None, model: Sequence[Sequence[str]], name: tuple[str, ...], feed: Any, **flags: Any) -> None:
    """Load what `serve` would, send it a made-up request, and print each model or what is wrong with it.

    \b
    Examples:
      opserve check --model-repository models/
      opserve check --model builtin:example --feed '{"measurements": [5.1, 3.5, 1.4, 0.2]}'
    """
    uvloop.run(check_models(_load(config, model, name, flags), feed))


@main.command()
@config_option
@settings_options(ProxySettings)
def proxy(config: Path | None, **flags: Any) -> None:
    """Run the HTTP half alone, in front of servers started with --no-proxy.

    \b
    Example:
      opserve proxy --upstream 127.0.0.1:9293
    """
    uvloop.run(launcher.serve_proxy(load_proxy_settings(config, flags)))

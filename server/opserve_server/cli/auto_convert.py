"""Converts a Hugging Face repository that `serve` or `check` was given on its command line, if it has no ONNX file."""

from collections.abc import Collection
from dataclasses import replace

import click

from opserve_server.base.cache import cache_folder
from opserve_server.base.config.schema import Config
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import hub_location
from opserve_server.base.storage import graphs_among
from opserve_server.cli.convert import convert
from opserve_server.convert import hub
from opserve_server.convert.hugging_face import needs_pickle

# Changes when earlier exports can no longer be served.
_FORMAT = 1


def with_exports(config: Config, typed: Collection[str]) -> Config:
    """Only the `typed` sources: a configuration file or a caller must not make a server install the exporters."""
    exports = {source: _servable(source) for source in typed}
    models = (replace(model, source=exports.get(model.source or "", model.source)) for model in config.models)
    return replace(config, models=tuple(models))


def _servable(source: str) -> str:
    if not (remote := hub_location(source)) or remote.file:
        return source
    names: list[str] = []

    def config_only(files: Collection[str]) -> list[str]:
        names[:] = files
        return ["config.json"]

    try:
        commit = hub.download(remote, config_only, advice="").name
    except StartupError:
        # The model's load reports it, beside the other models' states.
        return source
    # Only `convert` reads a pickle, and the model's load prints that command.
    if graphs_among(names) or needs_pickle(names):
        return source
    folder = cache_folder() / f"exports-{_FORMAT}" / remote.repository / commit
    if not folder.is_dir():
        click.echo(f"{source} has no ONNX file, so opserve converts it, once, into {folder}")
        click.get_current_context().invoke(convert, source=source, out=folder)
    return str(folder)

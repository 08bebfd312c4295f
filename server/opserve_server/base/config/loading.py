"""Lays flags over variables over the file, and gives one Config."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opserve_protos.callers import read_api_key
from opserve_protos.limits import RESERVED_NAMES
from opserve_protos.wording import counted, listed, shown
from opserve_server.base.config.access import check_access, read_host_names, read_origins
from opserve_server.base.config.formats import Formats
from opserve_server.base.config.parsing import as_mapping, check_keys, fields_of, parse, parse_field
from opserve_server.base.config.schema import (
    FORMAT,
    Config,
    ModelConfig,
    ModelSettings,
    ProxySettings,
    ServerSettings,
    flag_name,
)
from opserve_server.base.config.yaml_file import read_yaml
from opserve_server.base.errors import StartupError, explaining
from opserve_server.base.locations import BUILTIN_DIR, anchored, default_name


def load_config(
    file: Path | None,
    sources: Sequence[str | Sequence[str]],
    names: Sequence[str],
    flags: Mapping[str, Any],
    app_formats: Formats = (),
) -> Config:
    """`sources` has the value or values of each --model, `names` those of --name, and `flags` the others by key.

    Only --app needs `app_formats`, and is refused without them.
    """
    own, overrides, app = _overrides(ServerSettings, flags), _overrides(ModelSettings, flags), flags.get("app")
    if file is None and not sources and not app and "model_repository" not in own:
        file = BUILTIN_DIR / "default.yaml"
    server, shared, models = _read_file(file) if file else ({}, {}, [])
    if app:
        asked, registered = _read_app(app, shared, overrides.get("tokenizer"), app_formats)
        server, models = asked | server, models + registered
    given = [
        ModelConfig(name=default_name(source), source=source, chain=tuple(chain), base_dir=Path.cwd(), **shared)
        for source, *chain in ([values] if isinstance(values, str) else values for values in sources)
    ]
    models = [*models, *_named(given, names)] if given else _named(models, names)
    settings = ServerSettings(**_only(ServerSettings, server) | own)
    if not models and not settings.model_repository:
        raise StartupError(f'{file}: there is nothing under "models"')
    if settings.load_model and settings.model_control_mode != "explicit":
        raise StartupError("--load-model needs --model-control-mode explicit; in the other modes every model loads")
    if settings.pin_model and not settings.memory_budget:
        raise StartupError("--pin-model needs --memory-budget; without one, every model stays loaded")
    check_access(settings)
    _check_names([model.name for model in models])
    models = [dataclasses.replace(model, **overrides) for model in models]
    for model in models:
        check_priorities(model, f"model {shown(model.name)}: ")
    return Config(settings, tuple(models), ModelSettings(**shared | overrides), overrides)


def load_proxy_settings(file: Path | None, flags: Mapping[str, Any]) -> ProxySettings:
    server = _read_file(file)[0] if file else {}
    settings = ProxySettings(**_only(ProxySettings, server) | _overrides(ProxySettings, flags))
    check_access(settings)
    return settings


def check_name(name: str) -> None:
    parts = name.split("/")
    if parts[0] in RESERVED_NAMES:
        raise StartupError(
            f"a model cannot be named {shown(name)}, since routes start with {listed(RESERVED_NAMES)}; "
            "give it another name"
        )
    if not name.isprintable() or {"", ".", ".."} & set(parts):
        raise StartupError(f"a model cannot be named {shown(name)}, which is not a path in a URL")


def check_priorities(model: ModelConfig, where: str = "") -> None:
    levels = [("default_priority_level", model.default_priority_level)]
    for key, level in levels + [("a queue policy's level", policy.level) for policy in model.queue_policies]:
        if level and level > model.priority_levels:
            raise StartupError(f"{where}{key} is {level}, but priority_levels is {model.priority_levels}")


def _read_file(file: Path) -> tuple[dict[str, Any], dict[str, Any], list[ModelConfig]]:
    """The settings under `server:`, those of them that are for every model, and the models."""
    base_dir = file.absolute().parent
    with explaining(f"{file}: "):
        document = as_mapping(read_yaml(file), "the file")
        # Checked first, since a later format may have other keys.
        if str(document.get("format", FORMAT)) not in (f"{FORMAT}", f"{FORMAT}.0"):
            raise StartupError(f"has format {shown(document['format'])}; this opserve reads format {FORMAT}")
        check_keys(document, ("format", "server", "models"), "")
        fields = fields_of(ServerSettings) | fields_of(ProxySettings) | fields_of(ModelSettings)
        section = as_mapping(document.get("server"), "server")
        check_keys(section, fields, "server")
        server = {
            key: _setting(fields[key], value, f"server.{key}", base_dir)
            for key, value in section.items()
            if value is not None
        }
        shared = _only(ModelSettings, server)
        models = [
            _read_model(name, entry, shared, base_dir)
            for name, entry in as_mapping(document.get("models"), "models").items()
        ]
    return server, shared, models


def _read_app(
    target: str, shared: Mapping[str, Any], tokenizer: str | None, formats: Formats
) -> tuple[dict[str, Any], list[ModelConfig]]:
    """Its settings for the server, and its models."""
    with explaining(f"{target}: "):
        if not (app := next(filter(None, (format.read_app(target, tokenizer) for format in formats)), None)):
            raise StartupError("no model format reads such an application")
        return app.server, [_read_model(name, entry, shared, Path.cwd()) for name, entry in app.models.items()]


def _read_model(name: str, entry: object, shared: Mapping[str, Any], base_dir: Path) -> ModelConfig:
    where = f"models.{name}"
    own = as_mapping(entry, where)
    inherited = {key: value for key, value in shared.items() if own.get(key) is None}
    model = parse(ModelConfig, own, where, name=name, base_dir=base_dir, repositories=())
    model = dataclasses.replace(model, **inherited)
    if model.source is None and not model.pipeline:
        raise StartupError(f'{where} needs a "source", or a "pipeline"')
    if model.chain and model.pipeline:
        raise StartupError(f'{where} has both a "chain" and a "pipeline"; give the pipeline an infer step for each')
    return model


def _overrides(schema: type, flags: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for key, field in fields_of(schema).items():
        variable = f"OPSERVE_{key.upper()}"
        # No child inherits a secret. An empty one is a mistake that would leave the server open.
        text = (os.environ.get(variable) or None) if field.repr else os.environ.pop(variable, None)
        if flags.get(key) not in (None, ()):
            settings[key] = _setting(field, flags[key], flag_name(key), Path.cwd())
        elif text is not None:
            settings[key] = _setting(field, text, variable, Path.cwd())
    return settings


def _setting(field: "dataclasses.Field[Any]", value: object, where: str, base_dir: Path) -> Any:
    if field.name == "api_key":
        # Other settings' messages show the value.
        with explaining(f"{where} ", catch=ValueError):
            return read_api_key(value)
    setting = parse_field(field, value, where)
    if field.name == "cors_origin":
        return read_origins(setting, where)
    if field.name == "allowed_host":
        return read_host_names(setting, where)
    if not field.metadata.get("path"):
        return setting
    if isinstance(setting, tuple):
        return tuple(dict.fromkeys(anchored(each, base_dir) for each in setting))
    return anchored(setting, base_dir)


def _only(schema: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in fields_of(schema)}


def _named(models: list[ModelConfig], names: Sequence[str]) -> list[ModelConfig]:
    if not names:
        return models
    if len(names) != len(models):
        raise StartupError(
            f"there are {counted(len(names), 'name')} for {counted(len(models), 'model')}; "
            "give one --name for each --model"
        )
    return [dataclasses.replace(model, name=name) for model, name in zip(models, names, strict=True)]


def _check_names(names: list[str]) -> None:
    for name in names:
        check_name(name)
        if names.count(name) > 1:
            raise StartupError(f"two models are named {shown(name)}; give each --model its own --name")

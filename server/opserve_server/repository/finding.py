"""Finds the models and versions that storage holds. It blocks, so it runs off the event loop."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from opserve_server.config.loading import check_name
from opserve_server.config.schema import Config, ModelConfig
from opserve_server.faults import StartupError
from opserve_server.locations import anchored, hub_location
from opserve_server.storage import graphs_in

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Found:
    """One model. With a `fault`, nothing is known about its versions, and those loaded should stay."""

    model: ModelConfig
    versions: dict[int, ModelConfig] = field(default_factory=dict)
    fault: str = ""


@dataclass(frozen=True)
class Listing:
    models: dict[str, Found]
    # Why the repository's models are unknown, or "".
    outage: str = ""
    # Whether that is because it could be read, and holds no model.
    empty: bool = False


def find_models(config: Config) -> Listing:
    configured = {model.name: _find_configured(model) for model in config.models}
    if not (repository := config.server.model_repository):
        return Listing(configured)
    try:
        folders = sorted(path for path in Path(repository).iterdir() if _may_be_model(path))
    except OSError as fault:
        return Listing(configured, f"cannot read the model repository {repository}: {fault.strerror}")
    stored = {folder.name: _find_stored(folder, config) for folder in folders}
    empty = not any(found.versions for found in stored.values())
    outage = f"the model repository {repository} has no NAME/VERSION folder" if empty else ""
    return Listing(
        configured | {name: found for name, found in stored.items() if name not in configured}, outage, empty
    )


def _may_be_model(path: Path) -> bool:
    return not path.name.startswith((".", "__")) and path.name != "lost+found" and not path.is_file()


def _find_configured(model: ModelConfig) -> Found:
    """A source that is a folder of numbered folders has versions. Any other is version 1."""
    try:
        if model.source and not hub_location(model.source):
            folder = Path(anchored(model.source, model.base_dir))
            if not folder.exists():
                return Found(model, fault=f"there is no model at {folder}")
            if folder.is_dir() and not graphs_in(folder):
                versions = _versions_in(folder, model)
                fault = f"{folder} has no .onnx file and no numbered versions; export the model to ONNX first"
                return Found(model, versions, "" if versions else fault)
    except (OSError, StartupError) as fault:
        return Found(model, fault=str(fault))
    return Found(model, {1: model})


def _find_stored(folder: Path, config: Config) -> Found:
    model = ModelConfig(name=folder.name, base_dir=folder, optional=True, **vars(config.shared))
    try:
        check_name(model.name)
        return Found(model, _versions_in(folder, model))
    except (OSError, StartupError) as fault:
        return Found(model, fault=str(fault))


def _versions_in(folder: Path, model: ModelConfig) -> dict[int, ModelConfig]:
    numbered = (path for path in folder.iterdir() if _VERSION.fullmatch(path.name) and not path.is_file())
    return {int(path.name): replace(model, source=str(path)) for path in numbered}

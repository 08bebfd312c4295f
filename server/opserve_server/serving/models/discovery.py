"""Finds the models and versions that storage holds. It blocks, so it runs off the event loop."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from opserve_protos.v1 import model_config_pb2
from opserve_protos.wording import listed
from opserve_server.base.config.loading import check_name
from opserve_server.base.config.schema import Config, ModelConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import anchored, hub_location
from opserve_server.base.storage import Stamp, graphs_in, stamp_of
from opserve_server.base.version_folders import advice_for, skipped_folders, version_folders
from opserve_server.compat.triton.format.files import CONFIG_FILE
from opserve_server.compat.triton.format.models import read_model


@dataclass(frozen=True)
class Found:
    """One model. With a `fault`, nothing is known about its versions, and those loaded should stay."""

    model: ModelConfig
    versions: dict[int, ModelConfig] = field(default_factory=dict)
    fault: str = ""
    # Whether the fault is in its config.pbtxt, and not in storage.
    refused: bool = False
    warning: str = ""
    # What its config.pbtxt says, and how that file looked just before it was read.
    stated: model_config_pb2.ModelConfig = field(default_factory=model_config_pb2.ModelConfig)
    stamps: dict[Path, Stamp] = field(default_factory=dict)
    # The folder of each version that has one.
    folders: dict[int, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Listing:
    models: dict[str, Found]
    # Why the repository's models are unknown, or "".
    outage: str = ""
    # Whether that is because it could be read, and holds no model.
    empty: bool = False


def find_models(config: Config) -> Listing:
    configured = {model.name: _find_configured(model, config) for model in config.models}
    if not (repository := config.server.model_repository):
        return Listing(configured)
    try:
        folders = sorted(path for path in Path(repository).iterdir() if _may_be_model(path))
    except OSError as fault:
        return Listing(configured, f"cannot read the model repository {repository}: {fault.strerror}")
    stored = {folder.name: _find_stored(folder, config) for folder in folders}
    empty = not any(found.versions or found.refused for found in stored.values())
    outage = f"the model repository {repository} has no NAME/VERSION folder" if empty else ""
    return Listing(
        configured | {name: found for name, found in stored.items() if name not in configured}, outage, empty
    )


def _may_be_model(path: Path) -> bool:
    return not path.name.startswith((".", "__")) and path.name != "lost+found" and not path.is_file()


def _find_configured(model: ModelConfig, config: Config) -> Found:
    """A source that is a folder of numbered folders has versions. Any other is version 1."""
    try:
        if model.source and not hub_location(model.source):
            folder = Path(anchored(model.source, model.base_dir))
            if not folder.exists():
                return Found(model, fault=f"there is no model at {folder}")
            if folder.is_dir() and not graphs_in(folder):
                # What our own file says of the tensors or the pipeline takes the place of a config.pbtxt.
                if (folder / CONFIG_FILE).exists() and not (model.pipeline or model.inputs or model.outputs):
                    return _read_folder(folder, model, config)
                folders = version_folders(folder)
                versions = {number: replace(model, source=str(path)) for number, path in folders.items()}
                advice = advice_for((file.name for file in folder.iterdir()), str(folder))
                fault = f"{folder} has no .onnx file and no numbered versions; {advice}"
                return Found(model, versions, "" if versions else fault, warning=_skipped(folder), folders=folders)
    except (OSError, StartupError) as fault:
        return Found(model, fault=str(fault))
    return Found(model, {1: model})


def _find_stored(folder: Path, config: Config) -> Found:
    model = ModelConfig(name=folder.name, base_dir=folder, optional=True, **vars(config.shared))
    try:
        check_name(model.name)
        return _read_folder(folder, model, config)
    except (OSError, StartupError) as fault:
        return Found(model, fault=str(fault))


def _read_folder(folder: Path, model: ModelConfig, config: Config) -> Found:
    """A folder of versions, which may have a config.pbtxt. Raises OSError."""
    stamps = {folder / CONFIG_FILE: stamp_of(folder / CONFIG_FILE)}
    try:
        folders = version_folders(folder)
        read = read_model(folder, model, config.overrides)
    except StartupError as fault:
        return Found(model, fault=str(fault), refused=True)
    ignored = f"these settings of its {CONFIG_FILE} have no effect: {', '.join(read.ignored)}" if read.ignored else ""
    warning = "; ".join(filter(None, (ignored, _skipped(folder))))
    return Found(read.model, read.versions, warning=warning, stated=read.stated, stamps=stamps, folders=folders)


def _skipped(folder: Path) -> str:
    names = skipped_folders(folder)
    return f"a version's folder is named by a whole number, so these are skipped: {listed(names)}" if names else ""

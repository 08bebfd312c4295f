"""Finds the models and versions that storage holds. It blocks, so it runs off the event loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opserve_protos.wording import listed
from opserve_server.base.config.formats import FolderConfig, Formats, advice_for
from opserve_server.base.config.loading import check_name
from opserve_server.base.config.schema import Config, ModelConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import anchored, hub_location
from opserve_server.base.storage import Stamp, graphs_in, only_folder, skipped_folders, stamp_of, version_folders
from opserve_server.serving.rollouts.label_file import label_file, read_labels
from opserve_server.serving.rollouts.labels import Labels


@dataclass(frozen=True)
class Found:
    """One model. With a `fault`, nothing is known about its versions, and those loaded should stay."""

    model: ModelConfig
    versions: dict[int, ModelConfig] = field(default_factory=dict)
    fault: str = ""
    # Whether the fault is in its configuration file, and not in storage.
    refused: bool = False
    warning: str = ""
    # Its format's own reading of that file, and how the file looked just before it was read.
    native_config: object = None
    stamps: dict[Path, Stamp] = field(default_factory=dict)
    # The folder of each version that has one.
    folders: dict[int, Path] = field(default_factory=dict)
    labels: Labels = field(default_factory=Labels)


@dataclass(frozen=True)
class Listing:
    models: dict[str, Found]
    # Why the repository's models are unknown, or "".
    outage: str = ""
    # Whether that is because it could be read, and holds no model.
    empty: bool = False


def find_models(config: Config, formats: Formats) -> Listing:
    configured = {model.name: _find_configured(model, config, formats) for model in config.models}
    if not (repositories := config.server.model_repository):
        return Listing(configured)
    folders: dict[str, list[Path]] = {}
    for repository in repositories:
        try:
            for folder in filter(_may_be_model, Path(repository).iterdir()):
                folders.setdefault(folder.name, []).append(folder)
        except OSError as fault:
            return Listing(configured, f"cannot read the model repository {repository}: {fault.strerror}")
    stored = {name: find_stored(folders[name], config, formats) for name in sorted(folders)}
    empty = not any(found.versions or found.refused for found in stored.values())
    outage = f"the model repository {' and '.join(repositories)} has no NAME/VERSION folder" if empty else ""
    return Listing(
        configured | {name: found for name, found in stored.items() if name not in configured}, outage, empty
    )


def with_labels(listing: Listing, state_dir: str | None) -> Listing:
    def labelled(found: Found) -> Found:
        try:
            return replace(found, labels=read_labels(label_file(found.model, state_dir)))
        except StartupError as fault:
            return Found(found.model, fault=str(fault), refused=True)

    return replace(listing, models={name: labelled(found) for name, found in listing.models.items()})


def _may_be_model(path: Path) -> bool:
    return not path.name.startswith((".", "__")) and path.name != "lost+found" and not path.is_file()


def _find_configured(model: ModelConfig, config: Config, formats: Formats) -> Found:
    """A source that is a folder of numbered folders has versions. Any other is version 1."""
    try:
        if not model.source or hub_location(model.source):
            return Found(model, {1: model})
        folder = Path(anchored(model.source, model.base_dir))
        if not folder.exists():
            return Found(model, fault=f"there is no model at {folder}")
        if not folder.is_dir() or graphs_in(folder, formats):
            return Found(model, {1: model})
        # What our own file says of the tensors or the pipeline takes the place of a format's.
        is_described = model.pipeline or model.inputs or model.outputs
        if not is_described and any(map(Path.exists, _config_files(folder, formats))):
            return _read_folder(folder, model, config, formats)
        folders = version_folders(folder)
        advice = advice_for([file.name for file in folder.iterdir()], str(folder), formats)
        fault = "" if folders else f"{folder} has no .onnx file and no numbered versions; {advice}"
        return Found(model, _plain_versions(model, folders), fault, warning=_skipped(folder, formats), folders=folders)
    except (OSError, StartupError) as failure:
        return Found(model, fault=str(failure))


def find_stored(folders: Sequence[Path], config: Config, formats: Formats) -> Found:
    """The model of a repository. `folders` are all that have its name."""
    folder, repositories = folders[0], tuple(map(Path, config.server.model_repository))
    model = ModelConfig(
        name=folder.name, base_dir=folder, optional=True, repositories=repositories, **vars(config.shared)
    )
    try:
        only_folder(folders)
    except StartupError as fault:
        return Found(model, fault=str(fault), refused=True)
    try:
        check_name(model.name)
        return _read_folder(folder, model, config, formats)
    except (OSError, StartupError) as fault:
        return Found(model, fault=str(fault))


def _read_folder(folder: Path, model: ModelConfig, config: Config, formats: Formats) -> Found:
    """A folder of versions, which may have a configuration file. Raises OSError."""
    stamps = {file: stamp_of(file, formats) for file in _config_files(folder, formats)}
    try:
        folders = version_folders(folder)
        readings = (format.read_folder(folder, model, config.overrides) for format in formats)
        read = next(filter(None, readings), None) or FolderConfig(model, _plain_versions(model, folders))
    except StartupError as fault:
        return Found(model, fault=str(fault), refused=True)
    warning = "; ".join(filter(None, (read.warning, _skipped(folder, formats))))
    return Found(read.model, read.versions, warning=warning, native_config=read.native, stamps=stamps, folders=folders)


def _config_files(folder: Path, formats: Formats) -> list[Path]:
    return [folder / format.config_file for format in formats if format.config_file]


def _plain_versions(model: ModelConfig, folders: dict[int, Path]) -> dict[int, ModelConfig]:
    return {number: replace(model, source=str(path)) for number, path in folders.items()}


def _skipped(folder: Path, formats: Formats) -> str:
    names = skipped_folders(folder, formats)
    return f"a version's folder is named by a whole number, so these are skipped: {listed(names)}" if names else ""

"""The interface behind which the core meets other systems' files. Its own form is an ONNX file and a ModelConfig."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from opserve_server.base.config.schema import ModelConfig, StepConfig, TensorConfig
from opserve_server.base.locations import HubLocation

# A graph's inputs or outputs, in order. A shape is None if even its rank is unknown.
Shapes: TypeAlias = Mapping[str, tuple[int, ...] | None]


@dataclass(frozen=True)
class FolderConfig:
    """What a folder of versions says about its model."""

    model: ModelConfig
    versions: dict[int, ModelConfig]
    warning: str = ""
    # The format's own reading of its file, for its dialect to show to callers.
    native: object = None


@dataclass(frozen=True)
class App:
    """What the program that --app names asks for, as a YAML file would have it."""

    models: dict[str, dict[str, Any]]
    server: dict[str, Any] = field(default_factory=dict)


class ModelFormat:
    """One system's way to store a model. A format overrides only what its system has.

    It is pickled to reach a worker, so its module may import neither the runtime nor the server's code.
    Its methods may block, and raise StartupError for a fault in the files, or OSError if storage fails.
    """

    # The file, beside a model's versions, that `read_folder` reads; and the folders there that are not versions.
    config_file = ""
    data_folders: tuple[str, ...] = ()
    # Files beside a graph that belong to it, and those that are touched to have it reloaded.
    side_files: tuple[str, ...] = ()
    reload_files: tuple[str, ...] = ()
    # The names of ops that `translate_steps` knows.
    op_names: tuple[str, ...] = ()
    # Ends the message for a tensor that is a scalar in the graph, and not in the configuration.
    scalar_advice = ""

    # The server calls these.

    def read_app(self, target: str, tokenizer: str | None) -> App | None:
        """None if the value of --app is not in this format's form."""
        return None

    def read_folder(self, folder: Path, defaults: ModelConfig, overrides: Mapping[str, Any]) -> FolderConfig | None:
        """The folder's own settings lie over `defaults`, and under `overrides`."""
        return None

    # The server and the worker call these.

    def programs_among(self, names: Collection[str]) -> list[str]:
        """Those of a folder's files that are models for `convert`."""
        return []

    def advice(self, names: Collection[str], location: str) -> str:
        """What to do about a location that has these files, and no model that opserve can run."""
        return ""

    # The worker calls these.

    def download(self, remote: HubLocation, choose: Callable[[Collection[str]], list[str]]) -> Path | None:
        """The local folder of a repository. `choose` gets its file names and gives patterns to download."""
        return None

    def program_at(self, path: Path) -> Path | None:
        """The model for `convert` that `path` is or holds."""
        return None

    def convert(self, program: Path, into: Path, on_read: Callable[[Path], None]) -> None:
        """Makes the folder `into`, with a model.onnx. It calls `on_read` before it reads each file."""
        raise NotImplementedError

    def tensor_settings(self, folder: Path, inputs: Shapes, outputs: Shapes) -> dict[str, dict[str, TensorConfig]]:
        """What the side files in a graph's folder say of each "input" and "output", by the graph's names."""
        return {}

    def translate_steps(self, steps: Sequence[StepConfig]) -> Sequence[StepConfig]:
        return steps


# Where several have an answer, the first one's counts.
Formats: TypeAlias = tuple[ModelFormat, ...]


def translated_steps(steps: Sequence[StepConfig], formats: Formats) -> list[StepConfig]:
    for format in formats:
        steps = format.translate_steps(steps)
    return list(steps)


def advice_for(names: Collection[str], location: str, formats: Formats) -> str:
    return next(filter(None, (format.advice(names, location) for format in formats)), "export the model to ONNX first")

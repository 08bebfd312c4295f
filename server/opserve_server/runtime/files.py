"""Finds the files that a location stands for, and gives a copy of them that cannot change."""

import contextlib
import functools
import glob
import posixpath
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from opserve_protos.wording import listed, shown
from opserve_server.base.config.formats import Formats, ModelFormat, advice_for
from opserve_server.base.config.schema import TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import HubLocation, anchored, hub_location, storage_url
from opserve_server.base.side_files import SETTINGS_FILES, TOKENIZER_FILES, tokenizer_in
from opserve_server.base.storage import GENAI_CONFIG, STEP_GRAPH, graphs_among, graphs_in
from opserve_server.runtime.graph import Graph, read_graph
from opserve_server.runtime.private_copy import PrivateCopy

# An encoder-decoder's graphs, as optimum names them. The one that takes each step stands for the model.
_ENCODER, _FIRST_STEP, _STEP = "encoder_model.onnx", "decoder_model.onnx", STEP_GRAPH
_USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True)
class LocalModel:
    onnx_file: Path
    # Where its tokenizer and settings lie.
    folder: Path
    # The folder that it was copied from.
    origin: Path
    formats: Formats = ()

    @property
    def graph(self) -> Graph:
        return read_graph(self.onnx_file)

    @functools.cached_property
    def stored_settings(self) -> dict[str, dict[str, TensorConfig]]:
        """What the files beside the graph say of each "input" and "output"."""
        graph = self.graph
        sides = graph.model.graph.input, graph.model.graph.output
        shapes = [{value.name: graph.shape(value.name) for value in side} for side in sides]
        return next(filter(None, (format.tensor_settings(graph.path.parent, *shapes) for format in self.formats)), {})

    @property
    def encoder_files(self) -> list[Path]:
        """If it is an encoder-decoder: its encoder, and the graph that turns the encoding into keys and values."""
        files = [self.onnx_file.with_name(name) for name in (_ENCODER, _FIRST_STEP)]
        return files if self.onnx_file.name == _STEP and all(file.is_file() for file in files) else []

    @property
    def generates(self) -> bool:
        return bool(self.encoder_files) or (self.folder / GENAI_CONFIG).is_file()


class Files:
    """One model's view of storage. Each location is looked up once."""

    def __init__(self, base_dir: Path, private: PrivateCopy) -> None:
        self._base_dir = base_dir
        self._private = private
        self._models: dict[str, LocalModel] = {}
        self.formats = private.formats
        theirs = [name for format in self.formats for name in format.side_files]
        self._side_files = (*TOKENIZER_FILES, *SETTINGS_FILES, GENAI_CONFIG, *theirs)

    def model(self, location: str) -> LocalModel:
        location = self._anchored(location)
        if location not in self._models:
            remote = hub_location(location)
            model = self._hub_model(remote) if remote else self._copied_model(Path(location))
            self._models[location] = replace(model, formats=self.formats)
        return self._models[location]

    def tokenizer(self, location: str) -> Path:
        location = self._anchored(location)
        if remote := hub_location(location):
            folder = self._download(remote, lambda _: [*self._side_files, remote.file or ""])
            path = folder / (remote.file or "")
        else:
            given = Path(location)
            if self._private.filling:
                self._take_side_files(given if given.is_dir() else given.parent)
                self._private.take(given)
            path = self._private.copy_of(given)
        found = tokenizer_in(path) if path.is_dir() else path
        if found is None or not found.is_file():
            raise StartupError(f"there is no tokenizer.json or vocab.txt at {location}")
        return found

    def file(self, location: str) -> Path:
        """Any other file on disk that an op reads."""
        path = Path(self._anchored(location))
        if self._private.filling:
            self._private.take(path)
        if not (copy := self._private.copy_of(path)).is_file():
            raise StartupError(f"there is no file at {path}")
        return copy

    def library(self, location: str) -> Path:
        """A shared library, whose code will run in this process."""
        return self.file(location)

    def watch(self, path: Path) -> None:
        """Have the model reload when a file changes that an op reads where it lies. Raises OSError."""
        if self._private.filling:
            self._private.watch(path)

    def _anchored(self, location: str) -> str:
        if url := storage_url(location):
            raise StartupError(
                f"the server downloads only what its own settings and ops name, and not {url}; "
                "put the file in the model's folder, and open it with setup.file(NAME)"
            )
        return anchored(location, self._base_dir)

    def _copied_model(self, path: Path) -> LocalModel:
        private = self._private
        copy, converted = private.copy_of(path), private.copy_of(Path(f"{path}.converted"))
        if private.filling:
            private.take(path)
            for format in self.formats:
                if program := format.program_at(path):
                    self._take_export(format, program, converted)
                    break
            else:
                self._take_onnx(self._disk_model(path))
        if converted.is_dir():
            folder = copy if copy.is_dir() else copy.parent
            return LocalModel(converted / "model.onnx", folder, private.original_of(folder))
        copied = self._disk_model(copy)
        return replace(copied, origin=private.original_of(copied.folder))

    def _take_onnx(self, original: LocalModel) -> None:
        private, beside = self._private, original.onnx_file.parent
        for name in (name for format in self.formats for name in format.reload_files):
            private.watch(beside / name)
        for file in (original.onnx_file, *original.encoder_files):
            private.take(file)
            for name in read_graph(private.copy_of(file)).weight_files():
                private.take(beside / name)
        self._take_side_files(original.folder)

    def _take_export(self, format: ModelFormat, program: Path, converted: Path) -> None:
        """The private copy gets the converted model, so a restarted worker needs no converter and no cache."""
        private, folder = self._private, program.parent
        for name in format.reload_files:
            private.watch(folder / name)
        private.copy_of(folder).mkdir(parents=True, exist_ok=True)
        # Its owner replaces the weights one by one, and then touches that file. Until then they are of two models.
        signalled = any((folder / name).exists() for name in format.reload_files)
        with private.watching_only_on_failure() if signalled else contextlib.nullcontext():
            format.convert(program, converted, private.watch)
        self._take_side_files(folder)
        for name in format.side_files:
            if (copy := private.copy_of(folder / name)).exists():
                (converted / name).write_bytes(copy.read_bytes())

    def _take_side_files(self, folder: Path) -> None:
        for name in self._side_files:
            for file in folder.glob(name) if "*" in name else [folder / name]:
                self._private.take(file)

    def _disk_model(self, path: Path) -> LocalModel:
        if path.is_dir():
            names = graphs_in(path, self.formats) or [file.name for file in path.iterdir()]
            path = path / self._choose_graph(names, str(path))
        if not path.is_file():
            raise StartupError(f"there is no model at {path}")
        return _beside(path)

    def _hub_model(self, remote: HubLocation) -> LocalModel:
        graphs: list[str] = []
        weights: list[str] = []

        def patterns(names: Collection[str]) -> list[str]:
            graph = remote.file or self._choose_graph(names, str(remote))
            if graph not in names:
                raise StartupError(f"{remote} has no {graph}; it has {listed(graphs_among(names))}")
            if missing := [name for name in weights if name not in names]:
                raise StartupError(f"{remote} has no {shown(missing[0])}, where {graph} keeps its weights")
            graphs[:] = graph, *_encoder_graphs(graph, names)
            folders = {PurePosixPath(glob.escape(graph)).parent, PurePosixPath()}
            side_files = (str(folder / name) for folder in folders for name in self._side_files)
            return [*map(glob.escape, (*graphs, *weights)), *side_files]

        root = self._download(remote, patterns)
        # Only a graph knows the names of its external weights.
        for graph in graphs:
            beside = posixpath.dirname(graph)
            weights += [
                posixpath.normpath(posixpath.join(beside, name)) for name in read_graph(root / graph).weight_files()
            ]
        return _beside((self._download(remote, patterns) if weights else root) / graphs[0])

    def _choose_graph(self, names: Collection[str], location: str) -> str:
        graphs = graphs_among(names)
        if usual := [name for name in _USUAL_GRAPHS if name in graphs]:
            return usual[0]
        if steps := [name for name in graphs if _encoder_graphs(name, graphs)]:
            return steps[0]
        if not graphs:
            raise StartupError(f"{location} has no .onnx file; {advice_for(names, location, self.formats)}")
        if len(graphs) > 1:
            raise StartupError(f"{location} has {listed(graphs)}; name one, as in {location}/{graphs[0]}")
        return graphs[0]

    def _download(self, remote: HubLocation, choose: Callable[[Collection[str]], list[str]]) -> Path:
        for format in self.formats:
            if folder := format.download(remote, choose):
                return folder
        raise StartupError(f"no model format can download {remote}")


def _beside(onnx_file: Path) -> LocalModel:
    folder = onnx_file.parent
    # Hugging Face repositories keep graphs in onnx/, and everything else above it.
    if folder.name == "onnx" and (tokenizer_in(folder.parent) or not tokenizer_in(folder)):
        folder = folder.parent
    return LocalModel(onnx_file, folder, folder)


def _encoder_graphs(graph: str, names: Collection[str]) -> list[str]:
    others = [str(PurePosixPath(graph).with_name(name)) for name in (_ENCODER, _FIRST_STEP)]
    return others if PurePosixPath(graph).name == _STEP and all(name in names for name in others) else []

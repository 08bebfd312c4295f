"""Looks at model storage, which may change, vanish or hang at any time."""

import asyncio
import concurrent.futures
import re
import stat
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

from opserve_server.base.config.formats import Formats
from opserve_server.base.errors import StartupError

_Result = TypeVar("_Result")
_VERSION = re.compile(r"0*[0-9]{1,18}")

# These mark a decoder's folder, and an encoder-decoder's.
GENAI_CONFIG, STEP_GRAPH = "genai_config.json", "decoder_with_past_model.onnx"

# Differs whenever what a model would read at a path does. None if there is nothing there.
Stamp: TypeAlias = tuple[int | str, ...] | None


def stamp_of(path: Path, formats: Formats) -> Stamp:
    """Raises OSError if the storage cannot say."""
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(found.st_mode):
        return tuple(graphs_in(path, formats))
    # Copying tools can preserve the size and the time of modification, but not ctime.
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def written_times(folder: Path) -> dict[Path, float]:
    """When each file under `folder` last changed. Raises OSError."""
    return {path: path.stat().st_ctime for path in folder.rglob("*") if path.is_file()}


def graphs_in(folder: Path, formats: Formats) -> list[str]:
    """The folder's ONNX files or, if it has none, its models in one of `formats`."""
    names = {str(file.relative_to(folder)) for glob in ("*", "onnx/*") for file in folder.glob(glob)}
    return graphs_among(names) or [name for format in formats for name in format.programs_among(names)]


def generates(source: Path) -> bool:
    """Whether a model's folder or file looks like an export that generates text."""
    folder = source if source.is_dir() else source.parent
    return (folder / GENAI_CONFIG).is_file() or source.name == STEP_GRAPH or (source / STEP_GRAPH).is_file()


def graphs_among(names: Iterable[str]) -> list[str]:
    # macOS leaves a hidden "._model.onnx" beside each file that it copies or zips.
    return sorted(name for name in names if name.lower().endswith(".onnx") and Path(name).name[0] != ".")


def model_folder(repositories: Iterable[Path], name: str) -> Path | None:
    """The folder of the model with this name. Raises OSError, or StartupError if several repositories have one."""
    folders = [folder for repository in repositories for folder in repository.iterdir() if folder.name == name]
    return only_folder([folder for folder in folders if folder.is_dir()])


def only_folder(folders: Sequence[Path]) -> Path | None:
    if len(folders) > 1:
        places = " and ".join(str(folder.parent) for folder in folders)
        raise StartupError(
            f"more than one repository has a model of this name ({places}); rename or remove all but one"
        )
    return folders[0] if folders else None


def version_folders(folder: Path) -> dict[int, Path]:
    """Raises OSError, or StartupError if two names are one number."""
    folders: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        is_version = _VERSION.fullmatch(path.name) and not path.is_file()
        if is_version and (other := folders.setdefault(int(path.name), path)) != path:
            raise StartupError(f"{other} and {path} are both version {int(path.name)}; remove one")
    return folders


def skipped_folders(folder: Path, formats: Formats) -> list[str]:
    """Those that may have been meant as versions. Raises OSError."""
    names = (path.name for path in folder.iterdir() if path.is_dir() and not _VERSION.fullmatch(path.name))
    data = {name for format in formats for name in format.data_folders}
    return sorted(name for name in names if not name.startswith((".", "__")) and name not in data)


async def off_loop(work: Callable[[], _Result]) -> _Result:
    """Like `asyncio.to_thread`, but storage that hangs cannot keep the server from exiting."""
    result: concurrent.futures.Future[_Result] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as failure:
            result.set_exception(failure)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)

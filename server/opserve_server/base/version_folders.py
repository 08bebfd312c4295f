"""How a model's versions lie in its folder."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from opserve_server.base.errors import StartupError

_VERSION = re.compile(r"0*[0-9]{1,18}")
# Triton keeps data of its own in these.
_NOT_VERSIONS = ("warmup", "initial_state", "configs")
_HUGGING_FACE_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin")


def version_folders(folder: Path) -> dict[int, Path]:
    """Raises OSError, or StartupError if two names are one number."""
    folders: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        is_version = _VERSION.fullmatch(path.name) and not path.is_file()
        if is_version and (other := folders.setdefault(int(path.name), path)) != path:
            raise StartupError(f"{other} and {path} are both version {int(path.name)}; remove one")
    return folders


def skipped_folders(folder: Path) -> list[str]:
    """Those that may have been meant as versions. Raises OSError."""
    names = (path.name for path in folder.iterdir() if path.is_dir() and not _VERSION.fullmatch(path.name))
    return sorted(name for name in names if not name.startswith((".", "__")) and name not in _NOT_VERSIONS)


def advice_for(names: Iterable[str], place: str) -> str:
    """What to do about a place that has these files, and no model that we can run."""
    if any(map(_HUGGING_FACE_WEIGHTS.fullmatch, names)):
        return f"export its Hugging Face weights with `opserve convert {shlex.quote(place)} OUT`, and serve OUT"
    return "export the model to ONNX first, or give a Paddle inference model (.pdmodel, .json or __model__)"

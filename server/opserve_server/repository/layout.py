"""How a model's versions lie in its folder."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_HUGGING_FACE_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin")


def version_folders(folder: Path) -> dict[int, Path]:
    """Raises OSError."""
    return {int(path.name): path for path in folder.iterdir() if _VERSION.fullmatch(path.name) and not path.is_file()}


def advice_for(names: Iterable[str], place: str) -> str:
    """What to do about a place that has these files, and no model that we can run."""
    if any(map(_HUGGING_FACE_WEIGHTS.fullmatch, names)):
        return f"export its Hugging Face weights with `opserve convert {shlex.quote(place)} OUT`, and serve OUT"
    return "export the model to ONNX first, or give a Paddle inference model (.pdmodel, .json or __model__)"

"""The names of a model's classes, from its files or from a step's options."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal
from opserve_server.base.errors import StartupError
from opserve_server.base.json_files import read_settings

_LABEL_FILES = ("label.txt", "labels.txt")


class LabelNames:
    """With no names, a class goes by its number."""

    def __init__(self, names: Sequence[str], origin: str) -> None:
        self.names, self._origin = list(names), origin
        self._array = np.array([*names, ""], object)

    def expect(self, classes: int, fault: type[Exception] = Internal) -> None:
        """`classes` is -1 where it is not known yet."""
        if self.names and classes not in (-1, len(self.names)):
            raise fault(f"{self._origin} has {len(self.names)} labels, but the model scores {classes} classes")

    def of(self, ids: Array) -> Array:
        """The id -1 is padding, and gives the empty string."""
        return self._array[ids] if self.names else np.where(ids < 0, "", ids.astype(str)).astype(object)


def find_labels(given: Sequence[str] | None, file: Path | None, folder: Path) -> LabelNames:
    if given and file:
        raise StartupError('it has both "labels" and "label_file"; keep one')
    if given:
        return LabelNames(given, '"labels"')
    # Before config.json, which often holds only placeholders such as LABEL_0.
    if file := file or next((folder / name for name in _LABEL_FILES if (folder / name).is_file()), None):
        return LabelNames(_read_lines(file), file.name)
    by_id = read_settings(folder / "config.json", {}).get("id2label") or {}
    if not isinstance(by_id, dict) or by_id.keys() != set(map(str, range(len(by_id)))):
        raise StartupError(f"id2label in {folder / 'config.json'} should name each class from 0 up, with no gaps")
    return LabelNames([str(by_id[str(number)]) for number in range(len(by_id))], "config.json")


def _read_lines(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as fault:
        raise StartupError(f"{file} is not UTF-8 text (at byte {fault.start})") from None
    names = [line.strip() for line in text.rstrip().split("\n")]
    for number, name in enumerate(names, 1):
        if not name or "\0" in name:
            cause = "is not UTF-8 text" if name else "is blank"
            raise StartupError(f"line {number} of {file} {cause}; expected one label on each line")
    return names

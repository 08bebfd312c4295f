"""How a model's versions lie in its folder."""

import re
from pathlib import Path

from opserve_server.base.config.formats import Formats
from opserve_server.base.errors import StartupError

_VERSION = re.compile(r"0*[0-9]{1,18}")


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

"""How a model's versions lie in its folder."""

import re
from pathlib import Path

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


def version_folders(folder: Path) -> dict[int, Path]:
    """Raises OSError."""
    return {int(path.name): path for path in folder.iterdir() if _VERSION.fullmatch(path.name) and not path.is_file()}

"""Reads the text and JSON files that lie beside a model."""

import json
from pathlib import Path
from typing import Any, TypeVar

from opserve_server.base.errors import StartupError

_Document = TypeVar("_Document", dict[str, Any], list[Any])


class Unsupported(StartupError):
    """A model's files are whole, but ask for something that we cannot do. The message names the field."""


def read_text(file: Path) -> str:
    """Raises StartupError, or OSError if storage fails."""
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as fault:
        raise StartupError(f"{file} is not UTF-8 text (at byte {fault.start}); save it as UTF-8") from None


def read_settings(file: Path, default: _Document) -> _Document:
    """The contents of `file`, which have the type of `default`; or `default` if there is no such file."""
    try:
        document = json.loads(file.read_bytes())
    except FileNotFoundError:
        return default
    except (OSError, ValueError) as fault:
        raise StartupError(f"cannot read {file}: {fault}") from None
    if not isinstance(document, type(default)):
        raise StartupError(f"{file} should hold a JSON {'object' if isinstance(default, dict) else 'list'}")
    return document

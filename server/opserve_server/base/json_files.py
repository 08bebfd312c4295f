"""Reads the JSON files that Hugging Face and sentence-transformers leave beside a model."""

import json
from pathlib import Path
from typing import Any, TypeVar

from opserve_server.base.errors import StartupError

_Document = TypeVar("_Document", dict[str, Any], list[Any])


class Unsupported(StartupError):
    """A model's files are whole, but ask for something that we cannot do. The message names the field."""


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

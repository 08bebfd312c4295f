"""Reads the names in Paddle Serving's serving_client_conf.prototxt."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from google.protobuf import text_format

from opserve_protos.paddle.model_files_pb2 import ServingConf

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_FILE_NAME = "serving_client_conf.prototxt"


def read_names(paths: Paths) -> tuple[list[str], list[str]]:
    """The inputs' and the outputs' names. Several paths are a chain of models. Raises OSError or ValueError."""
    configs = [_read(Path(path)) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not configs:
        raise ValueError(f"expected a {_FILE_NAME}, a folder with one, or a list of those")
    return [each.alias_name for each in configs[0].feed_var], [each.alias_name for each in configs[-1].fetch_var]


def _read(path: Path) -> ServingConf:
    file = path / _FILE_NAME if path.is_dir() else path
    try:
        config = text_format.Parse(file.read_text("utf-8-sig"), ServingConf(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError) as fault:
        raise ValueError(f"{file} is not a {_FILE_NAME}: {fault}") from None
    if not (config.feed_var and config.fetch_var and all(v.alias_name for v in (*config.feed_var, *config.fetch_var))):
        raise ValueError(f"{file} needs a feed_var and a fetch_var, each with an alias_name")
    return config

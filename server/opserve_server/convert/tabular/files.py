"""Tells a tabular model's file from others without loading it, and has a child process export it."""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import Literal

from opserve_protos.wording import listed
from opserve_server.base.table_schema import MATRIX, read_schema
from opserve_server.convert import progress

Library = Literal["pickle", "xgboost", "lightgbm"]
_PICKLE = re.compile(r".*\.(joblib|pkl|pickle|sav)(\.(gz|bz2|xz|lzma|z))?", re.IGNORECASE)
# XGBoost's JSON, and its binary form.
_XGBOOST = re.compile(rb'\s*\{\s*"learner"|\{L\0{7}\x07learner')
_LIGHTGBM = re.compile(rb"tree\r?\nversion=")


def library_of(file: Path) -> Library | None:
    if not file.is_file():
        return None
    with file.open("rb") as stream:
        head = stream.read(64)
    if _XGBOOST.match(head):
        return "xgboost"
    return "lightgbm" if _LIGHTGBM.match(head) else "pickle" if _PICKLE.fullmatch(file.name) else None


def convert_advice(file: Path) -> str:
    command = f"opserve convert {shlex.quote(str(file))} OUT"
    if library_of(file) == "pickle":
        return f"loading a pickle runs code, so if you trust it, run `{command} --trust-pickle`, and serve OUT"
    return f"run `{command}`, and serve OUT"


def export(file: Path, sample: Path | None, into: Path) -> Path:
    """Makes the folder `into`, and gives a file beside it with the original's answers. Raises StartupError."""
    answers = into.with_name("answers.npz")
    job = json.dumps({"file": file, "sample": sample, "out": into, "answers": answers}, default=str)
    with progress.stage(f"Exporting {file.name}"):
        progress.run([sys.executable, "-u", "-m", "opserve_server.convert.tabular.process", job], "the exporter failed")
    return answers


def notes(folder: Path, sample: Path | None) -> str:
    """What callers of the export send."""
    schema = read_schema(folder)
    names = [column.name for column in schema.columns if column.dtype != "ignored"]
    if not schema.named:
        return f'Its columns have no names, so callers send a list as "{MATRIX}"; --sample can name them.'
    altered = schema.library == "lightgbm" and not sample and "_" in "".join(names)
    advice = " LightGBM stores a space in a name as an underscore, and a record may have either." if altered else ""
    return f"Callers send {listed(names)}.{advice}"

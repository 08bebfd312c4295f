"""The file beside a converted tabular model that names its columns and classes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_settings

SCHEMA_FILE = "tabular.json"
FORMAT = 1
# The graph's one input, float64 of shape [rows, columns]. A missing value is NaN, and a string is its place among its
# column's categories, or UNSEEN.
MATRIX = "features"
UNSEEN = -1.0


@dataclass(frozen=True)
class ColumnSchema:
    name: str
    # The model does not read an "ignored" one.
    dtype: Literal["float64", "bool", "string", "ignored"]
    nullable: bool
    categories: tuple[str | float, ...] = ()
    # Whether its library answers for a value that is not among the categories.
    takes_unseen: bool = True


@dataclass(frozen=True, kw_only=True)
class TableSchema:
    format: int = FORMAT
    library: str
    columns: tuple[ColumnSchema, ...]
    # If false, callers send the matrix itself.
    named: bool = True
    # In the order of the probabilities.
    classes: tuple[str, ...] = ()


def read_schema(folder: Path) -> TableSchema:
    """Raises StartupError."""
    if not (stated := read_settings(folder / SCHEMA_FILE, {})):
        raise StartupError(f"the model has no {SCHEMA_FILE}, which `opserve convert` writes for a tabular model")
    if stated.get("format") != FORMAT:
        raise StartupError(
            f"{SCHEMA_FILE} has format {shown(stated.get('format'))}, and this opserve reads {FORMAT}; "
            "upgrade opserve, or convert the model again"
        )
    try:
        return msgspec.convert(stated, TableSchema)
    except msgspec.ValidationError as fault:
        raise StartupError(f"{SCHEMA_FILE} is damaged: {fault}; convert the model again") from None

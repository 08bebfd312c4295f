"""Writes each row's own cells beside its answer, as CSV that a spreadsheet opens without running any of it."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec
import orjson

from opserve_common.json_text import json_line
from opserve_protos.metadata import ModelMetadata
from opserve_protos.wording import listed
from opserve_server.cli.remote import CannotRun
from opserve_server.cli.rows.readers import Row

# With the full-width forms, which some spreadsheets take for the plain ones.
_FORMULA_START = r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]"
_FORMULA = re.compile(rf"[\t\r\n]|{_FORMULA_START}")
# A spreadsheet may split at any of these outside quotes, whichever the file uses.
_INNER_FORMULA = re.compile(rf"[,;\t]{_FORMULA_START}")
_NUMBER = re.compile(r"\s*[+-]?[\d.,][\d., ]*([eE][+-]?\d+)?")


class CsvWriter:
    """The first row that has cells decides the header and the separator, so those before it wait."""

    def __init__(self, model: ModelMetadata, fetch: Sequence[str], keep: Sequence[str], decimal: str | None) -> None:
        if model.undeclared_outputs and not fetch:
            raise CannotRun("the model does not declare all of its outputs; name those to write with --fetch")
        # An output that scores classes has a column for each.
        self._labels: dict[str, Sequence[str]] = {}
        for name in fetch or model.outputs:
            spec = model.outputs.get(name)
            self._labels[name] = spec.labels if spec and (spec.shape or ())[1:] == (len(spec.labels),) else ()
        self._keep, self._decimal, self._separator = keep, decimal, ","
        self._own: list[str] | None = None
        self._noted = False
        self._waiting: list[tuple[Row, dict[str, Any]]] = []

    def write(self, row: Row, answer: dict[str, Any]) -> None:
        self._waiting.append((row, answer))
        if row.cells or self._own is not None:
            self._flush()

    def close(self) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._waiting and self._own is None:
            self._write_header(self._waiting[-1][0])
        for row, answer in self._waiting:
            # Read back, so that arrays are lists of the same numbers as in JSON.
            plain = orjson.loads(json_line(answer.get("result", {})))
            results = [cell for name in self._labels for cell in self._result_cells(name, plain.get(name))]
            error = answer.get("error", {}).get("message")
            self._write_line([*self._own_cells(row), *results, "truncated_rows" in answer or None, error])
        self._waiting.clear()

    def _write_header(self, row: Row) -> None:
        self._own, self._separator = list(self._keep or (name for name, _ in row.cells)), row.separator
        # Semicolons come from the places whose spreadsheets read a point as setting thousands apart.
        self._decimal = self._decimal or ("," if row.separator == ";" else ".")
        names = [
            f"{name}.{label}" if labels else name for name, labels in self._labels.items() for label in labels or [""]
        ]
        names = [f"result.{name}" if name in self._own else name for name in (*names, "truncated", "error")]
        # Excel reads a file as UTF-8 only if it starts with this.
        click.echo("\N{BYTE ORDER MARK}".encode(), nl=False)
        self._write_line([*self._own, *names])

    def _own_cells(self, row: Row) -> list[Any]:
        if self._keep:
            return [orjson.loads(json_line(row.kept.get(name))) for name in self._keep]
        if [name for name, _ in row.cells] == self._own:
            return [cell for _, cell in row.cells]
        cells = dict(row.cells)
        own = [cells.pop(name, None) for name in self._own or ()]
        if cells and not self._noted:
            self._noted = True
            click.echo(f"Note: not written, since the first row has no such key: {listed(cells)}", err=True)
        return own

    def _result_cells(self, name: str, value: Any) -> list[Any]:
        while isinstance(value, list) and len(value) == 1:
            [value] = value
        if not (width := len(self._labels[name])) or not isinstance(value, list):
            return [value] * (width or 1)
        # A row that held several samples has a list in each cell.
        return [*map(list, zip(*value, strict=True))] if value and isinstance(value[0], list) else value

    def _write_line(self, values: Iterable[Any]) -> None:
        line, cells = io.StringIO(), list(map(self._text, values))
        quoting: Any = csv.QUOTE_ALL if any(map(_INNER_FORMULA.search, cells)) else csv.QUOTE_MINIMAL
        csv.writer(line, delimiter=self._separator, quoting=quoting).writerow(cells)
        click.echo(line.getvalue().encode(errors="replace"), nl=False)

    def _text(self, value: Any) -> str:
        if isinstance(value, str):
            return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
        if isinstance(value, float):
            return str(value).replace(".", self._decimal or ".")
        return "" if value is None else msgspec.json.encode(value).decode()

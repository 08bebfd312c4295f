"""A CSV file, as spreadsheets and programs write one: a header, then a sample in each row."""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import click

from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import counted, shown
from opserve_server.cli.remote import CannotRun
from opserve_server.cli.rows.cells import read_cell
from opserve_server.cli.rows.columns import Columns, Layout
from opserve_server.cli.rows.lines import FENCE, Line, Lines, Row, bad_row

_SEPARATORS = ",;\t|"
# How far down the header may be, below titles and notes.
_HEADER_WITHIN_LINES = 20
_TOTAL = re.compile(r"\s*(grand |sub)?totals?:?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    lines: list[Line]
    fault: str


def csv_rows(lines: Lines, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(lines.longest)
    rest = iter(lines)
    head = list(itertools.islice(rest, _HEADER_WITHIN_LINES))
    if not any(line.text.strip() for line in head):
        return
    start, separator = _find_header(head, columns)
    records = _records(itertools.chain(head[start:], rest), separator)
    header = next(records)
    names = [name.strip() for name in header.cells]
    try:
        layout = columns.layout(names)
    except InvalidArgument as error:
        raise CannotRun(f"in the header, on line {start + 1}: {header.fault or error.message}") from None
    if any(line.text.strip() for line in head[:start]):
        click.echo(f"Note: the header is line {start + 1}, and what is above it was passed over", err=True)
    columns.note_unused(layout)
    for record in records:
        first, cells = record.lines[0], record.cells
        if not record.fault and _is_filler(record, len(names)):
            continue
        if fault := record.fault or _misfit(cells, names, separator):
            yield bad_row(fault, first.number, record.lines[-1].end)
            continue
        if len(names) > 1 and _TOTAL.fullmatch(cells[0]):
            click.echo(f"Note: line {first.number} looks like a row of totals, and is sent like any other", err=True)
        feed = functools.partial(_feed, cells, names, layout, columns, separator)
        kept = {column: cells[place].strip() for column, place in layout.kept.items()}
        yield Row(feed, first.number, record.lines[-1].end, kept)


def _find_header(head: list[Line], columns: Columns) -> tuple[int, str]:
    """The first line that names the most of the wanted columns, and the separator that it does so with."""

    def merit(place: int, separator: str) -> tuple[int, bool, int, int]:
        cells = next(_records(head[place:], separator)).cells
        return columns.count_known(cells), any(map(str.strip, cells)), -place, len(cells)

    return max(itertools.product(range(len(head)), _SEPARATORS), key=lambda choice: merit(*choice))


def _records(lines: Iterable[Line], separator: str) -> Iterator[_Record]:
    """A quoted cell can span lines. One that is not closed fails its own line, and the others are read again."""
    rest = iter(lines)
    again: list[Line] = []
    while record := _next_record(itertools.chain(again, rest), separator):
        own, swallowed = (record.lines[:1], record.lines[1:]) if record.fault else (record.lines, [])
        fault = next((line.fault for line in own if line.fault), record.fault)
        yield _Record(record.cells, own, fault)
        # Only the last can start a cell that spans lines, since its quote would have ended this one.
        for line in swallowed[:-1]:
            yield from _records([line], separator)
        again = swallowed[-1:]


def _next_record(lines: Iterable[Line], separator: str) -> _Record | None:
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.text

    try:
        cells = next(csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True), None)
    except csv.Error as error:
        advice = "a cell that starts with a quote must end with one, and have those inside it doubled"
        return _Record([], taken, f"cannot read the row: {error}; {advice}")
    return None if cells is None else _Record(cells, taken, "")


def _is_filler(record: _Record, width: int) -> bool:
    text = record.lines[0].text
    # In a file of one column, two quotes are how an empty text is written.
    is_empty = not any(map(str.strip, record.cells)) and not (width == 1 and '"' in text)
    return is_empty or bool(FENCE.fullmatch(text))


def _misfit(cells: list[str], names: list[str], separator: str) -> str:
    width = max(place + 1 for place, name in enumerate(names) if name)
    if len(cells) >= width and not any(map(str.strip, cells[width:])):
        return ""
    hint = f"; put a cell that holds {shown(separator)} in quotes" if len(cells) > width else ""
    return f"the row has {counted(len(cells), 'cell')}, but the header has {width}{hint}"


def _feed(cells: list[str], names: list[str], layout: Layout, columns: Columns, separator: str) -> dict[str, Any]:
    feed = {}
    for name, places in layout.inputs.items():
        spec, alone = columns.model.inputs.get(name) or TensorSpec(name, "int64", None), len(places) == 1
        values = [
            read_cell(cells[place], names[place], spec, alone=alone, decimal=columns.decimal, separator=separator)
            for place in places
        ]
        feed[name] = values[0] if alone else values
    return feed

"""CSV and JSON Lines files, as people and programs write them. A bad row fails alone."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import click
import msgspec
import orjson

from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import counted, shown
from opserve_server.cli.remote import CannotRun
from opserve_server.cli.rows.cells import read_cells
from opserve_server.cli.rows.columns import Columns

# What is left around rows that were copied from Markdown.
_FENCE = re.compile(r"\s*```\w*\s*")
# How far down the header may be, below titles and notes.
_HEADER_WITHIN_LINES = 20
_OBJECTS = 'expected an object on each line, such as {"name": "value"}'
_QUOTES = "a cell that starts with a quote must end with one, and have those inside it doubled"


@dataclass
class Row:
    line: int
    feed: Any = None
    kept: dict[str, Any] = field(default_factory=dict)
    # Why it has no feed.
    fault: str = ""
    # All that the file has for it, each after its column's name.
    cells: list[tuple[str, Any]] = field(default_factory=list)
    separator: str = ","


def json_rows(lines: Iterable[str], columns: Columns) -> Iterator[Row]:
    filled = (
        pair for pair in enumerate(lines, 1) if not (re.match(r"\s*(//|$)", pair[1]) or _FENCE.fullmatch(pair[1]))
    )
    for index, (number, text) in enumerate(filled):
        if index == 0 and re.match(r"\s*\[\s*(\{|$)", text):
            raise CannotRun(f"the file is one JSON array; {_OBJECTS}, as jq -c '.[]' would write it")
        row = Row(number, fault=_encoding_fault(text))
        try:
            if not row.fault:
                record = msgspec.json.decode(text)
                row.cells = list(record.items()) if isinstance(record, dict) else []
                row.feed, row.kept = _read_object(record, columns)
        except (msgspec.DecodeError, RecursionError) as fault:
            bare = re.search(r"[:,\[]\s*(NaN|-?Infinity)\s*[,\]}]", text)
            hint = 'write "NaN" and "Infinity" in quotes' if bare else _OBJECTS
            row.fault = f"cannot read {shown(text.strip())}: {fault}; {hint}"
        except InvalidArgument as error:
            row.fault = error.message
        yield row


def _read_object(record: Any, columns: Columns) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(record, dict):
        raise InvalidArgument(f"the line is {shown(record)}; {_OBJECTS}")
    (inputs, kept), values = columns.indexes(list(record)), list(record.values())
    feed = {
        name: [values[at] for at in indexes] if indexes[1:] else values[indexes[0]] for name, indexes in inputs.items()
    }
    # As JSON already, since the writer of results cannot hold every value that the reader can.
    return feed, {column: orjson.Fragment(msgspec.json.encode(values[at])) for column, at in kept.items()}


def csv_rows(lines: Iterable[str], columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(columns.model.max_request_bytes)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return

    def merit(choice: tuple[int, str]) -> tuple[int, bool, int, int]:
        _, _, cells, _ = next(_records(head[choice[0] :], choice[1]))
        return columns.count_known(cells), any(map(str.strip, cells)), -choice[0], len(cells)

    # csv.Sniffer cannot pass over a title, and does not know which columns to look for.
    start, separator = max(itertools.product(range(len(head)), ",;\t|"), key=merit)
    records = _records(itertools.chain(head[start:], lines), separator, start + 1)
    _, _, header, fault = next(records)
    names = [name.strip() for name in header]
    try:
        inputs, kept = columns.indexes(names)
    except InvalidArgument as error:
        raise CannotRun(f"in the header, on line {start + 1}: {fault or error.message}") from None
    if "".join(head[:start]).strip():
        click.echo(f"Note: the header is line {start + 1}, and what is above it was passed over", err=True)
    width = max(index + 1 for index, name in enumerate(names) if name)
    all_nullable = all(columns.spec(name).nullable for name in inputs)
    for number, text, cells, fault in records:
        # Empty cells are a sample where all may be missing, or where two quotes spell the only column's empty text.
        is_sample = (all_nullable and len(cells) > 1) or (len(names) == 1 and '"' in text)
        if not fault and (_FENCE.fullmatch(text) or not (is_sample or "".join(cells).strip())):
            continue
        if not fault and (len(cells) < width or "".join(cells[width:]).strip()):
            hint = f"; put a cell that holds {shown(separator)} in quotes" if len(cells) > width else ""
            fault = f"the row has {counted(len(cells), 'cell')}, but the header has {width}{hint}"
        own = list(itertools.zip_longest(names[:width], cells[:width], fillvalue=""))
        row = Row(number, fault=fault, cells=own, separator=separator)
        if not fault:
            if len(names) > 1 and re.fullmatch(r"(grand |sub)?totals?:?", cells[0].strip().lower()):
                click.echo(f"Note: line {number} looks like a row of totals, and is sent like any other", err=True)
            row.kept = {column: cells[at].strip() for column, at in kept.items()}
            try:
                row.feed = {
                    name: read_cells(
                        [(names[at], cells[at]) for at in indexes], columns.spec(name), columns.decimal, separator
                    )
                    for name, indexes in inputs.items()
                }
            except InvalidArgument as error:
                row.fault = error.message
        yield row


def _records(lines: Iterable[str], separator: str, start: int = 1) -> Iterator[tuple[int, str, list[str], str]]:
    """Each record's line, text, cells and fault. If a quote is not closed, the next line starts a record."""
    rest = enumerate(lines, start)
    while first := next(rest, None):
        number, text = first
        rest, ahead = itertools.tee(rest)  # type: ignore[assignment]
        texts = itertools.chain([text], (line for _, line in ahead))
        reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            yield number, text, [], _encoding_fault(text) or f"cannot read the row: {error}; {_QUOTES}"
        else:
            text += "".join(line for _, line in itertools.islice(rest, reader.line_num - 1))
            yield number, text, cells, _encoding_fault(text)


def _encoding_fault(text: str) -> str:
    """The file is decoded with surrogates for the bytes that are not UTF-8."""
    return "the row is not UTF-8 text; save the file as UTF-8" if re.search("[\udc80-\udcff]", text) else ""


READERS = {"jsonl": json_rows, "csv": csv_rows}

"""A JSON Lines file: a sample on each line."""

import re
from collections.abc import Iterator

import msgspec
import orjson

from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import shown
from opserve_server.cli.remote import CannotRun
from opserve_server.cli.rows.columns import Columns
from opserve_server.cli.rows.lines import FENCE, Line, Lines, Row, bad_row

_EXPECTED = 'expected an object on each line, such as {"name": "value"}'
_BARE_NON_FINITE = r"[:,\[]\s*(NaN|-?Infinity)\s*[,\]}]"


def json_rows(lines: Lines, columns: Columns) -> Iterator[Row]:
    first = True
    for line in lines:
        if not line.fault and (re.match(r"\s*(//|$)", line.text) or FENCE.fullmatch(line.text)):
            continue
        if first and re.match(r"\s*\[\s*(\{|$)", line.text):
            raise CannotRun(f"the file is one JSON array; {_EXPECTED}, as jq -c '.[]' would write it")
        first = False
        try:
            yield _row(line, columns)
        except InvalidArgument as error:
            yield bad_row(error.message, line.number, line.end)


def _row(line: Line, columns: Columns) -> Row:
    if line.fault:
        raise InvalidArgument(line.fault)
    try:
        record = msgspec.json.decode(line.text)
    except (msgspec.DecodeError, RecursionError) as fault:
        hint = 'write "NaN" and "Infinity" in quotes' if re.search(_BARE_NON_FINITE, line.text) else _EXPECTED
        raise InvalidArgument(f"cannot read {shown(line.text.strip())}: {fault}; {hint}") from None
    if not isinstance(record, dict):
        raise InvalidArgument(f"the line is {shown(record)}; {_EXPECTED}")
    layout, values = columns.layout(tuple(record)), list(record.values())
    columns.note_unused(layout)
    feed = {
        name: values[places[0]] if len(places) == 1 else [values[place] for place in places]
        for name, places in layout.inputs.items()
    }
    # As JSON already, since the writer of results cannot hold every value that the reader can.
    kept = {column: orjson.Fragment(msgspec.json.encode(values[place])) for column, place in layout.kept.items()}
    return Row(lambda: feed, line.number, line.end, kept)

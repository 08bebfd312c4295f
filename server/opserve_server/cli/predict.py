"""The `opserve predict` command."""

import contextlib
import io
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import click
import msgspec

from opserve_client import InvalidArgument, Overloaded, Prediction, ServingError
from opserve_common.json_text import json_line, json_tensor
from opserve_protos.metadata import ModelMetadata
from opserve_protos.validation import check_fetch
from opserve_protos.wording import counted, shown
from opserve_server.cli.remote import QUICK_CALL_S, CannotRun, Remote, remote_options
from opserve_server.cli.rows.columns import Columns
from opserve_server.cli.rows.csv_writer import CsvWriter
from opserve_server.cli.rows.readers import READERS, Row

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
# Rows that are read ahead for each call in flight, so that one slow row does not hold up the rest at once.
_READ_AHEAD = 4
_OVERLOAD_PAUSES_S = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)

_Answer = dict[str, Any]


def _json(text: str, kind: Any = dict | list) -> Any:
    try:
        return msgspec.json.decode(os.fsencode(text), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as fault:
        raise click.BadParameter(f'{fault}; expected an object like {{"name": "value"}}') from None


@click.command()
@click.argument("model", required=False)
@click.option("--feed", type=_json, metavar="JSON", help="One request: a sample, or a list.")
@click.option("--file", type=click.File("rb"), metavar="FILE", help="A request for each row. - is standard input.")
@click.option("--fetch", multiple=True, metavar="NAME", help="An output to print. Repeat it.  [default: all]")
@click.option("--parameters", type=lambda text: _json(text, dict), metavar="JSON", help="Sent with each request.")
@click.option("--truncate", is_flag=True, help="Cut a text that is too long, and say so, instead of failing.")
@click.option("--version", metavar="N", help="The model's version.  [default: the server's choice]")
@click.option("--timeout-s", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="For each request.")
@click.option("--format", "kind", type=click.Choice(list(READERS)), help="The file's format.  [default: by its name]")
@click.option("--csv", "as_csv", is_flag=True, help="Write CSV, with the file's own columns beside the answers.")
@click.option("--input", "inputs", multiple=True, metavar="NAME=COLUMN,...", help="An input's columns. Repeat it.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="A column to copy into each result. Repeat it.")
@click.option("--decimal", type=click.Choice([".", ","]), help="A CSV file's decimal mark, where that is in doubt.")
@click.option(
    "--concurrency", type=click.IntRange(1, 256), metavar="N", default=16, show_default=True, help="Requests at once."
)
@remote_options
@click.pass_context
def predict(
    ctx: click.Context,
    /,
    model: str | None,
    feed: Any,
    file: BinaryIO | None,
    fetch: tuple[str, ...],
    parameters: dict[str, Any] | None,
    truncate: bool,
    version: str | None,
    timeout_s: float | None,
    kind: str | None,
    as_csv: bool,
    inputs: tuple[str, ...],
    keep: tuple[str, ...],
    decimal: str | None,
    concurrency: int,
    **flags: Any,
) -> None:
    """Call MODEL on a running server, once or for each row of a JSON Lines or CSV file.

    Prints a line of JSON for each request, in order: a result or an error. Exits with 0 if all succeeded, 1 if any
    failed, and 2 if it could not run. MODEL may be left out when the server has one.

    \b
    Examples:
      opserve predict example --feed '{"measurements": [5.1, 3.5, 1.4, 0.2]}'
      opserve predict bert --file texts.jsonl --fetch pooled_output > vectors.jsonl
      opserve predict bert --file reviews.csv --input words=review --keep id
      opserve predict whisper-tiny --file speech.mp3
      opserve predict churn --file customers.csv --csv > scored.csv
    """
    if (feed is None) == (file is None):
        raise click.UsageError("give either --feed or --file")
    if file is None and (kind or as_csv or inputs or keep or decimal):
        raise click.UsageError("--format, --csv, --input, --keep and --decimal are for a --file")
    if truncate:
        parameters = {**(parameters or {}), "truncate": True}
    # The client closes first, which ends the calls that the threads are waiting for.
    with ThreadPoolExecutor(concurrency) as threads, Remote(**flags).client(model, version) as client:
        metadata = client.metadata(timeout_s=QUICK_CALL_S)
        if not metadata.undeclared_outputs:
            check_fetch(fetch, metadata.outputs)
        call = partial(client.predict, fetch=fetch, parameters=parameters, timeout_s=timeout_s)
        if file and not kind and (name := _file_input(metadata, file.name)):
            if as_csv or inputs or keep or decimal:
                raise click.UsageError("--csv, --input, --keep and --decimal are for a file of rows")
            feed, file = {name: file.read()}, None
        if file is None:
            row = Row(0, feed)
            _write_json(row, answer := _answer(call, row))
            succeeded = "result" in answer
        else:
            if not (kind := kind or _FORMATS.get(Path(file.name).suffix.lower())):
                raise CannotRun(f"cannot tell the format of {shown(file.name)}; pass --format jsonl or --format csv")
            lines = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
            rows = READERS[kind](lines, Columns(metadata, inputs, keep, decimal))
            answers = _in_order(rows, lambda row: threads.submit(_answer, call, row), _READ_AHEAD * concurrency)
            if as_csv:
                with contextlib.closing(CsvWriter(metadata, fetch, keep, decimal)) as writer:
                    succeeded = _write_all(answers, file, writer.write)
            else:
                succeeded = _write_all(answers, file, _write_json)
    ctx.exit(0 if succeeded else 1)


def _file_input(model: ModelMetadata, name: str) -> str | None:
    """The input that takes this file whole, as a recording or an image, unless its name says that it holds rows."""
    inputs = [spec.name for spec in model.inputs.values() if spec.base64]
    return inputs[0] if len(inputs) == 1 and Path(name).suffix.lower() not in ("", ".txt", *_FORMATS) else None


def _patiently(call: Callable[[Any], Prediction], feed: Any) -> Prediction:
    """An overloaded server did not run the request, and our own other calls may be why."""
    for pause_s in _OVERLOAD_PAUSES_S:
        with contextlib.suppress(Overloaded):
            return call(feed)
        time.sleep(pause_s)
    return call(feed)


def _answer(call: Callable[[Any], Prediction], row: Row) -> _Answer:
    answer: _Answer = {"kept": row.kept} if row.kept else {}
    try:
        if row.fault:
            raise InvalidArgument(row.fault)
        outputs = _patiently(call, row.feed)
        answer["result"] = {name: json_tensor(name, array) for name, array in outputs.items()}
        return answer | ({"truncated_rows": list(outputs.truncated_rows)} if outputs.truncated_rows else {})
    except ServingError as error:
        fields = {"code": error.code, "message": error.message, "request_id": error.request_id, "line": row.line}
        return answer | {"error": {key: value for key, value in fields.items() if value}}


def _in_order(
    rows: Iterable[Row], start: Callable[[Row], Future[_Answer]], window: int
) -> Iterator[tuple[Row, _Answer]]:
    pending: deque[tuple[Row, Future[_Answer]]] = deque()
    for row in rows:
        pending.append((row, start(row)))
        while pending and (len(pending) >= window or pending[0][1].done()):
            first, answer = pending.popleft()
            yield first, answer.result()
    for row, answer in pending:
        yield row, answer.result()


def _write_json(row: Row, answer: _Answer) -> None:
    click.echo(json_line(answer), nl=False)


def _write_all(answers: Iterator[tuple[Row, _Answer]], file: BinaryIO, write: Callable[[Row, _Answer], None]) -> bool:
    """Whether every row succeeded."""
    count, cut, failed, first_fault = 0, 0, 0, ""
    size_bytes = os.fstat(file.fileno()).st_size if file.seekable() else 0
    with click.progressbar(
        answers,
        length=size_bytes or None,
        file=sys.stderr,
        # Results on the same screen would tear the bar.
        hidden=not sys.stderr.isatty() or sys.stdout.isatty(),
        item_show_func=lambda _: f"{counted(count, 'row')}, {failed} failed",
    ) as bar:
        for row, answer in answers:
            count += 1
            cut += "truncated_rows" in answer
            write(row, answer)
            if "error" in answer:
                failed += 1
                first_fault = first_fault or f"; the first, on line {row.line}: {answer['error']['message']}"
            bar.update(file.tell() - bar.pos if size_bytes else 1)
    if not count:
        raise CannotRun("the file has no rows")
    click.echo(f"{counted(count, 'row')}, {f'{cut} truncated, ' if cut else ''}{failed} failed{first_fault}", err=True)
    return not failed

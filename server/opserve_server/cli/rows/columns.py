"""Which of a file's columns make each of a model's inputs. A JSON object's keys count as columns."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import click

from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import ModelMetadata
from opserve_protos.sequences import OFFSETS
from opserve_protos.validation import what_it_takes
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.cli.remote import CannotRun


@dataclass(frozen=True)
class Layout:
    """Places among a row's values."""

    inputs: dict[str, list[int]]
    kept: dict[str, int]
    unused: list[str]


class Columns:
    """An input comes from the columns that the user named for it, or else from the one with its own name."""

    def __init__(self, model: ModelMetadata, inputs: Iterable[str], keep: Sequence[str], decimal: str | None) -> None:
        self.model, self.decimal, self._keep = model, decimal, keep
        self._named: dict[str, list[str]] = {}
        for flag in inputs:
            name, _, columns = flag.partition("=")
            if not columns:
                raise CannotRun(f"--input is {shown(flag)}; expected NAME=COLUMN, or NAME=COLUMN,COLUMN,...")
            if name not in model.inputs:
                raise CannotRun(f"--input names {shown(name)}{suggestion(name, model.inputs)}; {what_it_takes(model)}")
            self._named.setdefault(name, []).extend(columns.split(","))
        self._wanted = {_folded(name) for names in (model.inputs, keep, *self._named.values()) for name in names}
        self._noted = False

    def count_known(self, names: Iterable[str]) -> int:
        return len(self._wanted.intersection(map(_folded, names)))

    def layout(self, names: Sequence[str]) -> Layout:
        """Raises InvalidArgument."""
        inputs = {name: [_place(column, names) for column in columns] for name, columns in self._named.items()}
        taken = {place for places in inputs.values() for place in places}
        # A column that has an input's exact name is not also another's.
        taken |= {names.index(name) for name in self.model.inputs if name in names and name not in inputs}
        for name in [*self.model.inputs, *(name + OFFSETS for name in self.model.inputs)]:
            places = _places(name, names)
            if name not in inputs and places and (name in names or not taken.issuperset(places)):
                inputs[name] = [_place(name, names)]
        if lacking := _lacking(self.model, inputs):
            raise InvalidArgument(
                f"there is no column for {lacking}; found {listed(names)}, and {what_it_takes(self.model)}. "
                "--input NAME=COLUMN,... takes an input from other columns"
            )
        kept = {column: _place(column, names) for column in self._keep}
        used = {place for places in inputs.values() for place in places} | set(kept.values())
        return Layout(inputs, kept, [name for place, name in enumerate(names) if name.strip() and place not in used])

    def note_unused(self, layout: Layout) -> None:
        """One of them may be an optional input, misspelt."""
        if layout.unused and not self._noted:
            self._noted = True
            click.echo(f"Note: not sent, since the model has no such input: {listed(layout.unused)}", err=True)


def _lacking(model: ModelMetadata, found: Collection[str]) -> str:
    required = [name for name, spec in model.inputs.items() if not (spec.optional or spec.from_offsets)]
    if missing := [name for name in required if name not in found]:
        return listed(missing)
    return "" if found else "any input"


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def _places(column: str, names: Sequence[str]) -> list[int]:
    exact = [place for place, name in enumerate(names) if name == column]
    return exact or [place for place, name in enumerate(names) if _folded(name) == _folded(column)]


def _place(column: str, names: Sequence[str]) -> int:
    places = _places(column, names)
    if len(places) > 1:
        raise InvalidArgument(f"{len(places)} columns are named {shown(column)}")
    if not places:
        raise InvalidArgument(f"there is no column {shown(column)}{suggestion(column, names)}; found {listed(names)}")
    return places[0]

"""Which of a file's columns make each of a model's inputs. A JSON object's keys count as columns."""

import unicodedata
from collections.abc import Iterable, Sequence

import click

from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_protos.ragged import OFFSETS
from opserve_protos.validation import what_it_takes
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.cli.remote import CannotRun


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

    def spec(self, name: str) -> TensorSpec:
        """A name that the model does not list is an input's offsets."""
        return self.model.inputs.get(name) or TensorSpec(name, "int64", None)

    def indexes(self, names: Sequence[str]) -> tuple[dict[str, list[int]], dict[str, int]]:
        """Where among `names` each input is, and each column to keep. Raises InvalidArgument."""
        inputs = {name: [_index(column, names) for column in columns] for name, columns in self._named.items()}
        taken = {index for indexes in inputs.values() for index in indexes}
        # A column that has an input's exact name is not also another's.
        taken |= {names.index(name) for name in self.model.inputs if name in names and name not in inputs}
        for name in [*self.model.inputs, *(name + OFFSETS for name in self.model.inputs)]:
            indexes = _indexes(name, names)
            if name not in inputs and indexes and (name in names or not taken.issuperset(indexes)):
                inputs[name] = [_index(name, names)]
        required = [name for name, spec in self.model.inputs.items() if not (spec.optional or spec.from_offsets)]
        if (missing := [name for name in required if name not in inputs]) or not inputs:
            raise InvalidArgument(
                f"there is no column for {listed(missing) if missing else 'any input'}; found {listed(names)}, and "
                f"{what_it_takes(self.model)}. --input NAME=COLUMN,... takes an input from other columns"
            )
        kept = {column: _index(column, names) for column in self._keep}
        used = {index for indexes in inputs.values() for index in indexes} | set(kept.values())
        unused = [name for index, name in enumerate(names) if name.strip() and index not in used]
        # One of them may be an optional input, misspelt.
        if unused and not self._noted:
            self._noted = True
            click.echo(f"Note: not sent, since the model has no such input: {listed(unused)}", err=True)
        return inputs, kept


def _folded(name: str) -> str:
    """LightGBM stores a space in a column's name as an underscore."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _indexes(column: str, names: Sequence[str]) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [index for index, name in enumerate(names) if _folded(name) == _folded(column)]


def _index(column: str, names: Sequence[str]) -> int:
    indexes = _indexes(column, names)
    if len(indexes) > 1:
        raise InvalidArgument(f"{len(indexes)} columns are named {shown(column)}")
    if not indexes:
        raise InvalidArgument(f"there is no column {shown(column)}{suggestion(column, names)}; found {listed(names)}")
    return indexes[0]

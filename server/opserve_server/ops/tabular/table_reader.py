"""The `table_reader` op: a tabular model's matrix, from an input for each column."""

from collections.abc import Mapping

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.parsing import parse
from opserve_server.base.table_schema import MATRIX, SCHEMA_FILE, UNSEEN, ColumnSchema, read_schema
from opserve_server.ops.feeder import Feeder, FeederOptions
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Setup, Signature, Tensors


class TableReader(Feeder):
    """It refuses the missing values and the unseen categories that the model's own library would."""

    row_wise = True

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        return DefaultStep("preprocess") if (model.folder / SCHEMA_FILE).is_file() else None

    def __init__(self, setup: Setup) -> None:
        self._find_model(parse(FeederOptions, setup.options, ""), setup)
        schema = read_schema(self._folder)
        self._columns, self._named = schema.columns, schema.named
        # An empty string is missing, unless the model was trained with it as a category.
        self._codes = {
            place: {"": np.nan} | {category: code for code, category in enumerate(column.categories)}
            for place, column in enumerate(self._columns)
            if column.dtype == "string"
        }
        self._read = np.array([column.dtype != "ignored" for column in self._columns])
        self._required = self._read & [not column.nullable for column in self._columns]
        self._closed = [place for place, column in enumerate(self._columns) if not column.takes_unseen]

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        matrix = TensorSpec(MATRIX, "float64", (-1, len(self._columns)), nullable=not self._required.all(), column=True)
        return Signature([*map(_spec, self._columns)] if self._named else [matrix], [matrix])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        matrix = self._matrix(inputs) if self._named else inputs[MATRIX]
        missing = np.isnan(matrix)
        for row, place in np.argwhere((np.isinf(matrix) & self._read) | (missing & self._required)):
            found = "missing, and the model takes no missing values there" if missing[row, place] else "infinite"
            raise InvalidArgument(f"{self._cell(row, place)} is {found}")
        for place in self._closed:
            column, values = self._columns[place], matrix[:, place]
            known = values != UNSEEN if place in self._codes else np.isin(values, column.categories)
            for row in np.flatnonzero(~(known | missing[:, place])).tolist():
                value = inputs[column.name][row] if place in self._codes else values[row].item()
                categories = _labels(column)
                raise InvalidArgument(
                    f"{self._cell(row, place)} is {shown(value)}{suggestion(str(value), categories)}, "
                    f"which the model was not trained on; its categories are {listed(categories)}"
                )
        return {MATRIX: matrix}

    def _matrix(self, inputs: Tensors) -> Array:
        places = np.flatnonzero(self._read).tolist()
        matrix = np.zeros((len(inputs[self._columns[places[0]].name]), len(self._columns)))
        for place in places:
            values, codes = inputs[self._columns[place].name], self._codes.get(place)
            matrix[:, place] = [codes.get(value, UNSEEN) for value in values] if codes else values
        return matrix

    def _cell(self, row: int, place: int) -> str:
        return f"row {row} of column {shown(self._columns[place].name) if self._named else place}"


def _labels(column: ColumnSchema) -> tuple[str, ...]:
    return tuple(each if isinstance(each, str) else str(each).removesuffix(".0") for each in column.categories)


def _spec(column: ColumnSchema) -> TensorSpec:
    if column.dtype == "ignored":
        return TensorSpec(column.name, "string", (-1,), optional=True, nullable=True, column=True)
    labels = () if column.dtype == "bool" else _labels(column)
    return TensorSpec(column.name, column.dtype, (-1,), labels=labels, nullable=column.nullable, column=True)

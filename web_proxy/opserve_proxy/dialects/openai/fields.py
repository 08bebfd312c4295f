"""Reads the keys of a body, and refuses by name any that nothing reads."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from opserve_protos import limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.values import to_array
from opserve_protos.wording import listed, shown, suggestion
from opserve_proxy.dialects.openai.errors import BadParameter, UnsupportedParameter

# Keys that we do not support, each with the values at which it asks for nothing. With `...`, that is any value.
NoOps = Mapping[str, Sequence[Any]]
_LONGEST_NAME = 1024


class Fields:
    """An object in a request, at `place`. A null is a key left out."""

    def __init__(self, document: Any, place: str = "") -> None:
        if not isinstance(document, dict):
            raise BadParameter(place, f"{place} is {shown(document)}; expected an object")
        if len(document) > limits.MAX_NAMES:
            raise InvalidArgument(f"{place or 'the body'} has {len(document)} keys; the limit is {limits.MAX_NAMES}")
        self._document = document
        self._prefix = f"{place}." if place else ""
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._document.get(key)
        return default if value is None else value

    def refuse(self, key: str, expected: str) -> NoReturn:
        value = self._document.get(key)
        found = "missing" if value is None else "empty" if value == [] else shown(value)
        raise BadParameter(self._prefix + key, f"{self._prefix}{key} is {found}; expected {expected}")

    def switch(self, key: str) -> bool:
        value = self.get(key, False)
        return value if isinstance(value, bool) else self.refuse(key, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        return value if isinstance(value, str) else self.refuse(key, "a text")

    def model(self) -> str:
        """With no name, the server takes its only model."""
        if not isinstance(name := self.get("model", ""), str) or len(name) > _LONGEST_NAME:
            self.refuse("model", "the name of a model, as GET /v1/models lists them")
        return name

    def object(self, key: str) -> "Fields":
        return Fields(self.get(key), self._prefix + key)

    def objects(self, key: str) -> "list[Fields]":
        if not isinstance(items := self.get(key, []), list) or len(items) > limits.MAX_NAMES:
            self.refuse(key, f"a list of up to {limits.MAX_NAMES} objects")
        return [Fields(item, f"{self._prefix}{key}[{index}]") for index, item in enumerate(items)]

    def schema(self, key: str, default: dict[str, Any] | None = None) -> dict[str, Any]:
        value = self.get(key, default)
        return value if isinstance(value, dict) else self.refuse(key, 'a JSON schema, such as {"type": "object"}')

    def number(self, key: str, low: float, high: float) -> float | None:
        if (value := self.get(key)) is None:
            return None
        if type(value) not in (int, float) or not low <= value <= high:
            self.refuse(key, f"a number from {low} to {high}")
        return float(value)

    def integer(self, key: str, low: int, high: int) -> int | None:
        if (value := self.get(key)) is None:
            return None
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            self.refuse(key, f"a whole number from {low} to {high}")
        return int(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        return value if isinstance(value, str) and value in choices else self.refuse(key, f"one of {listed(choices)}")

    def rows(self, key: str, most: int) -> list[str] | list[Array]:
        """Texts, or rows of token ids. One of either may come bare."""
        value = self.get(key)
        bare = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
        rows = [value] if bare else value
        if not isinstance(rows, list) or not rows or set(map(type, rows)) not in ({str}, {list}):
            self.refuse(key, "a text, a list of texts, a list of token ids, or a list of such lists")
        if len(rows) > most:
            raise BadParameter(key, f"{key} has {len(rows)} rows; the limit is {most}")
        if isinstance(rows[0], str):
            return rows
        return [_token_ids(row, key if bare else f"{key}[{index}]") for index, row in enumerate(rows)]

    def finish(self, no_ops: NoOps) -> None:
        """Call it once all the keys that we support have been read."""
        for key, value in self._document.items():
            idle = no_ops.get(key, ())
            if key in self._read or value is None or ... in idle or value in idle:
                continue
            name = self._prefix + key
            if key not in no_ops:
                hint = suggestion(key, self._read)
            else:
                hint = f", except as {' or '.join(map(json.dumps, idle))}" if idle else ""
            raise UnsupportedParameter(name, f"opserve does not support the parameter {shown(name)}{hint}")


def _token_ids(row: list[Any], place: str) -> Array:
    try:
        ids = to_array(row, TensorSpec(place, "int64", (-1,)), place)
    except InvalidArgument as error:
        raise BadParameter(place, error.message) from None
    if ids.ndim > 1 or not ids.size:
        raise BadParameter(place, f"{place} has shape {list(ids.shape)}; expected a list of one or more token ids")
    return ids

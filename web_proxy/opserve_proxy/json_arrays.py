"""Reads a JSON object's large arrays of numbers straight into NumPy, with no Python object for each.

It takes only what it is sure of. Anything else, faults included, is left to the ordinary parser.
"""

import math
import threading
from collections.abc import Collection
from typing import Any

import numpy as np
import simdjson

from opserve_protos import limits
from opserve_protos.values import EXACT_FLOATS

# An object at a time is slower than the ordinary parser, so a document of many is left to that.
_MAX_CONTAINERS = 4096
# A parser keeps memory for the largest document that it has read.
_KEPT_PARSER_BYTES = 4 * 2**20


class _Parsers(threading.local):
    def __init__(self) -> None:
        self.kept = simdjson.Parser()


_parsers = _Parsers()


class _Unsure(Exception):
    pass


def parse_with_arrays(body: bytes, keys: Collection[str]) -> dict[str, Any] | None:
    """The object in `body`, with arrays for the rectangular lists of numbers under its `keys`; or None."""
    reader = _Reader()
    try:
        root = (_parsers.kept if len(body) <= _KEPT_PARSER_BYTES else simdjson.Parser()).parse(body)
        if not isinstance(root, simdjson.Object):
            return None
        document = {key: reader.read(root[key], arrays=key in keys) for key in reader.keys(root)}
        # Those keys hold tensors by name, so this is a mistake, which the ordinary path words best.
        if any(isinstance(value, np.ndarray) for value in document.values()):
            return None
    except (_Unsure, ValueError, RuntimeError):
        return None
    # simdjson flattens whatever nesting it meets, so make sure that there is none that we did not see.
    return document if reader.lists == np.count_nonzero(np.frombuffer(body, np.uint8) == ord("[")) else None


class _Reader:
    def __init__(self) -> None:
        self.lists = 0
        self._containers = 0

    def keys(self, node: Any) -> list[str]:
        keys = list(node.keys())
        if len(set(keys)) < len(keys) or len(keys) > limits.MAX_NAMES or "\0" in "".join(keys):
            raise _Unsure
        return keys

    def read(self, node: Any, *, arrays: bool) -> Any:
        if not isinstance(node, simdjson.Object | simdjson.Array):
            return node
        self._containers += 1
        if self._containers > _MAX_CONTAINERS:
            raise _Unsure
        if isinstance(node, simdjson.Object):
            return {key: self.read(node[key], arrays=arrays) for key in self.keys(node)}
        shape = []
        first: Any = node
        while isinstance(first, simdjson.Array) and len(first):
            shape.append(len(first))
            first = first[0]
        if arrays and type(first) in (int, float) and len(shape) <= limits.MAX_NESTING:
            return self._numbers(node, shape, type(first))
        self.lists += 1
        return [self.read(item, arrays=arrays) for item in node]

    def _numbers(self, node: Any, shape: list[int], kind: type) -> Any:
        self._check_shape(node, shape)
        for code, dtype in (("i", np.int64), ("d", np.float64))[kind is float :]:
            try:
                array = np.frombuffer(node.as_buffer(of_type=code), dtype)
            except (TypeError, ValueError):
                continue
            # A large integer among floats would have lost its last digits.
            if array.size == math.prod(shape) and (code == "i" or max(array.max(), -array.min()) < EXACT_FLOATS):
                return array.reshape(shape)
        raise _Unsure

    def _check_shape(self, node: Any, shape: list[int]) -> None:
        if not isinstance(node, simdjson.Array) or len(node) != shape[0]:
            raise _Unsure
        self.lists += 1
        if inner := shape[1:]:
            for item in node:
                self._check_shape(item, inner)

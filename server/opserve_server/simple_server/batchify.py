"""The helpers of paddlenlp.data with which a model handler turns its samples into arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_protos.dtypes import Array


@dataclass
class Stack:
    axis: int = 0
    dtype: Any = None

    def __call__(self, data: Sequence[Any]) -> Array:
        return np.asarray(np.stack(data, self.axis), self.dtype)


@dataclass
class Pad:
    """Stacks samples, each padded along `axis` to the longest. With `ret_length`, also gives their lengths."""

    pad_val: Any = 0
    axis: int = 0
    ret_length: Any = None
    dtype: Any = None
    pad_right: bool = True

    def __call__(self, data: Sequence[Any]) -> Array | tuple[Array, Array]:
        if not np.ndim(data[0]):
            return np.asarray(data, self.dtype or np.int64)
        rows = [np.asarray(sample, self.dtype) for sample in data]
        lengths = np.array([row.shape[self.axis] for row in rows], np.int32)
        widths = np.zeros((len(rows), rows[0].ndim, 2), int)
        widths[:, self.axis, int(self.pad_right)] = lengths.max() - lengths
        batch = np.stack([np.pad(*each, constant_values=self.pad_val) for each in zip(rows, widths, strict=True)])
        return (batch, lengths) if self.ret_length else batch


class Dict:
    """Gives each field of the samples to its own function."""

    def __init__(self, fn: Mapping[Any, Callable[..., Any]]) -> None:
        self._functions = fn

    def __call__(self, data: Sequence[Any]) -> tuple[Any, ...]:
        results = (function([sample[key] for sample in data]) for key, function in self._functions.items())
        return tuple(part for result in results for part in (result if isinstance(result, tuple | list) else [result]))


class Tuple(Dict):
    """The same, for samples whose fields go by position."""

    def __init__(self, fn: Any, *more: Callable[..., Any]) -> None:
        super().__init__(dict(enumerate(fn if isinstance(fn, tuple | list) else (fn, *more))))

"""Triton's classification extension: an output's best classes, in place of its scores."""

import math

import numpy as np

from opserve_protos import dtypes, limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import shown


def best_classes(scores: Array, spec: TensorSpec, most: int) -> Array:
    """Strings of the form SCORE:INDEX[:LABEL], best first, for each row. Equal scores keep their order."""
    is_float = dtypes.is_float(spec.dtype)
    if not is_float and not dtypes.is_integer(spec.dtype):
        raise InvalidArgument(f"output {shown(spec.name)} is {spec.dtype}; classification needs numbers")
    leading = scores.shape[:1] if spec.batch_axis else ()
    rows = scores.reshape(math.prod(leading), math.prod(scores.shape[len(leading) :]))
    rows = rows.astype(np.float64) if is_float else rows
    most = min(most, rows.shape[1])
    if len(rows) * most > limits.MAX_STRINGS:
        raise InvalidArgument(
            f"classification of {shown(spec.name)} would give {len(rows) * most} strings; "
            f"the limit is {limits.MAX_STRINGS}"
        )
    # Negation would wrap an integer around.
    order = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[:, :most]
    best = zip(np.take_along_axis(rows, order, 1).ravel().tolist(), order.ravel().tolist(), strict=True)
    texts = [f"{score:{'f' if is_float else 'd'}}:{index}{_label(spec, index)}" for score, index in best]
    return np.array(texts, object).reshape(*leading, most)


def _label(spec: TensorSpec, index: int) -> str:
    return f":{spec.labels[index]}" if index < len(spec.labels) and spec.labels[index] else ""

"""Runs any number of independent rows through a model that takes only so many at a time."""

from collections.abc import Collection, Mapping

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import shown
from opserve_server.batching.rows import Run


def run_in_chunks(
    run: Run, inputs: Mapping[str, Array], batched: Collection[str], per_row: Collection[str], size: int
) -> dict[str, Array]:
    """Each run gets exactly `size` rows of the inputs in `batched`; the last is filled with its last row."""
    rows = next(len(array) for name, array in inputs.items() if name in batched)
    if rows == size:
        return run(inputs)
    if not rows:
        raise InvalidArgument("the request has no rows; the model needs at least one")
    results = []
    for start in range(0, rows, size):
        picked = np.minimum(np.arange(start, start + size), rows - 1)
        results.append(run({name: array[picked] if name in batched else array for name, array in inputs.items()}))
    outputs = results[0]
    for name in outputs.keys() & per_row:
        pieces = [result[name] for result in results]
        if len({piece.shape for piece in pieces}) > 1:
            raise InvalidArgument(f"output {shown(name)} has another shape for each row; send one row per request")
        outputs[name] = np.concatenate(pieces)[:rows]
    return outputs

"""Finds out whether a model treats each row by itself, from its graph and from a probe."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import shown
from opserve_server.runtime.batching.batch_axis import RowsMayMix, batch_axes
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.ports import Port
from opserve_server.runtime.sample_inputs import made_up_inputs

Run = Callable[[Mapping[str, Array]], dict[str, Array]]

_PROBED_ROWS = 3
_TOLERANCE = 1e-5


@dataclass(frozen=True)
class RowBehaviour:
    independent: bool
    why: str
    # If rows are independent, the outputs with an entry for each. The others do not depend on the rows.
    per_row: frozenset[str] = frozenset()


def fixed_rows(specs: Mapping[str, TensorSpec]) -> int:
    """How many rows the model insists on in a run, or 0."""
    return max([0, *(spec.shape[0] for spec in specs.values() if spec.batch_axis and spec.shape)])


def study_rows(graph: Graph, specs: Mapping[str, TensorSpec], run: Run) -> RowBehaviour:
    """`specs` and `run` use the graph's names."""
    batched = [name for name, spec in specs.items() if spec.batch_axis]
    if not batched:
        return RowBehaviour(False, "no input has a batch axis")
    try:
        per_row = _probe(specs, run, graph, batch_axes(graph, batched))
    except RowsMayMix as mixing:
        return RowBehaviour(False, str(mixing))
    except ServingError as error:
        return RowBehaviour(False, f"a probe with made-up input failed: {error}")
    return RowBehaviour(True, "the graph and a probe show that rows are independent", per_row)


def unrelated_first_axes(ports: Sequence[Port], specs: Mapping[str, TensorSpec], run: Run) -> list[str]:
    """The inputs whose first axis has its own name and can have its own size, as with queries and documents."""
    names = {
        port.spec.name: port.axis_names[0] for port in ports if port.axis_names and specs[port.spec.name].batch_axis
    }
    others = [name for name, axis in names.items() if axis != next(iter(names.values()))]
    try:
        if others:
            run(made_up_inputs(specs, 2) | made_up_inputs({name: specs[name] for name in others}, 3))
    except ServingError:
        return []
    return others


def same_answer(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype.kind in "Obiu":
        return bool(np.array_equal(first, second))
    first, second = first.astype(np.float64), second.astype(np.float64)
    scale = np.abs(first[np.isfinite(first)]).max(initial=1)
    return bool(np.allclose(first, second, rtol=0, atol=_TOLERANCE * scale, equal_nan=True))


def _probe(specs: Mapping[str, TensorSpec], run: Run, graph: Graph, from_rows: Collection[str]) -> frozenset[str]:
    """Run rows together and then apart. A model with a fixed batch size gets copies of the one row."""
    fixed = fixed_rows(specs)
    rows, copies = fixed or _PROBED_ROWS, fixed or 1
    inputs = made_up_inputs(specs, rows)
    together = run(inputs)
    per_row = set()
    for row in sorted({0, rows // 2, rows - 1}):
        picked = [row] * copies
        alone = run({name: array[picked] if specs[name].batch_axis else array for name, array in inputs.items()})
        for name, array in together.items():
            # With a fixed batch size, only the graph shows that an output takes its length from the batch.
            sized_by_batch = fixed and graph.follows_inputs(name) and array.shape[:1] == (rows,)
            if name not in from_rows and not sized_by_batch and same_answer(array, alone[name]):
                continue
            if array.shape[:1] != (rows,):
                raise RowsMayMix(f"output {shown(name)} has no batch axis, yet depends on the rows")
            if not same_answer(array[picked], alone[name]):
                raise RowsMayMix(f"in a probe, output {shown(name)} changed with a row's neighbours")
            per_row.add(name)
    return frozenset(per_row)

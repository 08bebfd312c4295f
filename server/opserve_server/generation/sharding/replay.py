"""Runs a rank's stages over arrays that were bound beforehand, so that each stage is one call into the runtime."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opserve_protos.dtypes import Array
from opserve_server.generation.sharding.stage_sessions import StageSession
from opserve_server.runtime.failures import own_faults

Form: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]


class Replay:
    """For `count` slots from `first`, and values of these `forms`, which an earlier run has shown. Only for a CPU."""

    def __init__(
        self, sessions: Sequence[StageSession], forms: Mapping[str, Form], sums: Collection[str], first: int, count: int
    ) -> None:
        made = {name for session in sessions for name in session.stage.gives}
        self._arrays = arrays = {name: np.empty(*form) for name, form in forms.items() if name not in made}
        self._calls: list[tuple[Callable[[], None], list[Array]]] = []
        # A few arrays serve all the layers, and stay in the processor's cache.
        free: dict[Form, list[Array]] = defaultdict(list)
        for session in sessions:
            stage = session.stage
            for name in stage.gives:
                arrays[name] = free[forms[name]].pop() if free[forms[name]] else np.empty(*forms[name])
            terms = [arrays[name] for name in stage.gives if name in sums]
            self._calls.append((session.bound_to(arrays, first, count), terms))
            for name in stage.spent:
                free[forms[name]].append(arrays[name])

    def run(self, values: Mapping[str, Array], add_up: Callable[[Array], None]) -> dict[str, Array]:
        """Of the values that it gives, those that no stage has spent hold until the next run."""
        for name, value in values.items():
            self._arrays[name][...] = value
        with own_faults():
            for run_stage, terms in self._calls:
                run_stage()
                for term in terms:
                    add_up(term)
        return self._arrays

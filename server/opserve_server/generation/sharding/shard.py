"""One rank's share of a decoder's layers, and of their cache."""

from collections.abc import Callable, Hashable

import numpy as np
import onnxruntime as ort

from opserve_common.heap import give_back
from opserve_protos.dtypes import Array
from opserve_server.base import memory
from opserve_server.base.errors import explaining
from opserve_server.generation.half_attention import cache_dtype
from opserve_server.generation.kv_cache import Cache
from opserve_server.generation.sharding.layout import Rank, length
from opserve_server.generation.sharding.plan import Plan
from opserve_server.generation.sharding.protocol import Copy, Forward, Load, Reserve
from opserve_server.generation.sharding.replay import Form, Replay
from opserve_server.generation.sharding.stage_sessions import Loader, StageSession
from opserve_server.generation.sharding.stages import Stages
from opserve_server.runtime.devices import choose_device
from opserve_server.runtime.graph import Graph

_KEPT_SHAPES = 16


class Shard:
    """`add_up` replaces a float32 array with its sum over all the ranks. Raises StartupError."""

    def __init__(self, load: Load, number: int, add_up: Callable[[Array], None]) -> None:
        self._rank, self._add_up = Rank(number, len(load.placements)), add_up
        self._placement, self._head_size = load.placements[self._rank.number], load.head_size
        with explaining("each rank needs a GPU of its own, and "):
            choose_device(self._placement.device)
        # A pool for each stage would leave its threads spinning while the next stage runs.
        if pooled := self._placement.threads > 1:
            ort.set_global_thread_pool_sizes(self._placement.threads, 1)
        self._before = memory.resident_bytes()
        self._plan = Plan(Graph(load.graph), self._rank.size, load.head_size)
        stages = Stages(self._plan)
        loader = Loader(self._plan, self._rank, self._placement, stages.common)
        self._sessions = [loader.load(stage, own_threads=not pooled) for stage in stages.layers]
        self._returned = stages.returned if self._rank.number == 0 else set()
        # For the latest shapes of a run, oldest first: its values' forms, or once it has come again, its replay.
        self._seen: dict[Hashable, dict[str, Form] | Replay] = {}

    def obey(self, message: Reserve | Forward | Copy) -> dict[str, Array]:
        if isinstance(message, Forward):
            return self._forward(message)
        if isinstance(message, Reserve):
            self._reserve(message)
        else:
            for cache in (cache for session in self._sessions for cache in session.caches):
                change = cache.swap if message.swap else cache.copy
                change(message.source, message.target, message.start, message.stop)
        return {}

    def _reserve(self, wanted: Reserve) -> None:
        shape = (wanted.slots, length(self._plan.heads, self._rank), wanted.length, self._head_size)
        device = self._placement.device
        dtype = cache_dtype(self._plan.float_type, device)
        for session in self._sessions:
            if session.stage.planes:
                session.caches = [Cache(session.stage.planes, shape, dtype, device)]
        give_back()
        # The worker checks that all the ranks fit together. On a GPU, the limit is CUDA's to keep.
        limit, taken = self._placement.memory_limit, memory.resident_bytes() - self._before
        if limit and limit > taken and device == "cpu":
            memory.allow_only(limit - taken)

    def _forward(self, run: Forward) -> dict[str, Array]:
        # The first stage takes the attention mask, which is longer in every step. The others' shapes repeat.
        opening, *rest = self._sessions
        values = run.values
        self._run_stage(opening, values, run)
        forms = _forms(values)
        key = (run.first, run.count, *forms.items())
        known = self._seen.pop(key, None)
        # On a GPU, binding an array copies it there at once.
        if known is None or self._placement.device != "cpu":
            for session in rest:
                forms |= _forms(self._run_stage(session, values, run))
            self._seen[key] = forms
        else:
            replay = known if isinstance(known, Replay) else Replay(rest, known, self._plan.sums, run.first, run.count)
            values, self._seen[key] = replay.run(values, self._sum), replay
        if len(self._seen) > _KEPT_SHAPES:
            del self._seen[next(iter(self._seen))]
        return {name: values[name] for name in self._returned}

    def _run_stage(self, session: StageSession, values: dict[str, Array], run: Forward) -> dict[str, Array]:
        given = session.run(values, run.first, run.count)
        for name in session.stage.gives:
            if name in self._plan.sums:
                self._sum(given[name])
        values |= given
        for name in session.stage.spent:
            del values[name]
        return given

    def _sum(self, term: Array) -> None:
        if term.dtype == np.float32:
            self._add_up(term)
        else:
            self._add_up(total := term.astype(np.float32))
            term[...] = total


def _forms(values: dict[str, Array]) -> dict[str, Form]:
    return {name: (value.shape, value.dtype) for name, value in values.items()}

"""The `kv_lookup` op: replaces ids with their rows in a table that is too large to be in the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opserve_protos import dtypes, limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, Unavailable
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import shown, subscript
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import Seconds
from opserve_server.base.errors import StartupError
from opserve_server.ops.feeder import Feeder, FeederOptions
from opserve_server.ops.interface import Context, Setup, Signature, Tensors
from opserve_server.ops.tables.file_table import LocalTable
from opserve_server.ops.tables.rows import KEY

# Redis answers nobody else while it looks keys up.
_MAX_IDS = 2**20


@dataclass(frozen=True, kw_only=True)
class _Options(FeederOptions):
    table: str
    ids: tuple[str, ...]
    missing: Literal["error", "zeros"] = "error"
    redis: str | None = None
    timeout_s: Seconds = 1.0


class KvLookup(Feeder):
    def __init__(self, setup: Setup) -> None:
        options = parse(_Options, setup.options, "")
        self._names, self._missing = options.ids, options.missing
        if not self._names:
            raise StartupError('"ids" is empty; list the inputs that hold ids')
        self._find_model(options, setup)
        self._fed = {spec.name: spec for spec in self._specs.values()}
        if options.redis:
            # Imported here, since it needs an extra.
            from opserve_server.ops.tables.redis_table import RedisTable

            self._table: LocalTable | RedisTable = RedisTable(options.redis, options.table, options.timeout_s)
        else:
            self._table = LocalTable(setup.files.file(options.table))
        # The ids whose last axis, of size 1, gives way to the rows' own.
        self._columns: set[str] = set()

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        takes, gives = [], []
        for name in self._names:
            fed = self._fed[name].shape if name in self._fed else None
            ids = incoming.get(name) or TensorSpec(name, "int64", (-1, *fed[1:-1]) if fed else (-1, -1))
            if not dtypes.is_integer(ids.dtype):
                raise StartupError(f"it looks up {shown(name)}, but gets {ids}; ids are integers")
            if fed and ids.shape and len(ids.shape) == len(fed) and ids.shape[-1] == 1:
                self._columns.add(name)
            shape = ids.shape and (*ids.shape[: -1 if name in self._columns else None], self._table.width)
            takes.append(ids)
            gives.append(TensorSpec(name, "float32", shape or None, ids.batch_axis, ids.optional))
        self.row_wise = all(spec.batch_axis for spec in takes)
        return Signature(takes, gives)

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        """Looks each distinct key up once for the whole batch."""
        batch = [{name: inputs[name] for name in self._names if name in inputs} for inputs, _ in requests]
        # A negative id stands for the unsigned key with the same bits.
        keys = np.concatenate([np.empty(0, KEY), *(ids.astype(KEY).ravel() for each in batch for ids in each.values())])
        if len(keys) > (most := min(_MAX_IDS, limits.MAX_ELEMENTS // self._table.width)):
            # The pipeline then runs each request of a batch by itself.
            raise InvalidArgument(f"the request has {len(keys)} ids to look up; the limit is {most}")
        distinct, places = np.unique(keys, return_inverse=True)
        try:
            rows, found = self._table.lookup(distinct)
        except Unavailable as error:
            return [error] * len(requests)
        results: list[Tensors | Exception] = []
        start, refuses = 0, self._missing == "error" and not found.all()
        for tensors in batch:
            fault = None
            for name, ids in tensors.items():
                own = places[start : start + ids.size]
                start += ids.size
                if refuses and not found[own].all():
                    fault = fault or _not_found(name, ids, found[own])
                tensors[name] = rows[own.reshape(ids.shape[:-1] if name in self._columns else ids.shape)]
            results.append(fault or tensors)
        return results

    def close(self) -> None:
        if not isinstance(self._table, LocalTable):
            self._table.close()


def _not_found(name: str, ids: Array, found: Array) -> InvalidArgument:
    place = np.unravel_index(found.argmin(), ids.shape)
    return InvalidArgument(
        f"input {shown(name)}{subscript(map(int, place))} is the id {ids[place]}, which is not in the table; "
        'if the model was trained with zeros for such ids, set "missing: zeros" on its kv_lookup step'
    )

"""A rank's process: holds one share of a decoder's layers and of their cache, and does as its worker asks."""

import faulthandler
import os
import re
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from opserve_protos.dtypes import Array
from opserve_protos.errors import ServingError
from opserve_protos.wording import sized
from opserve_server.faults import StartupError, describe
from opserve_server.generation.cache import Cache
from opserve_server.runtime.devices import choose_device
from opserve_server.runtime.graph import Graph
from opserve_server.sharding.layout import Rank, length
from opserve_server.sharding.pieces import Loader
from opserve_server.sharding.plan import Plan
from opserve_server.sharding.protocol import Failed, Forward, Load, Move, Reserve
from opserve_server.sharding.stages import Stages
from opserve_server.workers import memory


class Shard:
    def __init__(self, load: Load, mpi: Any) -> None:
        self._mpi, self._rank = mpi, Rank(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size)
        self._placement, self._head_size = load.placements[self._rank.number], load.head_size
        choose_device(self._placement.device)
        # There are two pieces for each layer, and a pool for each would leave its threads spinning in the next.
        ort.set_global_thread_pool_sizes(self._placement.threads, 1)
        self._before = memory.resident_bytes()
        self._plan = Plan(Graph(load.graph), self._rank.size, load.head_size)
        stages = Stages(self._plan)
        loader = Loader(self._plan, self._rank, self._placement, stages.common)
        self._pieces = [loader.load(stage, own_threads=False) for stage in stages.layers]
        self._returned = stages.returned if self._rank.number == 0 else set()

    def obey(self, message: Reserve | Forward | Move) -> dict[str, Array]:
        if isinstance(message, Forward):
            return self._forward(message)
        if isinstance(message, Reserve):
            self._reserve(message)
        else:
            for piece in self._pieces:
                if piece.cache:
                    piece.cache.copy(message.source, message.target, 0, message.length)
        return {}

    def _reserve(self, wanted: Reserve) -> None:
        shape = (wanted.slots, length(self._plan.heads, self._rank), wanted.length, self._head_size)
        dtype, device = onnx.helper.tensor_dtype_to_np_dtype(self._plan.float_type), self._placement.device
        for piece in self._pieces:
            if piece.stage.planes:
                piece.cache = Cache(piece.stage.planes, shape, dtype, device, commit=wanted.commit)
        memory.give_back()
        if (limit := self._placement.memory_limit) and device == "cpu":
            if (taken := memory.resident_bytes() - self._before) >= limit:
                raise StartupError(
                    f"its weights and cache take {sized(taken)}, and the memory_limit is {sized(limit)}; "
                    "raise that, or use more ranks"
                )
            memory.allow_only(limit - taken)

    def _forward(self, run: Forward) -> dict[str, Array]:
        values = run.values
        for piece in self._pieces:
            for name, value in piece.run(values, run.first, run.count).items():
                values[name] = self._sum(value) if name in self._plan.sums else value
            for name in piece.stage.spent:
                del values[name]
        return {name: values[name] for name in self._returned}

    def _sum(self, term: Array) -> Array:
        total = term.astype(np.float32)
        request = self._mpi.COMM_WORLD.Iallreduce(self._mpi.IN_PLACE, total)
        # MPI's own wait holds on to its core, which the rank that it waits for may need.
        while not request.Test():
            os.sched_yield()
        return total.astype(term.dtype, copy=False)


def main(*descriptors: int) -> None:
    faulthandler.enable()
    # This is how mpiexec ends the others when one rank dies.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Importing it joins the group.
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    _unlink_shared_memory()
    # Between messages a rank sleeps here, where in MPI it would spin.
    worker = Connection(descriptors[MPI.COMM_WORLD.rank])
    try:
        shard = Shard(worker.recv(), MPI)
        worker.send({})
        while True:
            worker.send(shard.obey(worker.recv()))
    except (EOFError, ConnectionError):
        pass
    except Exception as fault:
        worker.send(Failed(str(fault) if isinstance(fault, StartupError | ServingError) else describe(fault)))
        # The others may be waiting for its term. The worker ends them all.
        worker.poll(None)


def _unlink_shared_memory() -> None:
    """MPICH does so only on a clean exit, and every rank has the file open by now."""
    for file in set(re.findall(r"/dev/shm/mpich_\w+", Path("/proc/self/maps").read_text())):
        Path(file).unlink(missing_ok=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    # MPI would wait for the other ranks.
    os._exit(0)

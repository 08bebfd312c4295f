"""A rank's process: joins its group, loads its shard, and does as its worker asks."""

import faulthandler
import os
import re
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from mpi4py import MPI

from opserve_protos.errors import ServingError
from opserve_server.base.errors import StartupError, describe
from opserve_server.base.memory import allow_any


def main(*descriptors: int) -> None:
    faulthandler.enable()
    # A worker that restarts its ranks is held to what was left of `memory_limit` with them loaded.
    allow_any()
    # This is how mpiexec ends the others when one rank dies.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    MPI.COMM_WORLD.Barrier()
    _unlink_shared_memory()
    # Only now, since mpiexec overlooks a rank that fails before it has joined.
    from opserve_server.generation.sharding.shard import Shard
    from opserve_server.generation.sharding.sums import Sums

    # Between messages a rank sleeps on this, where in MPI it would spin.
    worker = Connection(descriptors[MPI.COMM_WORLD.rank])
    try:
        shard = Shard(worker.recv(), MPI.COMM_WORLD.rank, Sums(MPI.COMM_WORLD).add_up)
        worker.send({})
        while True:
            worker.send(shard.obey(worker.recv()))
    except (EOFError, ConnectionError):
        pass
    except Exception as fault:
        worker.send(fault if isinstance(fault, StartupError | ServingError) else Exception(describe(fault)))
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

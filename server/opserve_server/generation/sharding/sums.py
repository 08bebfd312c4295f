"""Sums the ranks' terms in memory that MPI shares among them, which takes less time than its Allreduce."""

import os

import numpy as np
from mpi4py import MPI

from opserve_protos.dtypes import Array

# A longer array is summed in pieces.
_FLOATS = 2**15
# Each rank's count has a cache line to itself.
_LINE_BYTES = 128


class Sums:
    """Every rank makes one, and then makes the same calls in the same order."""

    def __init__(self, world: MPI.Intracomm) -> None:
        self._rank, ranks = world.rank, range(world.size)
        self._window = MPI.Win.Allocate_shared(_LINE_BYTES + 2 * 4 * _FLOATS, comm=world)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        areas = [memoryview(self._window.Shared_query(rank)[0]) for rank in ranks]
        # How many terms each rank has posted.
        self._counts = [area[:8].cast("q") for area in areas]
        # Terms alternate between two places, since a rank may post one while another still reads the last.
        places = [np.frombuffer(area[_LINE_BYTES:], np.float32).reshape(2, _FLOATS) for area in areas]
        self._terms = [[place[turn] for place in places] for turn in (0, 1)]
        self._posted = self._counts[self._rank][0] = 0
        self._window.Sync()
        world.Barrier()

    def add_up(self, array: Array) -> None:
        """Replaces a contiguous float32 array with its sum, which is the same on every rank to the last bit."""
        flat = array.ravel()
        while (size := len(flat)) > _FLOATS:
            self.add_up(flat[:_FLOATS])
            flat = flat[_FLOATS:]
        self._posted = posted = self._posted + 1
        terms = self._terms[posted % 2]
        terms[self._rank][:size] = flat
        self._window.Sync()
        self._counts[self._rank][0] = posted
        for count in self._counts:
            # The rank that it waits for may need this core.
            while count[0] < posted:
                os.sched_yield()
        self._window.Sync()
        np.add(terms[0][:size], terms[1][:size], flat)
        for term in terms[2:]:
            flat += term[:size]

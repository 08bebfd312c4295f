"""The keys and values of every slot, in one block, and the sessions that read and write it in place."""

import functools
import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve_protos.dtypes import Array
from opserve_server.generation.cuda import Gpu
from opserve_server.runtime.failures import own_faults


class Cache:
    """[planes, slots, heads, length, head size]. A plane is one layer's keys, or its values.

    `planes` has each one's input and output name in the graph.
    """

    def __init__(
        self,
        planes: Sequence[tuple[str, str]],
        shape: tuple[int, int, int, int],
        dtype: np.dtype[Any],
        device: str,
    ) -> None:
        self._planes, self._shape, self._dtype = planes, shape, dtype
        self._slot_bytes = math.prod(shape[1:]) * dtype.itemsize
        size = len(planes) * shape[0] * self._slot_bytes
        self._gpu = None if device == "cpu" else Gpu(device)
        if self._gpu:
            # With room for one plane of a slot, which a swap sets aside.
            self._address = self._gpu.allocate(size + self._slot_bytes)
            self._spare = self._address + size
        else:
            # Every page is taken now, so that no sequence can find the memory gone later.
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
            self._array = np.frombuffer(pages, dtype).reshape(len(planes), *shape)
            self._address = self._array.ctypes.data

    def bind(self, binding: Any, first: int, count: int) -> None:
        """Give a run these slots, as both its past and its present."""
        place = ("cuda", self._gpu.index) if self._gpu else ("cpu", 0)
        for plane, (past, present) in enumerate(self._planes):
            tensor = (*place, self._dtype.type, (count, *self._shape[1:]), self._address_of(plane, first))
            binding.bind_input(past, *tensor)
            binding.bind_output(present, *tensor)

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        """Copy these positions from one slot to another."""
        if not self._gpu:
            # Slots interleave, so given all planes at once NumPy would take the two for overlapping, and copy twice.
            for plane in self._array:
                plane[target, :, start:stop] = plane[source, :, start:stop]
            return
        for plane in range(len(self._planes)):
            self._copy_on(self._gpu, self._address_of(plane, source), self._address_of(plane, target), start, stop)

    def swap(self, first: int, second: int, start: int, stop: int) -> None:
        """Exchange these positions between two slots."""
        if not self._gpu:
            for plane in self._array[:, :, :, start:stop]:
                plane[first], plane[second] = plane[second], plane[first].copy()
            return
        for plane in range(len(self._planes)):
            one, other = self._address_of(plane, first), self._address_of(plane, second)
            for source, target in ((one, self._spare), (other, one), (self._spare, other)):
                self._copy_on(self._gpu, source, target, start, stop)

    def write(self, slot: int, planes: Sequence[Array]) -> None:
        """Fill a slot's first positions. Each plane is [heads, positions, head size]."""
        for plane, values in enumerate(planes):
            if self._gpu:
                values = np.ascontiguousarray(values, self._dtype)
                heads, width = len(values), values[0].nbytes
                to = self._address_of(plane, slot)
                self._gpu.copy(to, self._slot_bytes // heads, values.ctypes.data, width, width, heads)
            else:
                self._array[plane, slot, :, : values.shape[1]] = values

    def _copy_on(self, gpu: Gpu, source: int, target: int, start: int, stop: int) -> None:
        """Each address is that of one plane of a slot."""
        _, heads, length, head_size = self._shape
        position = head_size * self._dtype.itemsize
        offset, stride = start * position, length * position
        gpu.copy(target + offset, stride, source + offset, stride, (stop - start) * position, heads)

    def _address_of(self, plane: int, slot: int) -> int:
        return self._address + (plane * self._shape[0] + slot) * self._slot_bytes


class BoundSession:
    """A session of the runtime that runs over caches. Every run also takes `constants`, which are on the device."""

    def __init__(self, session: Any, outputs: Sequence[str], constants: Mapping[str, Any] = {}) -> None:
        self._session, self._outputs, self._constants = session, outputs, constants
        self._binding = functools.cache(self.bind)

    def run(self, feed: Mapping[str, Array], first: int, count: int, *caches: Cache) -> dict[str, Array]:
        """On `count` slots from `first`, and a feed that is known to be sound. Raises Internal or MemoryError."""
        binding = self._binding(first, count, *caches)
        with own_faults():
            for name, array in feed.items():
                binding.bind_cpu_input(name, array)
            try:
                self._session.run_with_iobinding(binding)
                outputs = binding.get_outputs_as_ortvaluevector()
                return {name: outputs[place].numpy() for place, name in enumerate(self._outputs)}
            finally:
                # Otherwise the binding would hold on to this run's outputs, and expect their shapes of the next.
                for name in self._outputs:
                    binding.bind_output(name)

    def close(self) -> None:
        self._binding.cache_clear()

    def bind(self, first: int, count: int, *caches: Cache) -> Any:
        """A new binding, which lacks only the feed."""
        binding = self._session.io_binding()
        for name in self._outputs:
            binding.bind_output(name)
        for name, value in self._constants.items():
            binding.bind_ortvalue_input(name, value)
        for cache in caches:
            cache.bind(binding, first, count)
        return binding

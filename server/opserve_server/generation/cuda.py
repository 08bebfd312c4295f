"""The few calls to CUDA that a cache on a GPU needs. ONNX Runtime cannot copy part of a tensor."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

from opserve_server.base.errors import DeviceLost
from opserve_server.runtime.devices import lost_gpu

_OUT_OF_MEMORY = 2
# The runtime tells host memory from the device's by its address.
_ANY_DIRECTION = 4


class Gpu:
    """`device` is "gpu:N", and has been chosen, which loads the library."""

    def __init__(self, device: str) -> None:
        self.index = int(device.removeprefix("gpu:"))
        self._runtime = ctypes.CDLL("libcudart.so.13")
        self._runtime.cudaGetErrorString.restype = ctypes.c_char_p

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self._call("cudaMemGetInfo", byref(free), byref(total))
        return free.value

    def allocate(self, size: int) -> int:
        """The address of zeroed memory, which lasts as long as the process."""
        address = c_void_p()
        self._call("cudaMalloc", byref(address), c_size_t(size))
        self._call("cudaMemset", address, 0, c_size_t(size))
        self._call("cudaStreamSynchronize", None)
        return address.value or 0

    def copy(self, target: int, target_stride: int, source: int, source_stride: int, width: int, count: int) -> None:
        """Copy `count` stretches of `width` bytes."""
        ends = (c_void_p(target), c_size_t(target_stride), c_void_p(source), c_size_t(source_stride))
        self._call("cudaMemcpy2D", *ends, c_size_t(width), c_size_t(count), _ANY_DIRECTION)
        # The model runs on a stream of its own, which would not wait for this one.
        self._call("cudaStreamSynchronize", None)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._runtime.cudaSetDevice(self.index) or getattr(self._runtime, name)(*arguments):
            fault = f"{name} failed: {self._runtime.cudaGetErrorString(status).decode()}"
            if lost := lost_gpu():
                raise DeviceLost(f"{lost}, after {fault}")
            raise (MemoryError if status == _OUT_OF_MEMORY else RuntimeError)(fault)

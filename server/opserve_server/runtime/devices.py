"""Chooses a device, and makes sure that a GPU is really used: left alone, the runtime falls back to CPU."""

import ctypes
import logging
import os
from ctypes import byref
from typing import Any

import onnxruntime as ort
from onnx.parser import parse_model

from opserve_server.base.errors import StartupError, describe

CUDA = "CUDAExecutionProvider"
_DRIVER = "libcuda.so.1"
# What CUDA 13 needs: a driver that reports this version, which release 580 is the first to do, and a Turing card.
_OLDEST_CUDA, _OLDEST_CARD = 13000, (7, 5)
# The driver's numbers for the two parts of a card's compute capability.
_CAPABILITY = (75, 76)
_log = logging.getLogger(__name__)


def choose_device(wanted: str) -> str:
    """Turn a `device` setting into "cpu" or "gpu:N". Touches no CUDA library for "cpu"."""
    if wanted == "cpu":
        return wanted
    index = int(wanted.partition(":")[2] or 0)
    fault = _driver_fault(index) or _provider_fault(index)
    if fault and wanted != "auto":
        raise StartupError(f"device {wanted} is not usable: {fault}. To run without it, use --device cpu")
    device = "cpu" if fault else f"gpu:{index}"
    if wanted == "auto":
        _log.info("device auto chose %s%s", device, f", because {fault}" if fault else "")
    return device


def providers(device: str, memory_limit: int | None = None) -> list[Any]:
    if device == "cpu":
        return ["CPUExecutionProvider"]
    options = {
        "device_id": int(device.removeprefix("gpu:")),
        # Take only the memory that is needed, and compute as the CPU does.
        "arena_extend_strategy": "kSameAsRequested",
        "cudnn_conv_use_max_workspace": 0,
        "use_tf32": 0,
        # The default times every algorithm for each new shape, and batches come in all sizes.
        "cudnn_conv_algo_search": "HEURISTIC",
        **({"gpu_mem_limit": memory_limit} if memory_limit else {}),
    }
    return [(CUDA, options), "CPUExecutionProvider"]


def lost_gpu() -> str | None:
    """After some errors, such as a bad address, CUDA fails every later call of the process. Says so, if it now does."""
    try:
        driver = ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD)
    except OSError:
        return None
    count, flags, active, context = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int(), ctypes.c_void_p()
    driver.cuDeviceGetCount(byref(count))
    for index in range(count.value):
        if driver.cuDevicePrimaryCtxGetState(index, byref(flags), byref(active)) or not active.value:
            continue
        if not (status := driver.cuDevicePrimaryCtxRetain(byref(context), index)):
            driver.cuCtxPushCurrent_v2(context)
            status = driver.cuCtxSynchronize()
            driver.cuCtxPopCurrent_v2(byref(context))
            driver.cuDevicePrimaryCtxRelease_v2(index)
        if status:
            return f"gpu:{index} fails every call with {_error(driver, status)}"
    return None


def too_old(cuda_version: int, card: str, capability: tuple[int, ...]) -> str | None:
    """`cuda_version` is the newest that the driver supports, such as 12040 for 12.4."""
    if capability < _OLDEST_CARD:
        return (
            f"the {card} has compute capability {capability[0]}.{capability[1]}, and CUDA 13 needs 7.5 or more, "
            "as on a T4 or any later card"
        )
    if cuda_version < _OLDEST_CUDA:
        return (
            f"the NVIDIA driver supports CUDA up to {cuda_version // 1000}.{cuda_version % 1000 // 10}, "
            "and ONNX Runtime needs CUDA 13; install driver 580 or later"
        )
    return None


def _driver_fault(index: int) -> str | None:
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return f"there is no NVIDIA driver ({_DRIVER} did not load)"
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(byref(count)):
        return f"the NVIDIA driver reports {_error(driver, status)}"
    if index >= count.value:
        return f"the NVIDIA driver sees {count.value} GPU(s), numbered from 0"
    version, card, capability = ctypes.c_int(), ctypes.create_string_buffer(256), (ctypes.c_int(), ctypes.c_int())
    driver.cuDriverGetVersion(byref(version))
    driver.cuDeviceGetName(card, len(card), index)
    for part, attribute in zip(capability, _CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(byref(part), attribute, index)
    return too_old(version.value, card.value.decode(), tuple(part.value for part in capability))


def _error(driver: ctypes.CDLL, status: int) -> str:
    reason = ctypes.c_char_p()
    driver.cuGetErrorString(status, byref(reason))
    return f"error {status} ({(reason.value or b'').decode()})"


def _provider_fault(index: int) -> str | None:
    if CUDA not in ort.get_available_providers():
        return "this onnxruntime has no CUDA provider; uninstall onnxruntime, then reinstall onnxruntime-gpu"
    ort.preload_dlls()
    trial = parse_model('<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Relu(x)}')
    advice = "CUDA 13 and cuDNN 9 come with opserve's `cuda` extra"
    try:
        session = ort.InferenceSession(
            trial.SerializeToString(), providers=providers(f"gpu:{index}"), enable_fallback=0
        )
    except Exception as fault:
        return f"the CUDA provider failed ({describe(fault)}); {advice}"
    return None if CUDA in session.get_providers() else f"the CUDA provider did not load; {advice}"

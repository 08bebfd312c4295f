"""Chooses a device, and makes sure that a GPU is really used: left alone, the runtime falls back to CPU."""

import ctypes
import logging
from typing import Any

import onnx
import onnxruntime as ort

from opserve_server.faults import StartupError, describe

CUDA = "CUDAExecutionProvider"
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
        **({"gpu_mem_limit": memory_limit} if memory_limit else {}),
    }
    return [(CUDA, options), "CPUExecutionProvider"]


def _driver_fault(index: int) -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver (libcuda.so.1 did not load)"
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        reason = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(reason))
        return f"the NVIDIA driver reports error {status} ({(reason.value or b'').decode()})"
    if index >= count.value:
        return f"the NVIDIA driver sees {count.value} GPU(s), numbered from 0"
    return None


def _provider_fault(index: int) -> str | None:
    if CUDA not in ort.get_available_providers():
        return "this onnxruntime has no CUDA provider; uninstall onnxruntime, then reinstall onnxruntime-gpu"
    ort.preload_dlls()
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "trial", [x], [y])
    trial = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    advice = "CUDA 13 and cuDNN 9 come with opserve's `cuda` extra"
    try:
        session = ort.InferenceSession(
            trial.SerializeToString(), providers=providers(f"gpu:{index}"), enable_fallback=0
        )
    except Exception as fault:
        return f"the CUDA provider failed ({describe(fault)}); {advice}"
    return None if CUDA in session.get_providers() else f"the CUDA provider did not load; {advice}"

"""One loaded ONNX model: tensors in, tensors out, typed errors."""

import ctypes
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime as ort

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import DeadlineExceeded, ServingError, Unimplemented
from opserve_server.base.errors import StartupError
from opserve_server.runtime import devices
from opserve_server.runtime.failures import raise_if_exhausted, reason, request_error
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.ports import input_ports, output_ports
from opserve_server.runtime.shared_weights import open_wide_and_narrow
from opserve_server.runtime.weights import check_weights

# The runtime's Python binding converts these types neither from NumPy nor to it.
_FOREIGN = {dtype for name, dtype in dtypes.TO_NUMPY.items() if name.startswith(("bfloat", "float8"))}
_FATAL_ONLY = 4
_CPU_INFO = Path("/proc/cpuinfo")
# On a GPU, a run this many times larger than is usual gives its memory back afterwards.
_SPIKE = 4

# Set its `terminate`, from any thread, to end the runs that were given it.
StopSignal: TypeAlias = ort.RunOptions


@dataclass(frozen=True)
class Placement:
    device: str
    threads: int
    memory_limit: int | None = None
    # Where loading may write files for a moment.
    scratch: Path | None = None
    # Shared libraries with the custom operators that the model uses.
    op_libraries: tuple[Path, ...] = ()


class Session:
    """`run` may be called from several threads at once."""

    # Settings of the runtime that a subclass turns on.
    _switches: tuple[str, ...] = ()

    def __init__(self, graph: Graph, file: Path, placement: Placement) -> None:
        """`file` holds `graph`, or a rewrite of it with the same inputs and outputs."""
        check_weights(graph)
        self.inputs = input_ports(graph)
        self.outputs = output_ports(graph)
        self._output_names = [port.spec.name for port in self.outputs]
        self._foreign_outputs = any(dtypes.TO_NUMPY[port.spec.dtype] in _FOREIGN for port in self.outputs)
        self._device, self._usual_elements = placement.device, 0.0

        def make_options(threads: int) -> Any:
            options = _options(threads, may_saturate=may_saturate(graph))
            for key in self._switches:
                options.add_session_config_entry(key, "1")
            for library in placement.op_libraries:
                options.register_custom_ops_library(str(library))
            return options

        open_session = functools.partial(_open, placement=placement, known_as=graph.path)
        if placement.device == "cpu" and placement.threads > 1:
            size_bytes = graph.path.stat().st_size + sum(graph.weight_files().values())
            self._wide, self._narrow = open_wide_and_narrow(
                file, size_bytes, placement.threads, placement.scratch, make_options, open_session
            )
        else:
            self._wide = self._narrow = open_session(file, make_options(placement.threads))

    def run(
        self,
        tensors: Mapping[str, Array],
        stop: StopSignal | None = None,
        unwanted: Collection[str] = (),
        *,
        wide: bool = True,
    ) -> dict[str, Array]:
        """Tensors have the graph's names. Raises a ServingError, DeviceLost or MemoryError.

        A `wide` run uses all the threads; any other uses only its caller's.
        """
        if stop and self._device != "cpu":
            self._shrink_after_spike(sum(array.size for array in tensors.values()), stop)
        feed = {port.spec.name: port.to_runtime(tensors) for port in self.inputs if port.spec.name in tensors}
        try:
            run = self._run_foreign if self._foreign_outputs else self._run_native
            values = run(self._wide if wide else self._narrow, feed, stop)
        except ServingError:
            raise
        except Exception as fault:
            if stop and stop.terminate:
                raise DeadlineExceeded("the model was told to stop") from None
            raise request_error(fault) from fault
        outputs = {}
        for port, value in zip(self.outputs, values, strict=True):
            if port.keys or port.spec.name not in unwanted:
                outputs.update(port.from_runtime(value))
        return outputs

    def _shrink_after_spike(self, elements: int, options: ort.RunOptions) -> None:
        if elements > _SPIKE * self._usual_elements:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._device)
        self._usual_elements += (elements - self._usual_elements) / 16

    def _run_native(self, session: Any, feed: dict[str, Any], stop: StopSignal | None) -> Any:
        for name, value in feed.items():
            if isinstance(value, np.ndarray) and value.dtype in _FOREIGN:
                feed[name] = _to_value(value)
        return session.run(self._output_names, feed, stop)

    def _run_foreign(self, session: Any, feed: dict[str, Any], stop: StopSignal | None) -> list[Array]:
        ports = (*self.inputs, *self.outputs)
        if any(port.kind != "tensor" or port.spec.dtype == "string" for port in ports):
            raise Unimplemented("a model with bfloat16 or float8 outputs can only take and give numeric tensors")
        values = {name: _to_value(array) for name, array in feed.items()}
        return [_from_value(value) for value in session.run_with_ort_values(self._output_names, values, stop)]


def may_saturate(graph: Graph) -> bool:
    """Whether it came with signed 8-bit weights. Those that we make ourselves cannot saturate."""
    return any(tensor.data_type == tensor.INT8 for tensor in graph.constants.values())


def open_plain(
    file: Path,
    placement: Placement,
    *,
    own_threads: bool = True,
    spins: bool = True,
    may_saturate: bool = True,
    edited: bytes | None = None,
) -> Any:
    """The runtime's own session, for a caller that binds its tensors itself. Raises StartupError or MemoryError.

    Without `own_threads`, it uses the pool that the process has set up. If it `spins`, its runs follow one another
    closely, and its threads stay awake between them. `edited` is a graph to load in place of the one in `file`, with
    the same files of weights.
    """
    options = _options(placement.threads, may_saturate=may_saturate)
    options.use_per_session_threads = own_threads
    options.add_session_config_entry("session.force_spinning_stop", "0" if spins else "1")
    if edited:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(file.parent))
    return _open(edited or file, options, placement, known_as=file)


def _open(model: Path | bytes, options: Any, placement: Placement, known_as: Path) -> Any:
    providers = devices.providers(placement.device, placement.memory_limit)
    try:
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
    except Exception as fault:
        raise_if_exhausted(fault)
        raise StartupError(f"ONNX Runtime cannot load {known_as}: {reason(fault)}") from None
    if placement.device != "cpu" and devices.CUDA not in session.get_providers():
        raise StartupError(f"ONNX Runtime would run {known_as} on the CPU instead of on {placement.device}")
    return session


def _options(threads: int, *, may_saturate: bool) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Threads spin from one operator of a run to the next, and sleep as soon as it ends.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if may_saturate and _CPU_INFO.exists() and "vnni" not in _CPU_INFO.read_text():
        # Slower, but the 8-bit products of a published model could otherwise saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
    # An arena never gives memory back, and grows in steps that no limit can foresee. malloc is as fast.
    options.enable_cpu_mem_arena = False
    # These keep a plan for every input shape that they have seen.
    options.enable_mem_pattern = False
    # Failures are raised too, and logged once by us.
    options.log_severity_level = _FATAL_ONLY
    ort.set_default_logger_severity(_FATAL_ONLY)
    return options


def _to_value(array: Array) -> Any:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.array(array, order="C"), element_type)


def _from_value(value: Any) -> Array:
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return np.frombuffer(data, onnx.helper.tensor_dtype_to_np_dtype(value.element_type())).reshape(value.shape())

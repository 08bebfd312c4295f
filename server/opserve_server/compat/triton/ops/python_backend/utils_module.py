"""Makes the module `triton_python_backend_utils`. Each model.py has its own, which knows its folder and its step."""

import enum
import logging
import re
import types
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np

from opserve_common.open_inference.datatypes import FROM_CONFIG_TYPE, TO_CONFIG_TYPE
from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.tensors import array_data, decode_strings
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import shown
from opserve_server.base.op_metrics import OpMetrics
from opserve_server.compat.triton.ops.python_backend import messages
from opserve_server.compat.triton.ops.python_backend.auto_complete import ModelConfig
from opserve_server.compat.triton.ops.python_backend.messages import Tensor, TritonModelException
from opserve_server.ops.interface import Setup

# In Triton the second holds the classes, and models import it for their type annotations.
NAMES = ("triton_python_backend_utils", "c_python_backend_utils")
COMPLETE_FINAL = 1

_log = logging.getLogger(__name__)
_TO_NUMPY = {name: dtypes.TO_NUMPY[dtype].type for name, dtype in FROM_CONFIG_TYPE.items()}


def utils_module(setup: Setup, model_dir: Path) -> types.ModuleType:
    class InferenceRequest(messages.InferenceRequest):
        _models = setup.models

    class MetricFamily(_MetricFamily):
        _metrics = setup.metrics
        _made: ClassVar[dict[str, _Metric]] = {}

    def is_model_ready(model_name: str, model_version: str = "") -> bool:
        return setup.models.is_ready(model_name, model_version)

    def get_model_dir() -> str:
        return str(model_dir)

    module = types.ModuleType(NAMES[0])
    named: Iterable[Any] = (
        *(Tensor, InferenceRequest, messages.InferenceResponse, messages.TritonError, TritonModelException),
        *(Logger, MetricFamily, ModelConfig, PreferredMemory, is_model_ready, get_model_dir),
        *(get_input_tensor_by_name, get_output_tensor_by_name, get_input_config_by_name, get_output_config_by_name),
        *(triton_string_to_numpy, triton_to_numpy_type, numpy_to_triton_type),
        *(serialize_byte_tensor, deserialize_bytes_tensor, using_decoupled_model_transaction_policy),
    )
    vars(module).update(
        {each.__name__: each for each in named},
        load_model=_no_control,
        unload_model=_no_control,
        TRITON_STRING_TO_NUMPY=_TO_NUMPY,
        TRITONSERVER_RESPONSE_COMPLETE_FINAL=COMPLETE_FINAL,
        TRITONSERVER_REQUEST_FLAG_SEQUENCE_START=messages.SEQUENCE_START,
        TRITONSERVER_REQUEST_FLAG_SEQUENCE_END=messages.SEQUENCE_END,
        TRITONSERVER_REQUEST_RELEASE_ALL=messages.RELEASE_ALL,
        TRITONSERVER_REQUEST_RELEASE_RESCHEDULE=2,
        TRITONSERVER_MEMORY_CPU="cpu",
        TRITONSERVER_MEMORY_GPU="gpu",
    )
    return module


def get_input_tensor_by_name(inference_request: messages.InferenceRequest, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_request.inputs() if tensor.name() == name), None)


def get_output_tensor_by_name(inference_response: messages.InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((tensor for tensor in model_config.get("input", ()) if tensor["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((tensor for tensor in model_config.get("output", ()) if tensor["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return _TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: Any) -> Any:
    return _TO_NUMPY[pb.DataType.Name(data_type)]


def numpy_to_triton_type(data_type: Any) -> int:
    dtype = np.dtype(data_type)
    return pb.DataType.Value(TO_CONFIG_TYPE["string" if dtype.kind == "S" else dtypes.FROM_NUMPY[dtype]])


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return bytes(array_data(np.array([*map(messages.as_bytes, input_tensor.flat)], object)))


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    return np.array([*map(messages.as_bytes, decode_strings(bytes(encoded_tensor)))], object)


def _no_control(model_name: str, *arguments: Any, **options: Any) -> NoReturn:
    raise TritonModelException(
        f"a model.py cannot load or unload {shown(model_name)}; use --load-model, or the repository's routes"
    )


class PreferredMemory:
    def __init__(self, preferred_memory_type: str, preferred_device_id: int = 0) -> None:
        """It is only a preference, and `Tensor.is_cpu` tells the model where a tensor is."""


class Logger:
    INFO, WARNING, ERROR, VERBOSE = logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        _log.log(level, "%s", message)

    @classmethod
    def log_info(cls, message: str) -> None:
        cls.log(message, cls.INFO)

    @classmethod
    def log_warn(cls, message: str) -> None:
        cls.log(message, cls.WARNING)

    @classmethod
    def log_error(cls, message: str) -> None:
        cls.log(message, cls.ERROR)

    @classmethod
    def log_verbose(cls, message: str) -> None:
        cls.log(message, cls.VERBOSE)


class _MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = enum.Enum("MetricKind", "counter gauge histogram")  # type: ignore[misc]
    _metrics: OpMetrics
    # The instances of a model each make the same metrics, and share them.
    _made: ClassVar[dict[str, "_Metric"]]

    def __init__(self, name: str, description: str, kind: enum.Enum) -> None:
        self._name, self._meaning, self._kind = name, description, kind.name

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None) -> "_Metric":
        """An op's metrics have the labels model, version and step, so the values of any others join the name."""
        values = [str(value) for key, value in sorted((labels or {}).items()) if key not in ("model", "version")]
        name = re.sub("[^a-z0-9]+", "_", "_".join([self._name.removesuffix("_total"), *values]).lower())
        # Prometheus keeps these endings for a histogram's parts.
        name = re.sub("_(total|count|sum|bucket|created)$", r"_\1_value", name)
        if name not in self._made:
            self._made[name] = _Metric(
                getattr(self._metrics, self._kind)(name, self._meaning, *filter(None, [buckets]))
            )
        return self._made[name]


class _Metric:
    def __init__(self, metric: Any) -> None:
        self._metric, self._value = metric, 0.0

    def increment(self, value: float) -> None:
        if hasattr(self._metric, "add"):
            self._metric.add(value)
            self._value += value
        else:
            self.set(self._value + value)

    def set(self, value: float) -> None:
        self._metric.set(value)
        self._value = value

    def observe(self, value: float) -> None:
        self._metric.observe(value)

    def value(self) -> float:
        return self._value

"""Which of a config.pbtxt's settings are honoured, which are refused, and so which are ignored."""

from collections.abc import Iterator
from typing import Any

from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import shown
from opserve_server.config.triton.settings import generation_settings
from opserve_server.faults import StartupError

# With everything under them, but for what is in the other tables.
HONOURED = (
    *("name", "platform", "backend", "max_batch_size", "input", "output", "version_policy"),
    *("default_model_filename", "model_warmup", "ensemble_scheduling.step"),
    *("instance_group.name", "instance_group.kind", "instance_group.gpus"),
    *("dynamic_batching.max_queue_delay_microseconds", "dynamic_batching.preserve_ordering"),
    "dynamic_batching.default_queue_policy",
)
_JOINED = "the model expects requests to be joined in Triton's way; export one that takes a padded batch and a mask"
_TENSORRT = "it is for TensorRT alone; remove it"
# These would change answers.
REFUSED = {
    "sequence_batching": "opserve keeps no state between requests; pass the state as an input and an output",
    "model_transaction_policy.decoupled": "an ONNX model gives one response to each request; remove it",
    "input.allow_ragged_batch": _JOINED,
    "batch_input": _JOINED,
    "batch_output": _JOINED,
    "input.is_shape_tensor": _TENSORRT,
    "output.is_shape_tensor": _TENSORRT,
    "input.is_non_linear_format_io": _TENSORRT,
    "output.is_non_linear_format_io": _TENSORRT,
    "model_operations.op_library_filename": "opserve loads no operator library; export with standard operators",
    "model_repository_agents.agents": "opserve runs no agent; check or decrypt the files before you copy them in",
    "ensemble_scheduling.step.model_namespace": "opserve has one repository; remove it",
}

_ONNX = ("", "onnxruntime_onnx", "onnxruntime")
_OWN_OP = "write its code as a Python op in a pipeline (docs/ops.md), and serve that with --config"
_EXPORT = 'export the model to ONNX, and set backend: "onnxruntime"'
_INSTEAD = {
    "custom": f"opserve loads no .so library; {_EXPORT}, or {_OWN_OP}",
    "python": f"opserve does not run a model.py; {_OWN_OP}",
    "tensorrt": 'put the ONNX file that the plan was built from in its place, and set backend: "onnxruntime"',
}


def check_supported(config: pb.ModelConfig) -> None:
    """Raises StartupError, which says what to do instead."""
    for key in ("platform", "backend"):
        if (kind := getattr(config, key)) not in (*_ONNX, "ensemble"):
            instead = _INSTEAD.get(kind.partition("_")[0], _EXPORT)
            raise StartupError(f"{key} {shown(kind)} is not supported, since opserve runs only ONNX models: {instead}")
    if "ensemble" in (config.platform, config.backend) and not config.ensemble_scheduling.step:
        raise StartupError("an ensemble needs ensemble_scheduling with at least one step")
    for key, _ in _settings(config):
        if key in REFUSED:
            raise StartupError(f"{key} is not supported, and ignoring it would change answers: {REFUSED[key]}")


def ignored_settings(config: pb.ModelConfig, generates: bool) -> list[str]:
    ignored, heeded = [], generation_settings(config) if generates else {}
    for key, value in _settings(config):
        # Left to its parts: a group that is partly honoured or refused.
        if any(other.startswith(f"{key}.") for other in (*HONOURED, *REFUSED)):
            continue
        if key == "parameters":
            ignored += [f"parameters.{name}" for name in sorted(value) if name not in heeded]
        elif not _within(key, (*HONOURED, *ignored)) and (key, value) != ("instance_group.count", 1):
            ignored.append(key)
    groups = config.instance_group
    if len({(group.kind, gpu) for group in groups for gpu in group.gpus or [0]}) > 1:
        ignored.append("instance_group after its first device")
    if config.dynamic_batching.default_queue_policy.timeout_action:
        ignored.append("dynamic_batching.default_queue_policy.timeout_action")
    if config.model_warmup and (generates or config.ensemble_scheduling.step):
        ignored.append(f"model_warmup of {'a model that generates' if generates else 'an ensemble'}")
    return ignored


def _within(key: str, groups: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{group}.") for group in groups)


def _settings(message: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting that is given, with a group before its parts."""
    for field, value in message.ListFields():
        yield prefix + field.name, value
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for part in value if field.is_repeated else [value]:
                yield from _settings(part, f"{prefix}{field.name}.")

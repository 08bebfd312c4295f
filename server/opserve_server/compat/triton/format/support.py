"""Which of a config.pbtxt's settings are honoured, which are only hints for tuning, and which are refused."""

from collections.abc import Iterator
from typing import Any

from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.parsing import fields_of
from opserve_server.base.errors import StartupError
from opserve_server.generation.settings import Settings

# These change how fast Triton answers, or what it reports, and never what it answers.
HINTS = (
    *("instance_group.count", "instance_group.host_policy", "instance_group.rate_limiter.priority"),
    *("dynamic_batching.preferred_batch_size", "ensemble_scheduling.max_inflight_requests"),
    *("sequence_batching.direct.max_queue_delay_microseconds", "sequence_batching.direct.minimum_slot_utilization"),
    *("sequence_batching.oldest.preferred_batch_size", "sequence_batching.state.use_growable_memory"),
    "sequence_batching.state.use_same_buffer_for_input_output",
    *("optimization", "response_cache", "metric_tags", "model_metrics"),
)
# The `parameters` with which Triton tunes ONNX Runtime.
_TUNING = (
    *("intra_op_thread_count", "inter_op_thread_count", "execution_mode", "enable_mem_arena", "enable_mem_pattern"),
    *("memory.enable_memory_arena_shrinkage", "arena_extend_strategy", "cudnn_conv_algo_search"),
    *("do_copy_in_default_stream", "session.use_device_allocator_for_initializers"),
)
# An accelerator's parameters that choose a precision.
_PRECISIONS = ("precision_mode", "precision", "trt_fp16_enable", "trt_bf16_enable", "trt_int8_enable")
_TENSORRT = "it is for TensorRT alone; remove it"
# These would change an answer or a guarantee.
REFUSED = {
    "sequence_batching.iterative_sequence": "opserve runs each request once; loop in the model, or in its caller",
    "input.is_shape_tensor": _TENSORRT,
    "output.is_shape_tensor": _TENSORRT,
    "input.is_non_linear_format_io": _TENSORRT,
    "output.is_non_linear_format_io": _TENSORRT,
    "model_repository_agents.agents": "opserve runs no agent; check or decrypt the files before you copy them in",
    "ensemble_scheduling.step.model_namespace": "the repositories share one set of names; remove it",
    "cc_model_filenames": "opserve runs one file on every GPU; name that file in default_model_filename",
    "instance_group.passive": "opserve sends requests to whatever it loads; remove the group",
    "instance_group.profile": _TENSORRT,
    "instance_group.secondary_devices": _TENSORRT,
    "instance_group.rate_limiter.resources": "models do not take turns on a resource; remove it, and set --thread",
}
# The kinds of model that honour each of these. For any other, it is refused.
ONLY_FOR = {
    "model_transaction_policy.decoupled": ("python", "ensemble"),
    "input.allow_ragged_batch": ("infer", "python", "ensemble"),
    "batch_input": ("infer",),
    "batch_output": ("infer",),
    "model_operations.op_library_filename": ("infer",),
}
_KINDS = {
    "infer": "an ONNX model",
    "generate": "a model that generates",
    "python": "a model.py",
    "ensemble": "an ensemble",
}

_ONNX = ("", "onnxruntime_onnx", "onnxruntime")
_OWN_OP = "write its code as a Python op in a pipeline (docs/ops.md), and serve that with --config"
_EXPORT = 'export the model to ONNX, and set backend: "onnxruntime"'
_INSTEAD = {
    "custom": f"opserve loads no .so library; {_EXPORT}, or {_OWN_OP}",
    "tensorrt": 'put the ONNX file that the plan was built from in its place, and set backend: "onnxruntime"',
}


def check_supported(config: pb.ModelConfig) -> None:
    """Raises StartupError, which says what to do instead."""
    for key in ("platform", "backend"):
        if (kind := getattr(config, key)) not in (*_ONNX, "ensemble", "python"):
            instead = _INSTEAD.get(kind.partition("_")[0], _EXPORT)
            raise StartupError(
                f"{key} {shown(kind)} is not supported, since opserve runs only ONNX and Python: {instead}"
            )
    if "ensemble" in (config.platform, config.backend) and not config.ensemble_scheduling.step:
        raise StartupError("an ensemble needs ensemble_scheduling with at least one step")
    for key, _ in _settings(config):
        if key in REFUSED:
            raise StartupError(
                f"{key} is not supported, and ignoring it would change an answer or a guarantee: {REFUSED[key]}"
            )
    if config.runtime not in ("", "libtriton_onnxruntime.so", "libtriton_python.so"):
        raise StartupError(f"runtime is {shown(config.runtime)}, but opserve runs only its own backends; remove it")
    accelerators = config.optimization.execution_accelerators
    for plugin in (*accelerators.gpu_execution_accelerator, *accelerators.cpu_execution_accelerator):
        for key in _PRECISIONS:
            if plugin.parameters.get(key, "0").lower() not in ("fp32", "0", "false"):
                raise StartupError(
                    f"optimization sets {key} to {shown(plugin.parameters[key])} for {shown(plugin.name)}, whose "
                    "answers opserve cannot reproduce; remove it, and choose a precision with --precision"
                )


def check_for_kind(config: pb.ModelConfig, kind: str) -> None:
    """Raises StartupError for a setting, or one of the file's `parameters`, that this kind of model cannot honour."""
    for key, _ in _settings(config):
        if kind not in ONLY_FOR.get(key, _KINDS):
            raise StartupError(
                f"{key} is not supported for {_KINDS[kind]}, only for {_KINDS[ONLY_FOR[key][0]]}; remove it"
            )
    if kind == "python":
        return
    known = [*(fields_of(Settings) if kind == "generate" else ()), *_TUNING]
    if unknown := config.parameters.keys() - known:
        key = min(unknown)
        instead = "use --memory-limit" if key == "gpu_mem_limit" else f"remove it, or use one of {listed(known)}"
        raise StartupError(
            f"parameters has {shown(key)}{suggestion(key, known)}, which opserve cannot honour; {instead}"
        )


def ignored_settings(config: pb.ModelConfig, *, generates: bool, python: bool) -> list[str]:
    """The hints that the file gives."""
    given = (key for key, value in _settings(config) if key != "instance_group.count" or (value > 1 and not python))
    ignored = [key for key in dict.fromkeys(given) if key in HINTS]
    ignored += [f"parameters.{key}" for key in _TUNING if key in config.parameters and not python]
    groups = config.instance_group
    if len({(group.kind, gpu) for group in groups for gpu in group.gpus or [0]}) > 1:
        ignored.append("instance_group after its first device")
    if config.model_warmup and (generates or config.ensemble_scheduling.step):
        ignored.append(f"model_warmup of {'a model that generates' if generates else 'an ensemble'}")
    return ignored


def _settings(message: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting that is given, with a group before its parts."""
    for field, value in message.ListFields():
        yield prefix + field.name, value
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for part in value if field.is_repeated else [value]:
                yield from _settings(part, f"{prefix}{field.name}.")

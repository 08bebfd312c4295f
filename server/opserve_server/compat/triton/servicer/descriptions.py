"""What the protocol says about a model: its metadata, its configuration and its statistics."""

from typing import Any

from opserve_common.open_inference.datatypes import TO_CONFIG_TYPE, TO_DATATYPE
from opserve_protos import limits
from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_protos.v1 import model_config_pb2 as config_pb
from opserve_protos.v1 import open_inference_pb2 as pb
from opserve_server.compat.triton.format.instance_groups import instance_count
from opserve_server.compat.triton.format.steps import PYTHON_OPS
from opserve_server.serving.models.version import Version

_PLATFORM, _BACKEND = "onnxruntime_onnx", "onnxruntime"


def metadata_of(version: Version, serving: list[Version]) -> pb.ModelMetadata:
    def described(spec: TensorSpec) -> pb.ModelMetadata.Tensor:
        return pb.ModelMetadata.Tensor(name=spec.name, datatype=TO_DATATYPE[spec.dtype], shape=_shape(spec))

    model = version.metadata
    return pb.ModelMetadata(
        name=model.name,
        versions=[str(other.number) for other in reversed(serving)],
        platform=_platform(version),
        inputs=map(described, model.inputs.values()),
        outputs=map(described, model.outputs.values()),
    )


def config_of(version: Version) -> config_pb.ModelConfig:
    """Its config.pbtxt, if it has one, with all that the file leaves out filled in from the loaded model."""
    model, settings = version.metadata, version.model
    config = config_pb.ModelConfig()
    config.CopyFrom(_stored_config(version))
    config.name, config.platform = model.name, _platform(version)
    is_python = config.platform == "python"
    if is_python:
        # Its auto_complete_config may have set it.
        config.max_batch_size = version.scheduler.workers.loaded.capacity.max_rows
    elif not config.input and not config.output and _hides_batch_axis(model):
        config.max_batch_size = min(settings.max_request_rows or limits.MAX_ROWS, limits.MAX_ROWS)
    _fill_in(config.input, model.inputs, config.max_batch_size > 0)
    _fill_in(config.output, model.outputs, config.max_batch_size > 0)
    for tensor in config.input:
        tensor.optional = tensor.name in model.inputs and model.inputs[tensor.name].optional

    if model.decoupled:
        config.model_transaction_policy.decoupled = True
    policy = settings.version_policy
    if policy.listed:
        config.version_policy.specific.versions[:] = policy.listed
    elif policy.latest:
        config.version_policy.latest.num_versions = min(policy.latest, 2**32 - 1)
    else:
        config.version_policy.all.SetInParent()
    if not config.HasField("ensemble_scheduling"):
        config.backend = "python" if is_python else _BACKEND
        if model.stateful:
            config.sequence_batching.max_sequence_idle_microseconds = round(settings.max_sequence_idle_s * 1e6)
        elif model.merges_callers and config.max_batch_size:
            config.dynamic_batching.max_queue_delay_microseconds = round(settings.max_wait_ms * 1000)
        _, on_gpu, gpu = model.device.partition("gpu:")
        count = instance_count(config) if is_python else 1
        del config.instance_group[:]
        kind = config_pb.InstanceGroup.KIND_GPU if on_gpu else config_pb.InstanceGroup.KIND_CPU
        config.instance_group.add(name=model.name, count=count, kind=kind, gpus=[int(gpu)] if on_gpu else [])
    return config


def statistics_of(version: Version) -> pb.Statistics.Version:
    """The whole pipeline counts as `compute_infer`."""
    metrics = version.metrics
    succeeded, ran = metrics.requests["OK"], metrics.queue_seconds.count
    return pb.Statistics.Version(
        name=version.model.name,
        version=str(version.number),
        last_inference=int(metrics.last_run_at * 1000),
        inference_count=metrics.rows,
        execution_count=metrics.runs,
        inference_stats=pb.Statistics.Requests(
            success=_total(succeeded, metrics.request_seconds.total - metrics.failed_seconds),
            fail=_total(metrics.requests.total() - succeeded, metrics.failed_seconds),
            queue=_total(ran, metrics.queue_seconds.total),
            compute_input=_total(ran),
            compute_infer=_total(ran, sum(seconds.total for seconds in metrics.step_seconds.values())),
            compute_output=_total(ran),
            cache_hit=_total(0),
            cache_miss=_total(0),
        ),
        batch_stats=(
            pb.Statistics.Batches(
                batch_size=rows, compute_input=_total(runs), compute_infer=_total(runs), compute_output=_total(runs)
            )
            for rows, runs in sorted(metrics.runs_by_rows.items())
        ),
    )


def _platform(version: Version) -> str:
    if _stored_config(version).HasField("ensemble_scheduling"):
        return "ensemble"
    return "python" if any(step.op in PYTHON_OPS for step in version.metadata.pipeline) else _PLATFORM


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    """The protocol has no way to say any rank."""
    return (-1,) if spec.shape is None else spec.shape


def _hides_batch_axis(model: ModelMetadata) -> bool:
    """A configuration leaves the batch axis out of every tensor's dims or out of none, and dims cannot be empty."""
    specs = (*model.inputs.values(), *model.outputs.values())
    return all(spec.batch_axis and len(_shape(spec)) > 1 and _shape(spec)[0] == -1 for spec in specs)


def _fill_in(tensors: Any, specs: dict[str, TensorSpec], batched: bool) -> None:
    stated = {tensor.name: tensor for tensor in tensors}
    for name, spec in specs.items():
        tensor = stated[name] if name in stated else tensors.add(name=name)
        tensor.data_type = config_pb.DataType.Value(TO_CONFIG_TYPE.get(spec.dtype, "TYPE_INVALID"))
        tensor.dims[:] = _shape(spec)[batched:] or [1]
        if not _shape(spec)[batched:]:
            tensor.reshape.SetInParent()


def _total(count: int, seconds: float = 0) -> pb.Statistics.Total:
    return pb.Statistics.Total(count=count, ns=max(round(seconds * 1e9), 0))


def _stored_config(version: Version) -> config_pb.ModelConfig:
    """What its config.pbtxt says. Empty if it has none."""
    native = version.native_config
    return native if isinstance(native, config_pb.ModelConfig) else config_pb.ModelConfig()

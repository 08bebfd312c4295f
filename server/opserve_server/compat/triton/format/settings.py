"""A config.pbtxt's scheduling, device and version policy, as our settings."""

from typing import Any

from opserve_protos.v1 import model_config_pb2 as pb
from opserve_server.base.config.parsing import fields_of, parse_field
from opserve_server.base.config.schema import ModelConfig, VersionPolicy
from opserve_server.base.errors import StartupError
from opserve_server.compat.triton.format.instance_groups import device_of
from opserve_server.compat.triton.format.sequences import sequence_settings

_MICROSECONDS = 1e6


def model_settings(config: pb.ModelConfig) -> dict[str, Any]:
    """The fields of ModelConfig that the file sets. Raises StartupError."""
    # Each with the file's name for it, and its value.
    given: dict[str, tuple[str, Any]] = {}
    if config.max_batch_size:
        given["max_batch_size"] = given["max_request_rows"] = "max_batch_size", config.max_batch_size
    elif config.input:
        given["batching"] = "max_batch_size", False
    if config.HasField("dynamic_batching"):
        given |= _queue_settings(config.dynamic_batching)
    if config.HasField("sequence_batching"):
        given |= sequence_settings(config)
    if config.instance_group:
        given["device"] = "instance_group", device_of(config.instance_group[0])
    fields = fields_of(ModelConfig)
    settings = {key: parse_field(fields[key], value, where) for key, (where, value) in given.items()}
    return settings | ({"version_policy": policy} if (policy := version_policy(config)) else {})


def version_policy(config: pb.ModelConfig) -> VersionPolicy | None:
    policy = config.version_policy
    match policy.WhichOneof("choice"):
        case "latest":
            return VersionPolicy(latest=policy.latest.num_versions or 1)
        case "all":
            return VersionPolicy()
        case "specific" if not policy.specific.versions:
            raise StartupError("version_policy.specific lists no versions")
        case "specific":
            return VersionPolicy(listed=tuple(policy.specific.versions))
    return None


def _queue_settings(batching: pb.DynamicBatching) -> dict[str, tuple[str, Any]]:
    given: dict[str, tuple[str, Any]] = {
        "max_wait_ms": ("max_queue_delay_microseconds (as ms)", batching.max_queue_delay_microseconds / 1000)
    }
    queue, own = batching.default_queue_policy, batching.priority_queue_policy
    if batching.priority_levels:
        given["priority_levels"] = "priority_levels", batching.priority_levels
        given["default_priority_level"] = "default_priority_level", batching.default_priority_level
    if batching.priority_levels > 1 or own or queue.timeout_action == queue.DELAY:
        policies = [_queue_policy(queue), *(_queue_policy(own[level]) | {"level": level} for level in sorted(own))]
        return given | {"queue_policies": ("a queue policy", policies)}
    # With one queue, its policy is the model's own bounds.
    if queue.max_queue_size:
        given["max_queue_size"] = "max_queue_size", queue.max_queue_size
    if queue.default_timeout_microseconds:
        wait_s = queue.default_timeout_microseconds / _MICROSECONDS
        given["max_queue_wait_s"] = "default_timeout_microseconds (as seconds)", wait_s
    return given


def _queue_policy(policy: pb.DynamicBatching.QueuePolicy) -> dict[str, Any]:
    return {
        "max_queue_size": policy.max_queue_size or None,
        "timeout_s": policy.default_timeout_microseconds / _MICROSECONDS or None,
        "timeout_action": "delay" if policy.timeout_action == policy.DELAY else "reject",
    }

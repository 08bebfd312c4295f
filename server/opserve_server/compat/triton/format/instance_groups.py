"""A config.pbtxt's instance_group."""

from opserve_protos.v1 import model_config_pb2 as pb


def instance_count(config: pb.ModelConfig) -> int:
    return sum(max(group.count, 1) for group in config.instance_group) or 1


def device_of(group: pb.InstanceGroup) -> str:
    if group.kind == group.KIND_GPU:
        return f"gpu:{group.gpus[0] if group.gpus else 0}"
    return "cpu" if group.kind == group.KIND_CPU else "auto"

"""Which requests share a batch, by Triton's rules. A model that takes a whole batch may rely on them."""

from collections.abc import Sequence

from opserve_protos.v1 import model_config_pb2 as pb
from opserve_server.ops.interface import Tensors


def merges(config: pb.ModelConfig) -> bool:
    return config.max_batch_size > 0 and (config.HasField("dynamic_batching") or config.HasField("sequence_batching"))


def rows_of(config: pb.ModelConfig, inputs: Tensors) -> int:
    return next((len(array) for array in inputs.values() if config.max_batch_size), 1)


def first_batch(config: pb.ModelConfig, requests: Sequence[Tensors]) -> list[int]:
    """The places of the first request and of those that may join it. Only ragged inputs may differ in shape."""
    ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}

    def shapes(inputs: Tensors) -> dict[str, tuple[int, ...]]:
        return {name: () if name in ragged else array.shape[1:] for name, array in inputs.items()}

    places, room = list[int](), config.max_batch_size
    for place, inputs in enumerate(requests if merges(config) else requests[:1]):
        if not places or (rows_of(config, inputs) <= room and shapes(inputs) == shapes(requests[0])):
            places.append(place)
            room -= rows_of(config, inputs)
    return places

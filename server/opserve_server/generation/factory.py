"""Chooses the ModelRunner for a model, and says how much memory there is for its cache."""

from opserve_server.base import machine
from opserve_server.base.config.schema import ModelSettings
from opserve_server.generation.cuda import Gpu
from opserve_server.generation.decoder import Decoder
from opserve_server.generation.encoder_decoder import EncoderDecoder
from opserve_server.generation.model_runner import ModelRunner
from opserve_server.generation.sharding.decoder import ShardedDecoder
from opserve_server.runtime.files import LocalModel
from opserve_server.runtime.graph import read_graph
from opserve_server.runtime.session import Placement


def open_runner(model: LocalModel, settings: ModelSettings, placement: Placement) -> ModelRunner:
    """Raises StartupError."""
    if settings.tensor_parallel_size > 1:
        return ShardedDecoder(model, settings, placement)
    if model.encoder_files:
        encoder, first_step = map(read_graph, model.encoder_files)
        return EncoderDecoder(encoder, first_step, read_graph(model.onnx_file), placement)
    return Decoder(read_graph(model.onnx_file), placement)


def free_memory(placement: Placement, taken_bytes: int) -> tuple[int, str]:
    """Bytes, and whose they are. `taken_bytes` is what loading the model took."""
    if placement.device != "cpu":
        return Gpu(placement.device).free_bytes(), placement.device
    limits = [(placement.memory_limit - taken_bytes, "the model's memory_limit")] if placement.memory_limit else []
    return min([machine.free_memory(), *limits])

"""Runs a decoder as onnxruntime-genai's builder exports it: GroupQueryAttention over a cache that stays in place."""

from collections.abc import Sequence

import numpy as np
import onnx

from opserve_protos.dtypes import Array
from opserve_protos.wording import listed
from opserve_server.base.errors import StartupError
from opserve_server.generation.cache_check import CacheCheck, verifies_soundly
from opserve_server.generation.edited_graphs import open_edited, open_rewired
from opserve_server.generation.half_attention import attend_at_half, cache_dtype, needs_half
from opserve_server.generation.kv_cache import BoundSession, Cache
from opserve_server.generation.logit_positions import POSITIONS, choose_positions
from opserve_server.generation.model_runner import sound
from opserve_server.runtime.embedding_bounds import id_ranges
from opserve_server.runtime.graph import Graph, attribute
from opserve_server.runtime.session import Placement, open_plain
from opserve_server.runtime.weights import check_weights, is_quantised

_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
# Enough tokens to keep the device busy. The other sequences wait while they are read.
_CPU_CHUNK, _GPU_CHUNK = 64, 512
_ADVICE = "export the model with `opserve convert`"


def attention_nodes(graph: Graph) -> list[onnx.NodeProto]:
    """Those whose cache the graph takes as an input."""
    inputs = {value.name for value in graph.model.graph.input}
    return [node for node in graph.nodes if node.op_type == "GroupQueryAttention" and inputs & set(node.input[3:4])]


class Decoder:
    """A DecoderRunner. Raises StartupError."""

    _cache: Cache
    verifies = _takes_logit_positions = False

    def __init__(self, graph: Graph, placement: Placement) -> None:
        nodes = attention_nodes(graph)
        if not nodes:
            raise StartupError(f"{graph.path.name} has no GroupQueryAttention with a cache; {_ADVICE}")
        self._planes = [pair for node in nodes for pair in zip(node.input[3:5], node.output[1:3], strict=True)]
        inputs = {value.name for value in graph.model.graph.input} - graph.constants.keys()
        inputs -= {past for past, _ in self._planes}
        if not {*_TOKEN_INPUTS[:2]} <= inputs <= {*_TOKEN_INPUTS}:
            raise StartupError(
                f"{graph.path.name} takes {listed(sorted(inputs))} besides its cache; expected {listed(_TOKEN_INPUTS)}"
            )
        self._takes_positions = "position_ids" in inputs
        sizes = {(attribute(node, "kv_num_heads"), _head_size(graph, node)) for node in nodes}
        logits = graph.shape("logits")
        if len(sizes) > 1 or not logits or logits[-1] < 1:
            raise StartupError(f'{graph.path.name} needs layers of one size, and "logits" of a fixed width; {_ADVICE}')
        self._heads, self._head_size = sizes.pop()
        self._exported_type = graph.types[nodes[0].input[3]].tensor_type.elem_type
        self._graph, self._device = graph, placement.device
        self._dtype = cache_dtype(self._exported_type, self._device)
        self.vocabulary = min([logits[-1], *(found.rows for found in id_ranges(graph, "input_ids"))])
        self.token_bytes = len(self._planes) * self._heads * self._head_size * self._dtype.itemsize
        # The CPU's attention takes twice the head size in rows at a time, and rounds a lone row after them differently.
        self.chunk = min(_CPU_CHUNK, 2 * self._head_size) if placement.device == "cpu" else _GPU_CHUNK
        self.precise = self._dtype == np.float32 and not is_quantised(graph)
        # The CPU's kernel for one row adds in another order, and rounding the activations magnifies the difference.
        self.differs_alone = placement.device == "cpu" and is_quantised(graph)
        check_weights(graph)
        self._open(graph, placement)

    def reserve(self, slots: int, length: int) -> None:
        shape = (slots, self._heads, length, self._head_size)
        self._cache = Cache(self._planes, shape, self._dtype, self._device)
        self._check_cache(slots, length)

    def prefill(self, slot: int, tokens: Sequence[int], start: int) -> Array:
        logits: Array = self._run(slot, np.array([tokens], np.int64), np.array([start]))[0, 0]
        return logits

    def verify(self, slot: int, tokens: Sequence[int], start: int) -> Array:
        logits: Array = self._run(slot, np.array([tokens], np.int64), np.array([start]), len(tokens))[0]
        return logits

    def step(self, tokens: Sequence[int], lengths: Sequence[int]) -> Array:
        return self._run(0, np.array(tokens, np.int64)[:, np.newaxis], np.array(lengths))[:, 0]

    def move(self, source: int, target: int, length: int) -> None:
        self.copy(source, target, 0, length)

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        self._cache.copy(source, target, start, stop)

    def swap(self, first: int, second: int, start: int, stop: int) -> None:
        self._cache.swap(first, second, start, stop)

    def holds(self, slot: int) -> bool:
        return True

    def close(self) -> None:
        self._session.close()

    def _open(self, graph: Graph, placement: Placement) -> None:
        if needs_half(self._exported_type, placement.device):
            attend_at_half(model := graph.editable())
            session = open_edited(graph, model, placement)
        elif self.precise:
            choose_positions(graph, model := graph.editable())
            session, self._takes_logit_positions = open_rewired(graph, model, placement), True
        else:
            session = open_plain(graph.path, placement)
        self._session = BoundSession(session, ["logits"])

    def _check_cache(self, slots: int, length: int) -> None:
        # A prompt that is read whole attends only to what that same run computes.
        check = CacheCheck(
            self._graph, self.vocabulary, length, lambda prompt, output: self.prefill(0, prompt + output, 0)
        )
        check.verify(self, slots, self._device)
        self.verifies = self._takes_logit_positions and verifies_soundly(self, length)

    def _run(self, first: int, ids: Array, starts: Array, last: int = 1) -> Array:
        """Gives the logits of each row's `last` positions."""
        positions = starts[:, np.newaxis] + np.arange(ids.shape[1])
        # The graph takes a row's length from the sum of its mask.
        mask = (np.arange(positions.max() + 1) <= positions[:, -1:]).astype(np.int64)
        feed = {"input_ids": ids, "attention_mask": mask}
        if self._takes_positions:
            feed["position_ids"] = positions
        if self._takes_logit_positions:
            feed[POSITIONS] = np.arange(-last, 0)
        return sound(self._logits(first, len(ids), feed)[:, -last:, : self.vocabulary])

    def _logits(self, first: int, count: int, feed: dict[str, Array]) -> Array:
        return np.asarray(self._session.run(feed, first, count, self._cache)["logits"], np.float32)


def _head_size(graph: Graph, node: onnx.NodeProto) -> int:
    """The builder may leave it open on the cache's inputs."""
    if (size := (graph.shape(node.input[3]) or (-1,))[-1]) > 0:
        return size
    heads = attribute(node, "num_heads") + (0 if node.input[1] else 2 * attribute(node, "kv_num_heads"))
    if (width := (graph.shape(node.input[0]) or (-1,))[-1]) < 1:
        raise StartupError(f"{graph.path.name} does not give the size of its attention heads; {_ADVICE}")
    return int(width // heads)

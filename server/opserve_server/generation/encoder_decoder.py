"""Runs an encoder-decoder as optimum exports it."""

import itertools
import logging
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from opserve_protos.dtypes import Array
from opserve_protos.wording import listed
from opserve_server.base.errors import StartupError
from opserve_server.generation.cache_check import CacheCheck
from opserve_server.generation.edited_graphs import open_edited
from opserve_server.generation.encoder_decoder_graph import (
    ENCODING,
    SOURCE,
    WRITTEN,
    Layout,
    rewrite_first_step,
    rewrite_steps,
)
from opserve_server.generation.half_attention import attend_at_half, cache_dtype, needs_half
from opserve_server.generation.kv_cache import BoundSession, Cache
from opserve_server.generation.model_runner import sound
from opserve_server.runtime.embedding_bounds import id_ranges
from opserve_server.runtime.failures import own_faults
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.int8 import blocks_to_int8, has_8_bit_blocks
from opserve_server.runtime.session import Placement, may_saturate, open_plain
from opserve_server.runtime.weights import check_weights

_log = logging.getLogger(__name__)
_ENCODER_INPUTS = {"input_ids", "attention_mask"}


class EncoderDecoder:
    """A ModelRunner whose prompt is the source. That is read whole and gives no logits, and has a cache of its own.

    So a slot of `length` holds that many tokens of source, and as many of output. Raises StartupError.
    """

    chunk: int

    def __init__(self, encoder: Graph, first_step: Graph, step: Graph, placement: Placement) -> None:
        if (inputs := {value.name for value in encoder.model.graph.input}) != _ENCODER_INPUTS:
            raise StartupError(f"{encoder.path} takes {listed(sorted(inputs))}; expected input_ids and attention_mask")
        for graph in (encoder, first_step, step):
            check_weights(graph)
        logits = step.shape("logits")
        if not logits or logits[-1] < 1:
            raise StartupError(f'{step.path} needs an output "logits" of a fixed width')
        tables = (found.rows for graph in (encoder, step) for found in id_ranges(graph, "input_ids"))
        self.vocabulary = min([logits[-1], *tables])
        self._graphs, self._placement, self._device = (encoder, first_step, step), placement, placement.device
        self._by_row = self._device == "cpu" and any(map(has_8_bit_blocks, step.nodes))
        self._layout = layout = self._open()
        self._dtype = cache_dtype(layout.element_type, placement.device)
        planes = len(layout.own_planes) + len(layout.source_planes)
        self.token_bytes = planes * layout.heads * layout.head_size * self._dtype.itemsize

    def reserve(self, slots: int, length: int) -> None:
        layout, self.chunk = self._layout, length
        check = self._cache_check(length)
        shape = (slots, layout.heads, length, layout.head_size)
        self._own = Cache(layout.own_planes, shape, self._dtype, self._device)
        self._source = Cache(layout.source_planes, shape, self._dtype, self._device)
        # The source whose keys and values each slot holds.
        self._sources: list[Sequence[int]] = [()] * slots
        # The tokens that it has been given since.
        self._outputs: list[list[int]] = [[] for _ in range(slots)]
        try:
            check.verify(self, slots, self._device)
        except StartupError:
            if not self._by_row:
                raise
            self._by_row = False
            self._open()
            check.verify(self, slots, self._device)
            _log.warning("this model needs a scale for each block of its activations, so its int8 is slower than usual")

    def prefill(self, slot: int, tokens: Sequence[int], start: int) -> Array:
        with own_faults():
            planes = self._projection.run(None, {ENCODING: _encode(self._encoder, tokens)})
        self._source.write(slot, [plane[0] for plane in planes])
        self._sources[slot], self._outputs[slot] = tokens, []
        return np.empty(0, np.float32)

    def step(self, tokens: Sequence[int], lengths: Sequence[int]) -> Array:
        source = np.array([len(source) for source in self._sources[: len(tokens)]], np.int64)
        feed = {"input_ids": np.array(tokens, np.int64)[:, np.newaxis], WRITTEN: lengths - source, SOURCE: source}
        for output, written in zip(self._outputs, feed[WRITTEN].tolist(), strict=False):
            del output[written:]
        logits = np.asarray(self._steps.run(feed, 0, len(tokens), self._own, self._source)["logits"], np.float32)
        for output, token in zip(self._outputs, tokens, strict=False):
            output.append(token)
        return sound(logits[:, -1, : self.vocabulary])

    def move(self, source: int, target: int, length: int) -> None:
        """A row's beams mostly move among its own slots, which differ only in their last few tokens."""
        tokens = self._sources[source]
        if self._sources[target] is not tokens:
            self._source.copy(source, target, 0, len(tokens))
            self._sources[target], self._outputs[target] = tokens, []
        output = self._outputs[source][: length - len(tokens)]
        alike = len([*itertools.takewhile(bool, map(operator.eq, output, self._outputs[target]))])
        if alike < len(output):
            self._own.copy(source, target, alike, len(output))
        self._outputs[target] = output

    def close(self) -> None:
        self._steps.close()

    def _open(self) -> Layout:
        encoder, first_step, step = self._graphs
        layout = rewrite_steps(step, model := step.editable())
        if needs_half(layout.element_type, self._device):
            attend_at_half(model)
        self._steps = BoundSession(self._open_edited(step, model, spins=True), ["logits"])
        rewrite_first_step(first_step, model := first_step.editable(), layout)
        self._projection = self._open_edited(first_step, model, spins=False)
        if self._by_row:
            self._encoder = self._open_edited(encoder, encoder.editable(), spins=False)
        else:
            self._encoder = open_plain(encoder.path, self._placement, spins=False)
        return layout

    def _open_edited(self, graph: Graph, model: onnx.ModelProto, *, spins: bool) -> Any:
        if self._by_row:
            blocks_to_int8(model, graph.path.parent)
        return open_edited(graph, model, self._placement, spins=spins, may_saturate=may_saturate(graph))

    def _cache_check(self, length: int) -> CacheCheck:
        """The first step's graph reads a whole output with no cache. It is loaded only for this, and never on a GPU."""
        encoder, first_step, step = self._graphs
        whole = open_plain(first_step.path, replace(self._placement, device="cpu"), spins=False)
        as_stored = open_plain(encoder.path, self._placement, spins=False) if self._by_row else self._encoder

        def uncached(source: list[int], output: list[int]) -> Array:
            with own_faults():
                feed = {"input_ids": np.array([output], np.int64), ENCODING: _encode(as_stored, source)}
                feed["encoder_attention_mask"] = np.ones((1, len(source)), np.int64)
                [logits] = whole.run(["logits"], {value.name: feed[value.name] for value in whole.get_inputs()})
            return np.asarray(logits[0, -1, : self.vocabulary], np.float32)

        return CacheCheck(step, self.vocabulary, length, uncached)


def _encode(encoder: Any, source: Sequence[int]) -> Array:
    ids = np.array([source], np.int64)
    encoding: Array = encoder.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
    return encoding

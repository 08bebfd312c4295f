"""Runs an encoder-decoder as optimum exports it."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.wording import listed
from opserve_server.base.errors import StartupError
from opserve_server.generation.cache_check import CacheCheck
from opserve_server.generation.edited_graphs import editable, open_edited
from opserve_server.generation.encoder_decoder_graph import ENCODING, SOURCE, WRITTEN, rewrite_first_step, rewrite_steps
from opserve_server.generation.half_attention import attend_at_half, cache_dtype, needs_half
from opserve_server.generation.kv_cache import Cache
from opserve_server.generation.model_runner import sound
from opserve_server.runtime.embedding_bounds import id_ranges
from opserve_server.runtime.failures import own_faults
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.session import Placement, open_plain, run_bound
from opserve_server.runtime.weights import check_weights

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
        self._first_step, self._step, self._placement = first_step, step, placement
        self._layout = layout = rewrite_steps(step, model := editable(step))
        if needs_half(layout.element_type, placement.device):
            attend_at_half(model)
        self._steps = open_edited(step, model, placement)
        rewrite_first_step(first_step, model := editable(first_step), layout)
        self._projection = open_edited(first_step, model, placement, spins=False)
        self._encoder = open_plain(encoder.path, placement, spins=False)
        self._device = placement.device
        self._dtype = cache_dtype(layout.element_type, placement.device)
        planes = len(layout.own_planes) + len(layout.source_planes)
        self.token_bytes = planes * layout.heads * layout.head_size * self._dtype.itemsize
        self._binding = functools.cache(self._bind)

    def reserve(self, slots: int, length: int) -> None:
        layout, self.chunk = self._layout, length
        check = self._cache_check(length)
        shape = (slots, layout.heads, length, layout.head_size)
        self._own = Cache(layout.own_planes, shape, self._dtype, self._device)
        self._source = Cache(layout.source_planes, shape, self._dtype, self._device)
        # The source whose keys and values each slot holds.
        self._sources: list[Sequence[int]] = [()] * slots
        check.verify(self, slots, self._device, chunks=False)

    def prefill(self, slot: int, tokens: Sequence[int], start: int) -> Array:
        with own_faults():
            planes = self._projection.run(None, {ENCODING: self._encode(tokens)})
        self._source.write(slot, [plane[0] for plane in planes])
        self._sources[slot] = tokens
        return np.empty(0, np.float32)

    def step(self, tokens: Sequence[int], lengths: Sequence[int]) -> Array:
        source = np.array([len(source) for source in self._sources[: len(tokens)]], np.int64)
        feed = {"input_ids": np.array(tokens, np.int64)[:, np.newaxis], WRITTEN: lengths - source, SOURCE: source}
        return sound(run_bound(self._steps, self._binding(len(tokens)), feed, "logits")[:, -1, : self.vocabulary])

    def move(self, source: int, target: int, length: int) -> None:
        tokens = self._sources[source]
        self._own.copy(source, target, 0, length - len(tokens))
        # A row's beams mostly move among its own slots.
        if self._sources[target] is not tokens:
            self._source.copy(source, target, 0, len(tokens))
            self._sources[target] = tokens

    def close(self) -> None:
        self._binding.cache_clear()

    def _encode(self, source: Sequence[int]) -> Array:
        ids = np.array([source], np.int64)
        encoding: Array = self._encoder.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
        return encoding

    def _cache_check(self, length: int) -> CacheCheck:
        """The first step's graph reads a whole output with no cache. It is loaded only for this, and never on a GPU."""
        whole = open_plain(self._first_step.path, replace(self._placement, device="cpu"), spins=False)

        def uncached(source: list[int], output: list[int]) -> Array:
            with own_faults():
                feed = {"input_ids": np.array([output], np.int64), ENCODING: self._encode(source)}
                feed["encoder_attention_mask"] = np.ones((1, len(source)), np.int64)
                [logits] = whole.run(["logits"], {value.name: feed[value.name] for value in whole.get_inputs()})
            return np.asarray(logits[0, -1, : self.vocabulary], np.float32)

        return CacheCheck(self._step, self.vocabulary, length, uncached)

    def _bind(self, count: int) -> Any:
        binding = self._steps.io_binding()
        binding.bind_output("logits")
        self._own.bind(binding, 0, count)
        self._source.bind(binding, 0, count)
        return binding

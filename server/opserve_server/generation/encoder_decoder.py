"""Runs an encoder-decoder as optimum exports it."""

import functools
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from opserve_protos.dtypes import Array
from opserve_protos.wording import listed
from opserve_server.faults import StartupError
from opserve_server.generation.cache import Cache
from opserve_server.generation.rewriting import ENCODING, SOURCE, WRITTEN, rewrite_first_step, rewrite_steps
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.session import Placement, open_plain, own_faults, run_bound
from opserve_server.runtime.tables import id_ranges
from opserve_server.runtime.weights import check_weights

_ENCODER_INPUTS = {"input_ids", "attention_mask"}
_Result = TypeVar("_Result")


class EncoderDecoder:
    """A Stepper whose prompt is the source. That is read whole and gives no logits, and has a cache of its own.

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
        # The runtime maps these files, and keeps them even once they are unlinked.
        with tempfile.TemporaryDirectory(dir=placement.scratch) as folder:
            self._layout = layout = _rewritten(step, rewrite_steps, Path(folder))
            _rewritten(first_step, functools.partial(rewrite_first_step, layout=layout), Path(folder))
            try:
                self._steps = open_plain(Path(folder, step.path.name), placement)
                self._projection = open_plain(Path(folder, first_step.path.name), placement, spins=False)
            except StartupError as fault:
                raise StartupError(str(fault).replace(folder, str(step.path.parent))) from None
        self._encoder = open_plain(encoder.path, placement, spins=False)
        self._device = placement.device
        self._dtype = onnx.helper.tensor_dtype_to_np_dtype(layout.element_type)
        planes = len(layout.own_planes) + len(layout.source_planes)
        self.token_bytes = planes * layout.heads * layout.head_size * self._dtype.itemsize
        self._binding = functools.cache(self._bind)

    def reserve(self, slots: int, length: int, *, commit: bool) -> None:
        layout, self.chunk = self._layout, length
        shape = (slots, layout.heads, length, layout.head_size)
        self._own = Cache(layout.own_planes, shape, self._dtype, self._device, commit=commit)
        self._source = Cache(layout.source_planes, shape, self._dtype, self._device, commit=commit)
        # The source whose keys and values each slot holds.
        self._sources: list[Sequence[int]] = [()] * slots

    def prefill(self, slot: int, tokens: Sequence[int], start: int) -> Array:
        ids = np.array([tokens], np.int64)
        with own_faults():
            encoding = self._encoder.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
            planes = self._projection.run(None, {ENCODING: encoding})
        self._source.write(slot, [plane[0] for plane in planes])
        self._sources[slot] = tokens
        return np.empty(0, np.float32)

    def step(self, tokens: Sequence[int], lengths: Sequence[int]) -> Array:
        source = np.array([len(source) for source in self._sources[: len(tokens)]], np.int64)
        feed = {"input_ids": np.array(tokens, np.int64)[:, np.newaxis], WRITTEN: lengths - source, SOURCE: source}
        return run_bound(self._steps, self._binding(len(tokens)), feed, "logits")[:, -1, : self.vocabulary]

    def move(self, source: int, target: int, length: int) -> None:
        tokens = self._sources[source]
        self._own.copy(source, target, 0, length - len(tokens))
        # A row's beams mostly move among its own slots.
        if self._sources[target] is not tokens:
            self._source.copy(source, target, 0, len(tokens))
            self._sources[target] = tokens

    def close(self) -> None:
        self._binding.cache_clear()

    def _bind(self, count: int) -> Any:
        binding = self._steps.io_binding()
        binding.bind_output("logits")
        self._own.bind(binding, 0, count)
        self._source.bind(binding, 0, count)
        return binding


def _rewritten(graph: Graph, rewrite: Callable[[Graph, onnx.ModelProto], _Result], folder: Path) -> _Result:
    """Saves it in `folder` with its weights apart, which the runtime can then map instead of reading."""
    model = onnx.load(graph.path, load_external_data=False)
    result = rewrite(graph, model)
    for name in graph.weight_files():
        shutil.copyfile(graph.path.parent / name, folder / name)
    onnx.save(model, folder / graph.path.name, save_as_external_data=True, location=f"{graph.path.stem}.weights")
    return result

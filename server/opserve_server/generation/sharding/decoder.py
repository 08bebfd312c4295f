"""A decoder whose layers are divided among MPI ranks. The worker keeps only the embeddings and the output head."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, Unavailable
from opserve_server.base.config.schema import ModelSettings
from opserve_server.base.errors import StartupError, describe, explaining, without_folders
from opserve_server.generation.decoder import Decoder
from opserve_server.generation.logit_positions import POSITIONS
from opserve_server.generation.sharding.group import Group, GroupEnded, find_launcher
from opserve_server.generation.sharding.layout import WHOLE, Rank, length
from opserve_server.generation.sharding.plan import Plan
from opserve_server.generation.sharding.protocol import Copy, Forward, Load, Reserve
from opserve_server.generation.sharding.stage_sessions import Loader
from opserve_server.generation.sharding.stages import Stages
from opserve_server.runtime.files import LocalModel
from opserve_server.runtime.graph import Graph, read_graph
from opserve_server.runtime.session import Placement

_log = logging.getLogger(__name__)


class ShardedDecoder(Decoder):
    """A ModelRunner. Raises StartupError.

    If a rank dies, so does every slot's cache. Calls that need one of those fail, and a new group is started.
    New prompts wait for it for half of `timeout_s` after the death, and are refused from then on.
    """

    def __init__(self, model: LocalModel, settings: ModelSettings, placement: Placement) -> None:
        self._size, self._patience_s = settings.tensor_parallel_size, settings.timeout_s / 2
        if model.encoder_files:
            raise StartupError(
                f"tensor_parallel_size is {self._size}, but only a decoder can be sharded, not an encoder-decoder"
            )
        # The slots whose cache `_group` holds.
        self._filled: set[int] = set()
        self._replaced = threading.Condition()
        # Why the others are gone.
        self._lost = ""
        self._closed = False
        super().__init__(read_graph(model.onnx_file), placement)

    def reserve(self, slots: int, length: int) -> None:
        self._reserve = Reserve(slots, length)
        self._prepare(self._group, self._reserve)
        self._check_cache(slots, length)
        threading.Thread(target=self._replace_lost_groups, daemon=True).start()

    def prefill(self, slot: int, tokens: Sequence[int], start: int) -> Array:
        if not start:
            self._await_group()
            self._filled.add(slot)
        return super().prefill(slot, tokens, start)

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        self._change(Copy(source, target, start, stop))

    def swap(self, first: int, second: int, start: int, stop: int) -> None:
        self._change(Copy(first, second, start, stop, swap=True))

    def holds(self, slot: int) -> bool:
        return not self._group.cause and slot in self._filled

    def close(self) -> None:
        self._closed = True
        for group in (self._group, self._newest):
            group.end("the model was closed")
            group.wait()

    def _open(self, graph: Graph, placement: Placement) -> None:
        plan = Plan(graph, self._size, self._head_size)
        self._stages = Stages(plan)
        # Guesses can be checked if the head takes nothing but a vector for each position.
        vectors = {name for name in self._stages.returned if len(graph.shape(name) or ()) == 3}
        self._takes_logit_positions = self.precise and vectors.issuperset(self._stages.head.takes)
        self._launcher = find_launcher()
        self._load = Load(graph.path, self._head_size, _placements(placement, self._size))
        if placement.device != "cpu":
            # What has to fit is the largest share, on one GPU.
            self.token_bytes = self.token_bytes // self._heads * length(plan.heads, Rank(0, self._size))
        self._group = self._newest = self._start_group()
        self._lookup = Loader(plan, WHOLE, replace(placement, threads=1)).load(self._stages.lookup, own_threads=True)
        self._head = Loader(plan, WHOLE, placement).load(self._stages.head, own_threads=True)

    def _logits(self, first: int, count: int, feed: dict[str, Array]) -> Array:
        has_past = feed["attention_mask"].sum(axis=1) > feed["input_ids"].shape[1]
        if self._group.cause or not self._filled.issuperset((first + np.flatnonzero(has_past)).tolist()):
            raise _loss(self._group.cause or self._lost)
        values = feed | self._lookup.run(feed, first, count)
        try:
            values |= self._group.ask(Forward(first, count, {name: values[name] for name in self._stages.sent}))
        except GroupEnded as ended:
            raise _loss(str(ended)) from None
        if len(positions := feed.get(POSITIONS, ())) > 1:
            # The head may give logits only for each row's last position, so every position becomes a row.
            values |= {name: values[name][0, positions, np.newaxis] for name in self._stages.returned}
            return np.asarray(self._head.run(values, first, count)["logits"], np.float32).swapaxes(0, 1)
        return np.asarray(self._head.run(values, first, count)["logits"], np.float32)

    def _change(self, change: Copy) -> None:
        """If a slot is lost, the step that needs its copy is what fails."""
        moves = {change.target: change.source} | ({change.source: change.target} if change.swap else {})
        whole = {to for to, origin in moves.items() if self.holds(origin) and (not change.start or self.holds(to))}
        self._filled -= moves.keys()
        if whole:
            with contextlib.suppress(GroupEnded):
                self._group.ask(change)
                self._filled |= whole

    def _await_group(self) -> None:
        """Only here does the caller's thread take up a new group, and forget what the old one held."""
        if not self._group.cause:
            return
        self._lost = self._group.cause
        self._filled.clear()
        with self._replaced:
            while self._newest.cause:
                left_s = self._newest.ended_at + self._patience_s - time.monotonic()
                if not self._replaced.wait(left_s):
                    cause = without_folders(self._newest.cause)
                    raise Unavailable(f"the model's ranks are being restarted, because {cause}")
            self._group = self._newest

    def _replace_lost_groups(self) -> None:
        while (cause := self._newest.wait()) and not self._closed:
            _log.error("%s; restarting the ranks", cause)
            try:
                group = self._start_group()
                self._prepare(group, self._reserve)
            except Exception as fault:
                # The server knows how to back off from a worker that keeps dying, and reports the model as unready.
                _log.error("the ranks cannot be restarted: %s", describe(fault))
                os._exit(1)
            with self._replaced:
                self._newest = group
                self._replaced.notify()
            _log.info("the ranks are back")
        self._newest.end("the model was closed")

    def _start_group(self) -> Group:
        group = Group(self._launcher, self._size)
        self._prepare(group, self._load)
        return group

    @staticmethod
    def _prepare(group: Group, message: Load | Reserve) -> None:
        with explaining("while its ranks were loading, ", catch=GroupEnded):
            group.ask(message)


def _placements(placement: Placement, size: int) -> tuple[Placement, ...]:
    """The ranks share the threads. Each has a GPU of its own, counting from the model's."""
    kind, _, first = placement.device.partition(":")
    devices = [f"{kind}:{int(first) + number}" if first else kind for number in range(size)]
    return tuple(replace(placement, device=device, threads=max(placement.threads // size, 1)) for device in devices)


def _loss(cause: str) -> Internal:
    return Internal(f"the generation was lost, because {without_folders(cause)}; send the request again")

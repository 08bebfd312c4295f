"""Cuts a decoder's graph wherever the ranks have to sum, since the runtime has no operator for that."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from opserve_protos.wording import shown
from opserve_server.generation.decoder import attention_nodes
from opserve_server.generation.sharding.plan import Plan
from opserve_server.runtime.graph import names_read, node_label, upstream

_LOOKUPS = ("Gather", "GatherBlockQuantized")
_LAST = sys.maxsize
# Their matrices are tables of positions.
_ROTARY = ("GroupQueryAttention", "RotaryEmbedding")


@dataclass(frozen=True)
class Stage:
    """Nodes that run with no word from another process. Each goes by the name of its first output."""

    nodes: frozenset[str]
    weights: tuple[str, ...]
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    # What it takes that no later stage does.
    spent: tuple[str, ...]
    # Each cache's input and output name.
    planes: tuple[tuple[str, str], ...]


class Stages:
    """The worker runs `lookup`, every rank runs each of `layers`, and the worker runs `head`. Raises StartupError."""

    def __init__(self, plan: Plan) -> None:
        self._plan, graph = plan, plan.graph
        self._planes = {
            node.output[0]: tuple(zip(node.input[3:5], node.output[1:3], strict=True))
            for node in attention_nodes(graph)
        }
        self._known = {name for node in graph.model.graph.node for name in node.output}
        self._known |= {value.name for value in graph.model.graph.input}
        self._known |= {tensor.name for tensor in graph.model.graph.initializer}
        # The stage after which each value is whole. Those that follow from constants alone have none.
        self._ready = {value.name: 0 for value in graph.model.graph.input if value.name not in graph.constants}
        members = self._assign()
        if not members[0] or "logits" not in self._ready:
            plan.refuse('it does not go from a lookup of "input_ids", through its layers, to "logits"')

        stages: list[Stage] = []
        needed = {"logits"}
        for nodes in reversed(members):
            stages.insert(0, self._stage(nodes, needed))
            needed.update(stages[0].takes)
        self.lookup, *self.layers, self.head = stages
        self._check_nothing_is_left_whole()
        from_ranks = {name for stage in self.layers for name in stage.gives}
        # What the worker sends to every rank, and what the first rank sends back.
        self.sent = {name for stage in self.layers for name in stage.takes} - from_ranks
        self.returned = from_ranks.intersection(self.head.takes)
        uses = Counter(name for stage in self.layers for name in stage.weights if len(graph.shape(name) or ()) > 1)
        # A rank keeps one copy of these for all its stages.
        self.common = {name for name, count in uses.items() if count > 1}

    def _assign(self) -> list[list[onnx.NodeProto]]:
        """A node runs as soon as it can, unless no layer needs it."""
        nodes, sums = self._plan.graph.model.graph.node, self._plan.sums
        for_layers = upstream(nodes, sums, self._reads)
        members: dict[int, list[onnx.NodeProto]] = defaultdict(list)
        for node in nodes:
            if reached := [self._ready[name] for name in self._reads(node) if name in self._ready]:
                if for_layers.isdisjoint(node.output):
                    place = _LAST
                else:
                    place = 0 if node.op_type in _LOOKUPS and node.input[1] == "input_ids" else max(1, *reached)
                self._ready |= {name: place + (name in sums) for name in node.output}
                members[place].append(node)
        return [members[place] for place in sorted({0, *members})]

    def _stage(self, members: list[onnx.NodeProto], needed: set[str]) -> Stage:
        graph = self._plan.graph
        nodes = {node.output[0]: node for node in members}
        made = [name for node in members for name in node.output if name]
        reads = list(dict.fromkeys(name for node in members for name in self._reads(node)))
        # Each stage works out for itself what follows from constants.
        for name in reads:
            if name not in self._ready and (node := graph.producers.get(name)) and node.output[0] not in nodes:
                nodes[node.output[0]] = node
                reads += [read for read in self._reads(node) if read not in reads]
        planes = tuple(plane for name in nodes for plane in self._planes.get(name, ()))
        inner = {*made, *(past for past, _ in planes)}
        takes = tuple(name for name in reads if name in self._ready and name not in inner)
        return Stage(
            nodes=frozenset(nodes),
            weights=tuple(name for name in reads if name not in self._ready and name not in graph.producers),
            takes=takes,
            gives=tuple(name for name in made if name in needed),
            spent=tuple(name for name in takes if name not in needed),
            planes=planes,
        )

    def _reads(self, node: onnx.NodeProto) -> Iterator[str]:
        """Without the names that are its subgraphs' own."""
        return (name for name in names_read(node) if name and name in self._known)

    def _check_nothing_is_left_whole(self) -> None:
        """Otherwise every rank could load most of a model without a word."""
        graph = self._plan.graph
        for stage in self.layers:
            for name in stage.weights:
                shape, reader = graph.shape(name) or (), graph.consumers[name][0]
                is_matrix = sum(size > 1 for size in shape) > 1 and reader.op_type not in _ROTARY
                if is_matrix and name not in self._plan.cuts and name not in self._plan.routing:
                    self._plan.refuse(
                        f"every rank would hold all of {shown(name)}, of shape {list(shape)}, since the "
                        f"{node_label(reader)} is not part of a plain attention, MLP or mixture of experts"
                    )

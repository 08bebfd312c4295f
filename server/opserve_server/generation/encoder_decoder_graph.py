"""Rewrites the graph that takes an encoder-decoder's steps, so that rows of any lengths can share a step.

As optimum exports it, the graph copies its whole cache at each step, and all rows must be equally far along. Here each
attention becomes a GroupQueryAttention over a cache that stays in place. The rest of the graph runs as if every row
were as long as the longest, and what it makes of that length, a bias or a position's embedding, is shifted for each.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from onnx.helper import make_node

from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.runtime.graph import Graph, attribute, upstream

# The rewritten graph's inputs besides ids and the cache: how many tokens each row has of its output, and of its source.
WRITTEN, SOURCE = "our_written", "our_source"
ENCODING = "encoder_hidden_states"
_KEYS = re.compile(r"past_key_values\.\d+\.(decoder|encoder)\.key")
_PAST_SHAPE, _PRESENT_SHAPE = "our_past_shape", "our_present_shape"
# Each of its names gets the prefix "our_".
_PRELUDE = """prelude (int64[rows] written, int64[rows] source) => () <
    int64 zero = {0}, int64 one = {1}, int64[1] ones = {1}, int64[1] heads = {HEADS}, int64[1] head = {HEAD},
    int64[2] column = {-1, 1}, int64[4] stack = {-1, 1, 1, 1},
    int64[3] joined = {-1, 1, WIDTH}, int64[4] split = {0, HEADS, 1, HEAD}, int64[2] no_tokens = {0, WIDTH}
> {
    rows = Shape(written)
    longest = ReduceMax(written)
    next = Add(longest, one)
    past_shape = Concat <axis = 0> (rows, heads, longest, head)
    present_shape = Concat <axis = 0> (rows, heads, next, head)
    behind = Sub(longest, written)
    lag = Reshape(behind, column)

    count = Squeeze(next)
    places = Range(zero, count, one)
    lags = Reshape(behind, stack)
    moved = Add(places, lags)
    within = Min(moved, longest)
    bias_shape = Concat <axis = 0> (rows, heads, ones, next)
    bias_places = Expand(within, bias_shape)

    decoder_last = Cast <to = 6> (written)
    decoder_total = Cast <to = 6> (count)
    source_last = Sub(source, one)
    source_total = ReduceMax <keepdims = 0> (source)
    encoder_last = Cast <to = 6> (source_last)
    encoder_total = Cast <to = 6> (source_total)
    nothing_shape = Concat <axis = 0> (rows, no_tokens)
    floats = ConstantOfShape(nothing_shape)
    nothing = Cast <to = TYPE> (floats)
}"""


@dataclass(frozen=True)
class Layout:
    """A rewritten graph's cache. Each plane has its name as an input, and as an output."""

    own_planes: list[tuple[str, str]]
    source_planes: list[tuple[str, str]]
    heads: int
    head_size: int
    element_type: int


def _present_of(past: str) -> str:
    return past.replace("past_key_values", "present")


def rewrite_steps(graph: Graph, model: onnx.ModelProto) -> Layout:
    """Edits `model`, which is `graph` with its weights. Raises StartupError."""
    keys = [found for value in model.graph.input if (found := _KEYS.fullmatch(value.name))]
    forms = {(graph.shape(key[0]) or ())[1::2] for key in keys}
    if len(forms) != 1 or len(form := forms.pop()) != 2 or min(form) < 1:
        raise _unfamiliar(graph, "its cache is not of one fixed size for all layers")
    heads, head_size = form
    element_type = graph.types[keys[0][0]].tensor_type.elem_type
    planes: dict[str, list[tuple[str, str]]] = {"decoder": [], "encoder": []}
    replaced: dict[str, list[onnx.NodeProto]] = {}
    for key in keys:
        pasts = [key[0], key[0].removesuffix("key") + "value"]
        planes[key[1]] += [(past, _present_of(past)) for past in pasts]
        replaced |= _attention(graph, pasts, key[1], heads)
    for past, present in planes["decoder"]:
        replaced[present] = []
        for name, shape in ((past, _PAST_SHAPE), (present, _PRESENT_SHAPE)):
            for node in graph.consumers.get(name, ()):
                if node.op_type == "Shape" and not node.attribute:
                    replaced[node.output[0]] = [make_node("Identity", [shape], node.output)]

    sizes = {"HEADS": heads, "HEAD": head_size, "WIDTH": heads * head_size, "TYPE": element_type}
    prelude = onnx.parser.parse_graph(re.sub(r"\b[A-Z]{4,}\b", lambda word: str(sizes[word[0]]), _PRELUDE))
    onnx.compose.add_prefix_graph(prelude, "our_", inplace=True)
    nodes = [new for node in model.graph.node for new in replaced.get(node.output[0], [node])]
    model.graph.input.extend(prelude.input)
    model.graph.initializer.extend(prelude.initializer)
    if all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    both = [*planes["decoder"], *planes["encoder"]]
    _keep_only(
        model, ["logits", *(present for _, present in both)], [*prelude.node, *_with_own_positions(graph, nodes)]
    )
    _check_inputs(graph, model, {"input_ids", WRITTEN, SOURCE, *dict(both)})
    return Layout(planes["decoder"], planes["encoder"], heads, head_size, element_type)


def rewrite_first_step(graph: Graph, model: onnx.ModelProto, layout: Layout) -> None:
    """Leaves of `model` only what makes one source's keys and values from its encoding. Raises StartupError."""
    presents = [present for _, present in layout.source_planes]
    splits = {graph.producers[present].input[0] for present in presents if present in graph.producers}
    # They would ask the decoder's own layers for the number of rows.
    for node in model.graph.node:
        if node.op_type == "Reshape" and node.output[0] in splits:
            node.input[1] = "our_one_source"
    shape = [1, -1, layout.heads, layout.head_size]
    model.graph.initializer.append(onnx.helper.make_tensor("our_one_source", onnx.TensorProto.INT64, [4], shape))
    _keep_only(model, presents, list(model.graph.node))
    _check_inputs(graph, model, {ENCODING})


def _check_inputs(graph: Graph, model: onnx.ModelProto, expected: set[str]) -> None:
    if odd := {value.name for value in model.graph.input} ^ expected:
        raise _unfamiliar(graph, f"it does not use {listed(sorted(odd))} as we expect")


def _keep_only(model: onnx.ModelProto, outputs: Sequence[str], nodes: Sequence[onnx.NodeProto]) -> None:
    """Give `model` these outputs, and those of `nodes`, its inputs and its weights that they need."""
    graph, needed = model.graph, upstream(nodes, outputs, lambda node: node.input)
    kept = [node for node in nodes if needed.intersection(node.output)]
    del graph.node[:], graph.output[:], graph.value_info[:]
    graph.node.extend(kept)
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    for entries in (graph.input, graph.initializer):
        for place in reversed(range(len(entries))):
            if entries[place].name not in needed:
                del entries[place]


def _attention(graph: Graph, pasts: list[str], side: str, heads: int) -> dict[str, list[onnx.NodeProto]]:
    """The nodes that take the place of the one that ends this attention, by that one's output."""
    presents = [_present_of(past) for past in pasts]
    keys, values = presents if side == "decoder" else pasts
    unfamiliar = _unfamiliar(graph, f"the attention over {shown(pasts[0])} has a form that we do not know")
    scale = 1.0

    def behind(name: str, *op_types: str) -> onnx.NodeProto:
        """The node of such a type that gives `name`, but for casts and constant factors."""
        nonlocal scale
        while node := graph.producers.get(name):
            if node.op_type in op_types:
                return node
            if node.op_type == "Mul" and (factor := graph.value(node.input[1])) is not None and factor.size == 1:
                scale *= float(factor.item())
            elif node.op_type not in ("Cast", "Identity"):
                break
            name = node.input[0]
        raise unfamiliar

    last = next((node for node in graph.consumers.get(values, ()) if node.op_type == "MatMul"), None)
    if last is None:
        raise unfamiliar
    scores, bias = behind(behind(last.input[0], "Softmax").input[0], "Add", "MatMul"), None
    if scale != 1:
        raise unfamiliar
    if scores.op_type == "Add":
        scores, bias = behind(scores.input[0], "MatMul"), scores.input[1]
    turned = behind(scores.input[1], "Transpose")
    if turned.input[0] != keys or attribute(turned, "perm") != [0, 1, 3, 2]:
        raise unfamiliar

    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: int) -> str:
        nodes.append(make_node(op_type, inputs, [f"{pasts[0]}/{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def joined(name: str) -> str:
        """One token's heads lie in memory as they did before the graph split them."""
        while (node := graph.producers.get(name)) and _only_regroups(node):
            name = node.input[0]
        return add("Reshape", name, "our_joined")

    inputs = [joined(scores.input[0])]
    if side == "decoder":
        inputs += [joined(behind(present, "Concat").input[1]) for present in presents]
    else:
        inputs += ["our_nothing", "our_nothing"]
    inputs += [*pasts, f"our_{side}_last", f"our_{side}_total"]
    # Over the source, the bias only hides padding, and a row now has none.
    if bias and side == "decoder":
        inputs += ["", "", "", add("GatherElements", add("Expand", bias, "our_bias_shape"), "our_bias_places", axis=3)]
    seen = f"{pasts[0]}/seen"
    attention = make_node(
        "GroupQueryAttention",
        inputs,
        [seen, *presents],
        domain="com.microsoft",
        num_heads=heads,
        kv_num_heads=heads,
        scale=scale,
    )
    replaced = {last.output[0]: [*nodes, attention, make_node("Reshape", [seen, "our_split"], last.output)]}
    for turn in filter(_only_regroups, graph.consumers.get(last.output[0], ())):
        for node in graph.consumers.get(turn.output[0], ()):
            if node.op_type == "Reshape":
                replaced[node.output[0]] = [make_node("Reshape", [seen, node.input[1]], node.output)]
    return replaced


def _only_regroups(node: onnx.NodeProto) -> bool:
    """Whether it leaves the values of a single token in their order."""
    return node.op_type == "Reshape" or (node.op_type == "Transpose" and attribute(node, "perm") == [0, 2, 1, 3])


def _with_own_positions(graph: Graph, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Shifts each look-up of a position in a table. The length may reach the logits in no other way."""

    def values_of(node: onnx.NodeProto) -> Sequence[str]:
        return [] if node.op_type == "Shape" else node.input[:3]

    def counts(names: set[str]) -> bool:
        return not names.isdisjoint((_PAST_SHAPE, _PRESENT_SHAPE))

    flowing = upstream(nodes, ["logits"], values_of)
    tables = [node for node in nodes if node.op_type == "Gather" and node.input[0] in graph.constants]
    positions = {
        node.output[0]
        for node in tables
        if node.output[0] in flowing and counts(upstream(nodes, node.input[1:], values_of))
    }
    if counts(upstream(nodes, ["logits"], lambda node: [] if node.output[0] in positions else values_of(node))):
        raise _unfamiliar(graph, "it uses positions in a way that we do not know")
    shifted = []
    for node in nodes:
        if (name := node.output[0]) in positions:
            shifted += [
                make_node("Reshape", [node.input[1], "our_column"], [f"{name}/longest"]),
                make_node("Sub", [f"{name}/longest", "our_lag"], [f"{name}/own"]),
                make_node("Gather", [node.input[0], f"{name}/own"], [name]),
            ]
        else:
            shifted.append(node)
    return shifted


def _unfamiliar(graph: Graph, why: str) -> StartupError:
    return StartupError(f"cannot generate with {graph.path}: {why}; export a T5 or a BART with `opserve convert`")

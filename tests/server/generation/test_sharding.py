"""Planning and cutting a decoder. Threads stand in for the ranks, so there is no MPI here."""

import copy
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_server.base.errors import StartupError
from opserve_server.generation.sharding.group import find_launcher
from opserve_server.generation.sharding.layout import WHOLE, Rank, Units, share
from opserve_server.generation.sharding.plan import Plan
from opserve_server.generation.sharding.protocol import Forward, Load, Reserve
from opserve_server.generation.sharding.shard import Shard
from opserve_server.generation.sharding.stage_sessions import Loader
from opserve_server.generation.sharding.stages import Stages
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.session import Placement
from tests.support import generators, models
from tests.support.translators import save_translator

# Six heads of size 16, which share three key-value heads.
HEAD = 16
CPU = Placement("cpu", 1)
SHAPES = {
    **{"table": (50, 32), "head": (32, 50), "cos": (8, 8), "sin": (8, 8), "head_scale": (HEAD,)},
    **{"qkv": (32, 192), "qkv_bias": (192,), "wq": (32, 96), "wk": (32, 48), "wv": (32, 48), "o": (96, 32)},
    **{"gate": (32, 160), "up": (32, 160), "gate_up": (32, 320), "up_bias": (160,), "down": (160, 32)},
    **{"down_bias": (32,), "experts": (32, 32), "wide_scale": (96,)},
    **{"router": (32, 5), "opening": (5, 96, 32), "closing": (5, 32, 48), "closing_bias": (5, 32)},
}


def attention(queries, keys="", values="", *, rotates=1):
    return f"""
        seen, new_keys, new_values = com.microsoft.GroupQueryAttention
            <num_heads = 6, kv_num_heads = 3, do_rotary = {rotates}>
            ({queries}, {keys}, {values}, keys, values, last, total{", cos, sin" * rotates})
        mixed = MatMul(seen, o)"""


SEPARATE = "q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv) "
PACKED = "packed = MatMul(x, qkv)" + attention("packed")
GATED = """g = MatMul(y, gate)  s = Sigmoid(g)  silu = Mul(g, s)  u = MatMul(y, up)  inner = Mul(silu, u)
    lowered = MatMul(inner, down)"""
MIXTURE = """scores = MatMul(y, router)  routes = Flatten <axis = 2> (scores)
    lowered = com.microsoft.MoE <k = 2, activation_type = "swiglu", swiglu_fusion = 1> (y, routes, opening, , closing)
"""
LAYERS = {
    "llama": (PACKED, GATED),
    "biases": (
        "raw = MatMul(x, qkv)  packed = Add(raw, qkv_bias)" + attention("packed"),
        "u = MatMul(y, up)  b = Add(u, up_bias)  inner = Gelu(b)  d = MatMul(inner, down)  lowered = Add(d, down_bias)",
    ),
    "rotation outside attention": (
        SEPARATE
        + "rq = com.microsoft.RotaryEmbedding <num_heads = 6> (q, zero, cos, sin) "
        + "rk = com.microsoft.RotaryEmbedding (k, zero, cos, sin)"
        + attention("rq", "rk", "v", rotates=0),
        GATED,
    ),
    "norm by head": (
        """packed = MatMul(x, qkv)  q, k, v = Split <axis = -1> (packed, widths)  heads = Reshape(q, by_head)
        normed = SimplifiedLayerNormalization <axis = -1> (heads, head_scale)  nq = Reshape(normed, by_token)"""
        + attention("nq", "k", "v"),
        GATED,
    ),
    "gate and up in one matrix": (
        PACKED,
        """both = MatMul(y, gate_up)  g, u = Split <axis = -1, num_outputs = 2> (both)  s = Tanh(g)  inner = Mul(s, u)
        lowered = MatMul(inner, down)""",
    ),
    "attention and MLP side by side": (PACKED, GATED.replace("(y,", "(x,")),
}


def decoder(attention=PACKED, mlp=GATED, **shapes):
    text = f"""
        (int64[1, n] input_ids, int32[1] last, int32 total, float[1, 3, p, 16] keys, float[1, 3, p, 16] values)
        => (float[1, n, 50] logits, float[1, 3, t, 16] new_keys, float[1, 3, t, 16] new_values)
        <int64[1] zero = {{0}}, int64[3] widths = {{96, 48, 48}}, int64[3] by_head = {{0, -1, 16}},
         int64[3] by_token = {{0, -1, 96}}> {{
        x = Gather(table, input_ids)  {attention}  y = Add(x, mixed)  {mlp}  z = Add(y, lowered)
        logits = MatMul(z, head) }}"""
    weights = {name: shape for name, shape in (SHAPES | shapes).items() if re.search(rf"\b{name}\b", text)}
    return models.build(text, **generators.random_weights(0, **weights))


def quantised(model, block, *, zero_points):
    """Random 4-bit weights take the place of its projections'."""
    random = np.random.default_rng(0)
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "MatMul":
            name, (rows, columns) = node.input[1], shapes[node.input[1]]
            blocks = -(-rows // block)
            parts = {
                "bits": random.integers(256, size=(columns, blocks, block // 2), dtype=np.uint8),
                "scales": random.random(columns * blocks, np.float32) / 20,
                "zeros": random.integers(256, size=(columns, -(-blocks // 2)), dtype=np.uint8),
            }
            parts = {f"{name}_{kind}": array for kind, array in parts.items() if zero_points or kind != "zeros"}
            call = f"com.microsoft.MatMulNBits <K = {rows}, N = {columns}, bits = 4, block_size = {block}>"
            body = f"() => () {{ {node.output[0]} = {call} ({node.input[0]}, {', '.join(parts)}) }}"
            replacement = models.build(body, **parts).graph
            node.CopyFrom(replacement.node[0])
            model.graph.initializer.extend(replacement.initializer)
    return model


def sharded_logits(file, size, feeds):
    barrier, terms = threading.Barrier(size, timeout=60), {}
    plan = Plan(Graph(file), size, HEAD)
    stages, loader = Stages(plan), Loader(plan, WHOLE, CPU)
    lookup, head = (loader.load(stage, own_threads=True) for stage in (stages.lookup, stages.head))
    runs = [feed | lookup.run(feed, 0, 1) for feed in feeds]

    def rank(number):
        def add_up(array):
            terms[number] = array.copy()
            barrier.wait()
            array[:] = sum(terms.values())
            barrier.wait()

        shard = Shard(Load(file, HEAD, (CPU,) * size), number, add_up)
        shard.obey(Reserve(1, 8))
        return [copy.deepcopy(shard.obey(Forward(0, 1, {name: run[name] for name in stages.sent}))) for run in runs]

    with ThreadPoolExecutor(size) as threads:
        answers, *_ = threads.map(rank, range(size))
    return [head.run(run | answer, 0, 1)["logits"] for run, answer in zip(runs, answers, strict=True)]


def assert_shards_agree(model, size, folder, **saving):
    """A rank replays a run whose shapes it has seen, so some come again, with other tokens."""
    feeds, expected, keys, values = [], [], *np.zeros((2, 1, 3, 0, HEAD), np.float32)
    for ids in ([3, 1], [4], [15, 9], [2], [6], [5]):
        total = keys.shape[2] + len(ids)
        feed = {"input_ids": np.array([ids]), "last": np.int32([total - 1]), "total": np.array(total, np.int32)}
        whole = models.direct(model, feed | {"keys": keys, "values": values})
        keys, values = whole["new_keys"], whole["new_values"]
        feeds.append(feed)
        expected.append(whole["logits"])
    file = models.save(model, folder / "model.onnx", **saving)
    np.testing.assert_allclose(np.hstack(sharded_logits(file, size, feeds)), np.hstack(expected), rtol=1e-4, atol=1e-4)


@pytest.fixture
def refusal(tmp_path):
    def message(model, size=2):
        with pytest.raises(StartupError) as refused:
            Stages(Plan(Graph(models.save(model, tmp_path / "model.onnx")), size, HEAD))
        return str(refused.value)

    return message


def test_each_stretch_is_dealt_out_and_the_first_ranks_take_what_is_left_over():
    layout = (Units(3, 10), Units(3, 2))
    assert share(layout, Rank(0, 2)) == [slice(0, 20), slice(30, 34)]
    assert share(layout, Rank(1, 2)) == [slice(20, 30), slice(34, 36)]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_ranks_together_give_the_whole_models_logits(kind, size, tmp_path):
    assert_shards_agree(decoder(*LAYERS[kind]), size, tmp_path, save_as_external_data=size == 2)


@pytest.mark.parametrize(("block", "zero_points"), [(32, False), (16, True)])
def test_so_do_those_of_a_quantised_model(block, zero_points, tmp_path):
    assert_shards_agree(quantised(decoder(), block, zero_points=zero_points), 2, tmp_path, save_as_external_data=True)


def test_a_rank_holds_its_share_of_the_layers_and_none_of_the_embeddings(tmp_path):
    plan = Plan(Graph(models.save(decoder(), tmp_path / "model.onnx")), 3, HEAD)
    held = {name for stage in Stages(plan).layers for name in stage.weights} - {"cos", "sin"}
    shapes = {name: plan.cuts[name].shape_on(Rank(2, 3)) for name in held}
    assert shapes == {"qkv": (32, 64), "o": (32, 32), "gate": (32, 53), "up": (32, 53), "down": (53, 32)}


def test_each_rank_holds_a_share_of_every_expert(tmp_path):
    assert_shards_agree(decoder(PACKED, MIXTURE), 3, tmp_path)
    cuts = Plan(Graph(tmp_path / "model.onnx"), 3, HEAD).cuts
    assert [cuts[name].shape_on(Rank(1, 3)) for name in ("opening", "closing")] == [(5, 32, 32), (5, 32, 16)]


@pytest.mark.parametrize(
    ("size", "width", "cure"),
    [(2, 48, "sizes that would work are 1 and 3"), (6, 48, "are 1 and 3"), (3, 40, "only size that would work is 1")],
)
def test_a_mixture_is_refused_unless_its_heads_and_its_experts_divide(refusal, size, width, cure):
    message = refusal(decoder(PACKED, MIXTURE, opening=(5, 2 * width, 32), closing=(5, 32, width)), size)
    assert f"it has 3 key-value heads and 5 experts of width {width}, " in message
    assert message.endswith(cure)


def test_experts_whose_bias_every_rank_would_add_are_refused(refusal):
    biased = MIXTURE.replace("closing)", "closing, closing_bias)")
    assert 'the MoE node "lowered" does not store its experts as' in refusal(decoder(PACKED, biased), 3)


def test_too_many_ranks_are_refused_with_the_head_counts_and_the_sizes_that_would_work(refusal):
    assert refusal(decoder(), 4) == (
        "tensor_parallel_size is 4, but model.onnx cannot be sharded: it has 6 attention heads and 3 key-value heads "
        "of size 16, and each rank needs a key-value head; the sizes that would work are 1 to 3, of which 1 and 3 give "
        "equal shares"
    )


@pytest.mark.parametrize(
    ("kind", "weight", "shape", "expected"),
    [
        ("llama", "qkv", (32, 176), [32, 192]),
        ("llama", "qkv", (31, 192), [32, 192]),
        ("llama", "o", (80, 32), [96, 32]),
        ("biases", "qkv_bias", (96,), [192]),
        ("rotation outside attention", "wk", (32, 96), [32, 48]),
        ("gate and up in one matrix", "gate_up", (32, 256), [32, 320]),
    ],
)
def test_a_weight_of_the_wrong_shape_is_named_with_both_shapes(refusal, kind, weight, shape, expected):
    message = refusal(decoder(*LAYERS[kind], **{weight: shape}))
    assert f'the weight "{weight}" has shape {list(shape)}; expected {expected}, for ' in message


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("length", "1000", 'the weight "o" has 1000 bytes; its shape, [96, 32], needs 12288'),
        ("location", "../other.data", 'its weights file "../other.data" lies outside its folder'),
    ],
)
def test_a_weight_that_is_stored_wrongly_is_refused(refusal, tmp_path, key, value, cause):
    model = decoder()
    models.save(model, tmp_path / "stored.onnx", save_as_external_data=True)
    [weight] = [tensor for tensor in model.graph.initializer if tensor.name == "o"]
    [entry] = [entry for entry in weight.external_data if entry.key == key]
    entry.value = value
    assert cause in refusal(model)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (
            (SEPARATE + "nq = SimplifiedLayerNormalization (q, wide_scale)" + attention("nq", "k", "v"), GATED),
            'the SimplifiedLayerNormalization node "nq" cannot work on one rank\'s share',
        ),
        (
            (PACKED, GATED.replace("lowered", "d") + " peak = ReduceMax(u)  lowered = Add(d, peak)"),
            'the ReduceMax node "peak" cannot work on one rank\'s share',
        ),
        ((PACKED, "e = MatMul(y, experts) " + GATED.replace("(y,", "(e,")), 'every rank would hold all of "experts"'),
    ],
)
def test_a_layer_that_cannot_be_divided_is_refused_by_its_node(refusal, layer, cause):
    assert cause in refusal(decoder(*layer))


def test_blocks_that_straddle_two_ranks_heads_are_refused(refusal):
    assert "is quantised 64 rows at a time" in refusal(quantised(decoder(), 64, zero_points=False))


def test_a_model_that_is_no_decoder_is_refused(pipeline, tmp_path):
    models.save(models.house(), tmp_path / "house.onnx")
    with pytest.raises(StartupError, match="tensor_parallel_size is 2, but only a decoder"):
        pipeline(source="house.onnx", tensor_parallel_size=2)


def test_an_encoder_decoder_is_refused(pipeline, tmp_path):
    save_translator(tmp_path / "translator")
    with pytest.raises(StartupError, match="only a decoder can be sharded, not an encoder-decoder"):
        pipeline(source="translator", tensor_parallel_size=2)


def test_a_rank_with_no_gpu_of_its_own_is_refused(tmp_path):
    load = Load(tmp_path / "model.onnx", HEAD, (Placement("gpu:98", 1), Placement("gpu:99", 1)))
    with pytest.raises(StartupError, match="each rank needs a GPU of its own, and device gpu:99 is not usable"):
        Shard(load, 1, print)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(StartupError, match="install opserve's `mpi` extra"):
        find_launcher()

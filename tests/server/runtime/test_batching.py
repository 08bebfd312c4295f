"""Merging never changes an answer. Bundles are made by hand here, so each test knows who shares one."""

import numpy as np
import pytest

from opserve_protos.errors import InvalidArgument, Unimplemented
from opserve_server.runtime.batching.costs import padded_lengths
from tests.support.models import (
    VOCABULARY,
    assert_same,
    build,
    direct,
    embedding,
    encoder,
    house,
    random,
    save,
    save_encoder,
    token_feed,
)

ROW_SUM = build("(float[N, L] x) => (float[N, 1] y) { e = Exp(x)  y = ReduceMean(e, one) }", one=[1])
WITH_CONSTANT = build(
    "(float[N, 2] x) => (float[N, 2] y, float[3] classes) { y = Neg(x)  classes = Identity(stored) }", stored=random(3)
)
WITH_SETTING = build("(float[N, 2] x, float[2] shift) => (float[N, 2] y) { y = Add(x, shift) }")
# Fails inside the runtime if a value, once doubled, is past the table.
LOOKUP = build("(int64[N, 1] i) => (float[N, 1] y) { j = Add(i, i)  y = Gather(table, j) }", table=random(100))
MIXERS = {
    "per-tensor quantisation": "{ q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }",
    "a mean over rows": "{ mean = ReduceMean(x, first)  y = Sub(x, mean) }",
    "a rare outlier": "{ top = ReduceMax(x)  big = Greater(top, thousand)  y = Where(big, top, x) }",
    "the batch's size": "{ size = Size(x)  count = Cast<to = 1>(size)  y = Div(x, count) }",
}


@pytest.fixture
def load(pipeline, tmp_path):
    return lambda model, **settings: pipeline(source=str(save(model, tmp_path / "model.onnx")), **settings)


def assert_each_gets_its_own(served, model, feeds):
    for feed, outcome in zip(feeds, served.run_batch(feeds), strict=True):
        expected = direct(model, feed)
        assert_same({name: outcome[name] for name in expected}, expected)


def tokens(random, rows, length):
    mask = (np.arange(length) < random.integers(0, length + 2, (rows, 1))).astype(np.int64)
    return {
        "input_ids": random.integers(len(VOCABULARY), size=(rows, length)),
        "attention_mask": mask[:, ::-1].copy() if random.random() < 0.2 else mask,
        "token_type_ids": random.integers(2, size=(rows, length)),
    }


def test_callers_share_one_run_unless_batching_is_off(load):
    feeds = [{"x": random(2, 13, seed=seed)} for seed in range(5)]
    for batching, runs in ((True, [10]), ("off", [2] * 5)):
        served = load(house(), batching=batching)
        assert_each_gets_its_own(served, house(), feeds)
        assert served.batch_rows == runs


def test_a_request_that_fails_inside_the_model_fails_alone(load):
    feeds = [{"i": np.array([[number]])} for number in range(32)]
    feeds[7] = {"i": np.array([[60]])}
    served = load(LOOKUP)
    outcomes = served.run_batch(feeds)
    assert served.batch_rows[0] == 32
    assert isinstance(outcomes.pop(7), InvalidArgument)
    for feed, outcome in zip(feeds[:7] + feeds[8:], outcomes, strict=True):
        assert_same(outcome, direct(LOOKUP, feed))


def test_without_a_mask_rows_are_grouped_by_shape(load):
    served = load(ROW_SUM)
    assert_each_gets_its_own(served, ROW_SUM, [{"x": random(1, 3 + seed % 2, seed=seed)} for seed in range(5)])
    assert served.batch_rows == [3, 2]


def test_a_mask_that_the_model_ignores_allows_no_padding(load):
    text = """(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, 1] y)
        { x = Gather(table, input_ids)  y = ReduceMean(x, one) }"""
    model = build(text, table=random(9), one=[1])
    feeds = [{"input_ids": np.full((1, n), n), "attention_mask": np.ones((1, n), np.int64)} for n in (3, 4)]
    assert_each_gets_its_own(load(model), model, feeds)


@pytest.mark.parametrize(
    "ending",
    [
        "y = ReduceMax(masked, one)",
        "y = ReduceSum(x, one)",
        "mean = ReduceMean(masked, one)  sum = Add(mean, bias)  y = ArgMax<axis = 2>(sum)",
    ],
    ids=["a maximum that padding can win", "tokens read under the mask", "only a label"],
)
def test_a_model_is_not_padded_if_some_data_would_show_it(load, ending):
    text = f"""(int64[N, L] input_ids, int64[N, L] mask) => ({"int64" if "ArgMax" in ending else "float"}[N, A, B] y) {{
        x = Gather(table, input_ids)
        seen = Cast<to = 1>(mask)
        column = Unsqueeze(seen, two)
        attention = Softmax(column)
        kept = Mul(x, column)
        masked = Mul(kept, attention)
        {ending}
    }}"""
    table = np.vstack([np.zeros((1, 4), "f"), random(50, 4)])
    served = load(build(text, table=table, bias=np.float32([0, 0, 0, 9]), one=[1], two=[2]))
    assert "never padded" in served.pipeline.batching["infer"].reason


def test_token_inputs_of_different_lengths_are_never_cut_to_agree(load):
    model = encoder()
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[1].ClearField("dim_param")
    feed = token_feed("abc") | {"attention_mask": np.ones((1, 1), np.int64)}
    result, _ = load(model).run_batch([feed, token_feed("a")], [("last_hidden_state",)] * 2)
    assert_same(result, direct(model, feed))


def test_an_output_with_no_batch_axis_goes_whole_to_each_caller(load):
    served = load(WITH_CONSTANT)
    assert_each_gets_its_own(served, WITH_CONSTANT, [{"x": random(1, 2, seed=seed)} for seed in range(3)])
    assert served.batch_rows == [3]


@pytest.mark.parametrize("body", MIXERS.values(), ids=MIXERS)
def test_a_model_that_mixes_rows_is_not_merged(load, body):
    model = build(f"(float[N, 4] x) => (float[N, 4] y) {body}", first=[0], thousand=np.float32(1000))
    served = load(model, max_batch_size=1)
    assert_each_gets_its_own(served, model, [{"x": random(2, 4, seed=seed) * 100**seed} for seed in range(3)])
    assert served.batch_rows == [2, 2, 2]


@pytest.mark.parametrize(
    ("change", "runs"),
    [
        (("", ""), [6]),
        (("Mul(rows, length)", "Mul(rows, first)"), [2, 2, 2]),
        (("Range(first, length, second)", "Range(back, length, second)"), [2, 2, 2]),
        (("Range(first, count, second)", "Range(first, count, count)"), [2, 2, 2]),
    ],
    ids=["its own row", "the first row", "a column of the row before", "only one row"],
)
def test_a_mask_spread_by_index_is_merged_only_if_each_row_reads_itself(load, change, runs):
    """The probe's masks are all ones, so only the graph can tell these apart."""
    text = """(int64[N, L] mask) => (int64[N, M, 1] y) {
        shape = Shape(mask)  count = Gather(shape, first)  length = Gather(shape, second)
        down = Range(first, count, second)  across = Range(first, length, second)
        rows = Unsqueeze(down, one)  columns = Unsqueeze(across, zero)
        starts = Mul(rows, length)  places = Add(columns, starts)
        flat = Flatten<axis = 2>(mask)  y = Gather(flat, places)
    }""".replace(*change)
    model = build(text, first=0, second=1, back=-1, zero=[0], one=[1])
    served = load(model)
    assert_each_gets_its_own(served, model, [{"mask": np.arange(8).reshape(2, 4) + 8 * n} for n in range(3)])
    assert served.batch_rows == runs


def test_callers_that_fetch_different_outputs_get_their_own_lists(load):
    served, fetches = load(house()), [("y",), ("z",), ("z", "y")]
    assert [tuple(outcome) for outcome in served.run_batch([{"x": random(1, 13)}] * 3, fetches)] == fetches
    assert served.batch_rows == [3]


def test_no_run_passes_max_batch_size(load):
    served = load(house(), max_batch_size=8)
    feeds = [{"x": random(rows, 13, seed=seed)} for seed, rows in enumerate([6, 6, 6, 6, 20])]
    assert_each_gets_its_own(served, house(), feeds)
    assert served.batch_rows == [8, 8, 8, 8, 8, 4]


def test_no_result_aliases_a_reused_buffer(load):
    served, feeds = load(house()), [{"x": random(rows, 13, seed=seed)} for seed, rows in enumerate([10, 2, 10])]
    results = [served.run_batch([feed, feed])[0] for feed in feeds]
    for feed, result in zip(feeds, results, strict=True):
        assert_same(result, direct(house(), feed))


def test_a_requests_own_padding_is_skipped_only_when_nothing_reads_it(pipeline, tmp_path):
    served, rows = pipeline(source=str(save_encoder(tmp_path))), ["a"] * 3 + ["abcdefghijklm"]
    feed = {"words": np.array([" ".join(row) for row in rows], object)}
    [result] = served.run_batch([feed], [("pooled_output",)])
    assert_same(result, {"pooled_output": [embedding(row) for row in rows]})
    assert sorted(served.batch_rows) == [1, 3]
    served.run_batch([feed], [("last_hidden_state",)])
    assert served.batch_rows == [4]


@pytest.mark.parametrize("max_batch_size", [None, 3])
@pytest.mark.parametrize(
    ("model", "make_feed"),
    [
        (encoder(), lambda random, rows: tokens(random, rows, random.integers(1, 17))),
        (ROW_SUM, lambda random, rows: {"x": np.float32(random.random((rows, random.integers(1, 4))))}),
        (WITH_CONSTANT, lambda random, rows: {"x": np.float32(random.random((rows, 2)))}),
        (
            WITH_SETTING,
            lambda random, rows: {
                "x": np.float32(random.random((rows, 2))),
                "shift": np.float32(random.integers(2, size=2)),
            },
        ),
    ],
    ids=["encoder", "no mask", "constant output", "unbatched input"],
)
def test_any_mix_of_requests_gives_each_the_answer_that_it_gets_alone(load, model, make_feed, max_batch_size):
    served, random, merged = load(model, max_batch_size=max_batch_size), np.random.default_rng(4), 0
    for _ in range(60):
        feeds = [make_feed(random, random.integers(1, 5)) for _ in range(random.integers(1, 9))]
        fetches = [(random.choice(list(served.outputs)),) for _ in feeds]
        for feed, [name], outcome in zip(feeds, fetches, served.run_batch(feeds, fetches), strict=True):
            expected = direct(model, feed)
            if name == "pooled_output":
                total = (expected["last_hidden_state"] * feed["attention_mask"][..., np.newaxis]).sum(1)
                expected[name] = total / np.maximum(np.linalg.norm(total, axis=1, keepdims=True), 1e-12)
            assert_same(outcome, {name: expected[name]})
        merged += len(served.batch_rows) < len(feeds)
        assert max(served.batch_rows) <= (max_batch_size or 32)
    assert merged or max_batch_size


def test_an_output_sized_by_a_fixed_batch_has_a_row_for_each_row(load):
    model = build("(float[4, 2] x) => (float[4, 2] y) { shape = Shape(x)  y = ConstantOfShape(shape) }")
    assert [load(model)(x=random(rows, 2))["y"].shape for rows in (1, 6)] == [(1, 2), (6, 2)]


def test_a_fixed_batch_whose_places_differ_is_not_looped(load):
    model = build("(float[2, 1] x) => (bool[2, 1] y) { y = Greater(x, bar) }", bar=np.float32([[100], [101]]))
    assert load(model).inputs["x"].shape == (2, 1)


def test_first_axes_with_their_own_names_may_differ(load):
    model = build("(float[n, 2] q, float[m, 2] d) => (float[n, m] y) { y = Gemm<transB = 1>(q, d) }")
    assert_each_gets_its_own(load(model), model, [{"q": random(2, 2), "d": random(5, 2)}])


def test_an_output_that_cannot_travel_fails_only_those_who_fetch_it(load):
    text = """(float[N, 3] x) => (float[N, 3] y, seq(float[]) parts)
        { y = Neg(x)  parts = SplitToSequence<axis = 1>(x, sizes) }"""
    served, feed = load(build(text, sizes=[1, 2])), {"x": random(1, 3)}
    good, bad = served.run_batch([feed, feed], [("y",), ("parts",)])
    assert_same(good, {"y": -feed["x"]})
    assert isinstance(bad, Unimplemented)


def test_joined_rows_reach_a_model_with_its_lengths_and_its_fixed_size(load):
    text = """(int64[N, 4, 1] ids, int64[N] lengths) => (int64[N, 4, 1] seen, int64[N] counts)
        { seen = Identity(ids)  counts = Identity(lengths) }"""
    served = load(build(text))
    result = served(**{"ids": np.array([7, 8, 9]), "ids.lod": np.array([0, 1, 3])})
    assert_same(result, {"seen": np.reshape([7, 0, 0, 0, 8, 9, 0, 0], (2, 4, 1)), "counts": [1, 2]})
    with pytest.raises(InvalidArgument, match="has length 5; the model takes at most 4"):
        served(**{"ids": np.arange(5), "ids.lod": np.array([0, 5])})


def test_joined_rows_run_apart_through_a_model_of_one_sequence(load):
    model = build(
        "(float[T, 2] x) => (float[T, 2] y, float[1, 2] total) { y = CumSum(x, zero)  total = ReduceSum(x, first) }",
        zero=0,
        first=[0],
    )
    x = random(5, 2)
    alone = [direct(model, {"x": part}) for part in (x[:2], x[2:])]
    expected = {
        "y": np.concatenate([row["y"] for row in alone]),
        "y.lod": [0, 2, 5],
        "total": np.concatenate([row["total"] for row in alone]),
    }
    assert_same(load(model)(**{"x": x, "x.lod": np.array([0, 2, 5])}), expected)


@pytest.mark.parametrize(
    ("rows_by_length", "padded"),
    [
        ({8: 1, 10: 1, 100: 1}, {8: 10, 10: 10, 100: 100}),
        ({8: 20, 10: 1}, {8: 8, 10: 10}),
        ({10: 1, 20: 1, 30: 1}, {10: 10, 20: 30, 30: 30}),
    ],
)
def test_padding_never_costs_more_than_the_call_that_it_saves(rows_by_length, padded):
    assert padded_lengths(rows_by_length, call_tokens=12) == padded

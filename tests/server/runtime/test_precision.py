import numpy as np
import pytest

from opserve_server.base.errors import StartupError
from opserve_server.runtime.precision import to_fp16
from tests.support.models import build, direct, encoder, house, random, save, token_feed

LAYERS = build(
    """(float[N, 64] x) => (float[N, 8] y)
        { a = Gemm<transB = 1, alpha = 0.5>(x, w1, b)  r = Relu(a)  y = MatMul(r, w2) }""",
    w1=random(32, 64),
    b=random(32),
    w2=random(32, 8),
)


@pytest.fixture
def load(pipeline, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def at(precision, model, **options):
        return pipeline(source=str(save(model, tmp_path / "model/model.onnx", **options)), precision=precision)

    return at


def test_int8_is_near_fp32_and_no_row_depends_on_its_neighbours(load):
    served = load("int8", LAYERS)
    feeds = [{"x": random(2, 64, seed=seed) * 10.0**seed} for seed in range(5)] + [{"x": np.zeros((1, 64), "f")}]
    together = served.run_batch(feeds)
    assert served.batch_rows == [11]
    for feed, result in zip(feeds, together, strict=True):
        assert np.array_equal(result["y"], served(**feed)["y"])
        expected = direct(LAYERS, feed)["y"]
        assert 0 < np.linalg.norm(result["y"] - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("asked", "body", "dtype", "reported"),
    [
        ("fp32", "y = MatMul(x, w)", np.float32, "fp32"),
        ("int8", "y = MatMul(x, w)", np.float32, "int8"),
        ("fp32", "v = DequantizeLinear(w, scale)  y = MatMul(x, v)", np.int8, "int8"),
        ("fp32", "h = Cast<to = 10>(x)  p = MatMul(h, w)  y = Cast<to = 1>(p)", np.float16, "fp16"),
    ],
)
def test_the_metadata_has_the_precision_that_a_model_was_converted_to_or_stored_at(load, asked, body, dtype, reported):
    model = build(f"(float[N, 4] x) => (float[N, 4] y) {{ {body} }}", w=np.eye(4, dtype=dtype), scale=np.float32(1))
    assert load(asked, model).metadata.precision == reported


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("first", ["Identity", "Relu"])
def test_int8_does_not_saturate_where_every_value_is_at_its_largest(load, rows, first):
    w = np.where(random(67, 40) > np.linspace(-3, 3, 40), 1, -1).astype("f")
    served = load("int8", build(f"(float[N, 67] x) => (float[N, 40] y) {{ a = {first}(x)  y = MatMul(a, w) }}", w=w))
    x = np.ones((rows, 67), "f")
    np.testing.assert_allclose(served(x=x)["y"], x @ w, rtol=0.01)


def test_at_int8_a_nan_anywhere_in_a_row_shows_in_its_answer_and_in_no_other(load):
    model = build("(float[N, 64] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=random(64, 8))
    x = np.where(np.eye(65, 64), np.nan, random(65, 64)).astype("f")
    assert np.array_equal(np.isnan(load("int8", model)(x=x)["y"]), np.isnan(direct(model, {"x": x})["y"]))


def test_a_wide_product_keeps_its_small_features_beside_one_that_is_always_large(load):
    gains = np.float32([1000, *[1] * 15])
    model = build(
        "(int64[N] ids) => (float[N, 64] y) { rows = Gather(table, ids)  y = MatMul(rows, w) }",
        table=random(50, 16) * gains,
        w=random(16, 64, seed=1) / gains[:, None],
    )
    expected = direct(model, {"ids": np.arange(50)})["y"]
    assert np.linalg.norm(load("int8", model)(ids=np.arange(50))["y"] - expected) < 0.03 * np.linalg.norm(expected)


def test_int8_pads_without_changing_answers(load):
    served, feeds = load("int8", encoder()), [token_feed(row) for row in ("a", "bcd", "ef")]
    together = served.run_batch(feeds)
    assert served.batch_rows == [3]
    for feed, result in zip(feeds, together, strict=True):
        np.testing.assert_allclose(result["last_hidden_state"], served(**feed)["last_hidden_state"], atol=1e-5)


def test_weights_in_constant_nodes_are_quantised_too(load):
    model = build(
        "(float[N, 2] x) => (float[N, 2] y) { w = Constant<value = float[2, 2] {1, 2, 3, 0.7}>()  y = MatMul(x, w) }"
    )
    x = random(3, 2)
    assert 0 < abs(load("int8", model)(x=x)["y"] - direct(model, {"x": x})["y"]).max() < 0.05


def test_a_conversion_is_cached_by_content(load, tmp_path):
    def cached():
        return {file: file.stat().st_ino for file in tmp_path.glob("cache/opserve/precision/*/model.onnx")}

    def linear(seed):
        return build("(float[N, 8] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=random(8, 32, seed=seed))

    load("int8", linear(0))
    first = cached()
    load("int8", linear(0))
    assert cached() == first
    x = random(1, 8)
    other = load("int8", linear(1), save_as_external_data=True, size_threshold=0)
    np.testing.assert_allclose(other(x=x)["y"], direct(linear(1), {"x": x})["y"], atol=0.1)
    assert len(cached()) == 2


@pytest.mark.parametrize(
    ("precision", "body", "cause"),
    [
        ("fp16", "y = MatMul(x, w)", "fp16 is refused on cpu: a CPU computes fp16 no faster"),
        ("int8", "y = Neg(x)", "it has no MatMul or Gemm"),
        ("int8", "y = MatMul(x, w)", "rows of like size"),
        # One huge activation, which the weights ignore, leaves no bits for the other.
        ("int8", "a = MatMul(x, skew)  y = MatMul(a, w)", r'output "y" has an error of 100.0% and a cosine of 0.0000'),
    ],
)
def test_a_precision_that_would_not_do_is_refused_with_the_reason(load, precision, body, cause):
    weights = {"skew": np.float32([[1e7, 0], [0, 1]]), "w": np.float32([[0, 0], [1, 2]])}
    with pytest.raises(StartupError, match=cause):
        load(precision, build(f"(float[N, 2] x) => (float[N, 2] y) {{ {body} }}", **weights))


def test_the_fp16_rewrite_keeps_the_signature():
    feed, half = {"x": random(2, 13)}, to_fp16(house())
    assert {tensor.data_type for tensor in half.graph.initializer} == {half.graph.initializer[0].FLOAT16}
    np.testing.assert_allclose(direct(half, feed)["y"], direct(house(), feed)["y"], atol=0.02)

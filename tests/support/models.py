"""Builds tiny ONNX models, and runs them directly for the expected answers."""

import functools
import string

import numpy as np
import onnx
import onnxruntime as ort

_HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "com.microsoft": 1]>\nmodel '

VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "world", "cafe", "你", "好", "##s", "!", ","),
    *string.ascii_lowercase,
]
POSITIONS = 16


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def build(text, **weights):
    """`text` is a graph in ONNX's own syntax, from its list of inputs on."""
    model = onnx.parser.parse_model(_HEADER + text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def save(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return path


@functools.lru_cache
def _session(model):
    return ort.InferenceSession(model, providers=["CPUExecutionProvider"])


def direct(model, feed):
    """What ONNX Runtime itself gives. `model` is a message or a path."""
    session = _session(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert np.shape(actual[name]) == np.shape(array), name
        if np.asarray(array).dtype.kind == "f":
            np.testing.assert_allclose(actual[name], array, rtol=1e-5, atol=1e-5, err_msg=name)
        else:
            assert np.asarray(actual[name]).tolist() == np.asarray(array).tolist(), name


def house(seed=0, rows="N"):
    return build(
        f"(float[{rows}, 13] x) => (float[{rows}, 1] y, float[{rows}, 1] z)"
        "{ y = Gemm(x, weight, bias)  z = Sigmoid(y) }",
        weight=random(13, 1, seed=seed),
        bias=random(1, seed=seed),
    )


def encoder():
    """A one-layer BERT in miniature: word, segment and position tables, and masked attention."""
    return build(
        """(int64[batch, length] input_ids, int64[batch, length] attention_mask,
            int64[batch, length] token_type_ids) => (float[batch, length, 8] last_hidden_state) {
            length = Shape<start = 1>(input_ids)
            places = Slice(counting, zero, length, one)
            a = Gather(words, input_ids)
            b = Gather(segments, token_type_ids)
            c = Gather(positions, places)
            ab = Add(a, b)
            x = Add(ab, c)
            query = MatMul(x, to_query)
            keys = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(query, keys)
            seen = Cast<to = 9>(attention_mask)
            seen_keys = Unsqueeze(seen, one)
            masked = Where(seen_keys, scores, never)
            attention = Softmax(masked)
            mixed = MatMul(attention, x)
            last_hidden_state = Add(x, mixed)
        }""",
        words=random(len(VOCABULARY), 8, seed=1),
        segments=random(2, 8, seed=2),
        positions=random(POSITIONS, 8, seed=3),
        to_query=random(8, 8, seed=4) / 8,
        counting=np.arange(POSITIONS)[np.newaxis],
        zero=[0],
        one=[1],
        never=np.float32(-1e9),
    )


def save_encoder(folder):
    save(encoder(), folder / "model.onnx")
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return folder


def token_feed(first, second=()):
    """One row for `encoder`, from tokens spelt out by the test."""
    tokens = ["[CLS]", *first, "[SEP]", *second, *(["[SEP]"] if second else [])]
    ids = np.array([[VOCABULARY.index(token) for token in tokens]])
    segments = (np.arange(len(tokens)) >= len(first) + 2).astype(np.int64)[np.newaxis]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": segments}


def embedding(first, second=()):
    """The normalised mean of `encoder`'s token vectors."""
    mean = direct(encoder(), token_feed(first, second))["last_hidden_state"][0].mean(0)
    return mean / np.linalg.norm(mean)

"""`classify` and `tag`. The models hand on, or look up, scores that the tests spell out."""

import json

import numpy as np
import pytest
from scipy.special import expit, softmax
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from opserve_protos.errors import InvalidArgument, ServingError
from opserve_protos.messages import Request
from opserve_server.base.errors import StartupError
from opserve_server.runtime.session import StopSignal
from tests.support.models import VOCABULARY, assert_same, build, save

LOGITS = np.array([[1, 3, -2], [-1, -4, -2], [0.5, -3, 0.2]], np.float32)
NAMES = {"0": "cat", "1": "dog", "2": "eel"}


def ask(model, feed, fetch=(), **parameters):
    request = Request("model", inputs=feed, fetch=fetch, parameters=parameters)
    [outcome] = model.pipeline.run([request], StopSignal())[0]
    if isinstance(outcome, ServingError):
        raise outcome
    return outcome


@pytest.fixture
def classifier(pipeline, tmp_path):
    def make(options=None, last="Identity", classes=3, **config):
        signature = f"(float[N, {classes}] x) => (float[N, {classes}] logits)"
        save(build(f"{signature} {{ logits = {last}(x) }}"), tmp_path / "model.onnx")
        config = {"architectures": ["BertForSequenceClassification"], "id2label": NAMES} | config
        (tmp_path / "config.json").write_text(json.dumps(config))
        return pipeline(source=".", pipeline=options and [{"op": "infer"}, {"op": "classify", **options}])

    return make


def test_config_json_picks_classify_and_names_the_labels(classifier):
    best = softmax(LOGITS, 1).max(1, keepdims=True)
    expected = {"labels": [["dog"], ["cat"], ["cat"]], "label_ids": [[1], [0], [0]], "scores": best}
    assert_same(classifier()(x=LOGITS), {"logits": LOGITS} | expected)


def test_a_config_json_that_is_not_a_classifiers_adds_nothing(classifier, pipeline, tmp_path):
    assert list(classifier(architectures=["BertModel"]).outputs) == ["logits"]
    (tmp_path / "config.json").write_text("// another program's")
    model = pipeline(source=".")
    assert list(model(x=LOGITS)) == ["logits"]
    with pytest.raises(InvalidArgument, match=r'cannot give "labels": cannot read config\.json'):
        ask(model, {"x": LOGITS}, ("labels",))


def test_a_cross_encoders_scores_get_the_activation_that_it_names(classifier):
    def scores(activation):
        model = classifier(classes=1, id2label=None, sentence_transformers={"activation_fn": activation})
        return ask(model, {"x": np.float32([[20], [18]])}, ("scores",))["scores"].tolist()

    assert scores("torch.nn.modules.linear.Identity") == [[20], [18]]
    with pytest.raises(
        InvalidArgument, match=r'sentence_transformers\.activation_fn in config\.json is "my\.Identity"'
    ):
        scores("my.Identity")


def test_a_multi_label_model_gives_every_label_above_one_half(classifier):
    result = classifier(problem_type="multi_label_classification")(x=LOGITS)
    assert result["labels"].tolist() == [["dog", "cat"], ["", ""], ["cat", "eel"]]
    assert result["label_ids"].tolist() == [[1, 0], [-1, -1], [0, 2]]
    np.testing.assert_allclose(result["scores"], [expit([3, 1]), [0, 0], expit([0.5, 0.2])], atol=1e-6)


@pytest.mark.parametrize(
    ("parameters", "ids"),
    [
        ({}, [[1, 0], [0, 2], [0, 2]]),
        ({"top_k": 10**30}, [[1, 0, 2], [0, 2, 1], [0, 2, 1]]),
        ({"threshold": 0.3}, [[1, -1], [0, -1], [0, 2]]),
        ({"threshold": 1}, [[], [], []]),
        ({"activation": "sigmoid", "threshold": 0.7}, [[1, 0], [-1, -1], [-1, -1]]),
    ],
)
def test_a_requests_parameters_override_the_options(classifier, parameters, ids):
    assert ask(classifier({"top_k": 2}), {"x": LOGITS}, **parameters)["label_ids"].tolist() == ids


def test_a_bad_parameter_or_a_nan_is_a_400_but_the_raw_scores_can_be_fetched(classifier):
    model = classifier()
    for key, value in [("top_k", 0), ("top_k", True), ("threshold", 2), ("threshold", [1]), ("activation", {})]:
        with pytest.raises(InvalidArgument, match=f"parameters.{key} is"):
            ask(model, {"x": LOGITS}, **{key: value})
    broken = {"x": np.array([[0, 0, 0], [0, np.nan, 0]], np.float32)}
    with pytest.raises(InvalidArgument, match="not finite for row 1"):
        ask(model, broken)
    assert_same(ask(model, broken, ("logits",)), {"logits": broken["x"]})


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"last": "Softmax"}, softmax([1, 3, -2])[1]),
        ({"last": "Sigmoid"}, expit(3)),
        ({"problem_type": "regression"}, 3),
        ({"classes": 1, "id2label": None}, expit(1)),
    ],
)
def test_the_activation_suits_the_model_and_is_applied_once(classifier, model, expected):
    assert classifier(**model)(x=LOGITS[:1, : model.get("classes")])["scores"][0, 0] == pytest.approx(expected)


@pytest.mark.parametrize(("factor", "rename"), [(1, {}), (1, {"score": "other"}), (2, {})])
def test_a_models_own_softmax_is_found_under_any_name_and_behind_steps_that_change_nothing(
    pipeline, tmp_path, factor, rename
):
    body = "{ p = Softmax(x)  k = Identity(factor)  q = Mul(p, k)  y = Flatten(q) }"
    save(build(f"(float[N, 3] x) => (float[N, 3] y) {body}", factor=np.float32([factor])), tmp_path / "model.onnx")
    conf = 'feed_var { name: "x" } fetch_var { name: "y" alias_name: "score" }'
    (tmp_path / "serving_server_conf.prototxt").write_text(conf)
    model = pipeline(source=".", pipeline=[{"op": "infer", "rename": rename}, {"op": "classify"}])
    expected = softmax(LOGITS, 1) if factor == 1 else softmax(factor * softmax(LOGITS, 1), 1)
    np.testing.assert_allclose(model(x=LOGITS)["scores"][:, 0], expected.max(1), atol=1e-6)


_P, _S = softmax(LOGITS, 1), expit(LOGITS)
_BRANCH = "{0}_branch = {0} () => (float[N, 3] {0}_y) {{ {0}_y = Identity({1}) }}".format


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("q = Mul(p, one)  y = Add(q, zero)", _P),
        ("y = Dropout(p)", _P),
        ("y = Clip(p, zero, one)", _P),
        ("q = QuantizeLinear(p, step)  y = DequantizeLinear(q, step)", np.round(_P * 255) / 255),
        ("q = Add(p, p)  y = Div(q, two)", _P),
        ("y = Gather<axis = 1>(p, second)", _P[:, 1:2]),
        (
            "c = Gather<axis = 1>(s, second)  d = Sub(one, c)  y = Concat<axis = 1>(d, c)",
            np.maximum(_S, 1 - _S)[:, 1:2],
        ),
        (f"y = If<{_BRANCH('then', 'p')}, {_BRANCH('else', 'p')}>(yes)", _P),
        # These are not probabilities.
        (f"y = If<{_BRANCH('then', 'x')}, {_BRANCH('else', 'p')}>(yes)", _P),
        ("y = Log(p)", _P),
        ("y = Mul(s, x)", softmax(_S * LOGITS, 1)),
        ("y = Add(p, s)", softmax(_P + _S, 1)),
        ("y = Sub(p, one)", softmax(_P, 1)),
        ("y = Div(p, s)", softmax(_P / _S, 1)),
        ("y = Clip(x, zero, one)", softmax(LOGITS.clip(0, 1), 1)),
        ("y = Concat<axis = 1>(p, x)", softmax(np.hstack([_P, LOGITS]), 1)),
    ],
)
def test_probabilities_are_told_from_logits_whatever_follows_the_activation(pipeline, tmp_path, ending, expected):
    numbers = {"zero": 0, "one": 1, "two": 2, "step": 1 / 255}
    constants = {name: np.float32(number) for name, number in numbers.items()} | {"second": [1], "yes": True}
    text = f"(float[N, 3] x) => (float[N, C] y) {{ p = Softmax(x)  s = Sigmoid(x)  {ending} }}"
    save(build(text, **constants), tmp_path / "model.onnx")
    model = pipeline(source=".", pipeline=[{"op": "infer"}, {"op": "classify"}])
    np.testing.assert_allclose(model(x=LOGITS)["scores"][:, 0], expected.max(1), atol=1e-6)


def test_a_multi_label_threshold_applies_to_a_models_own_softmax_as_it_is(classifier):
    result = classifier({"activation": "sigmoid"}, last="Softmax")(x=LOGITS[:1])
    assert_same({name: result[name] for name in ("labels", "scores")}, {"labels": [["dog"]], "scores": _P[:1, 1:2]})


@pytest.mark.parametrize(
    ("estimator", "classes"),
    [(LogisticRegression(), 2), (LogisticRegression(), 3), (RandomForestClassifier(5, random_state=0), 3)],
)
def test_a_scikit_learn_classifier_keeps_its_probabilities(pipeline, tmp_path, estimator, classes):
    estimator.fit(LOGITS, np.arange(3) % classes)
    save(to_onnx(estimator, LOGITS), tmp_path / "model.onnx")
    model = pipeline(source=".", pipeline=[{"op": "infer"}, {"op": "classify"}])
    np.testing.assert_allclose(model(X=LOGITS)["scores"][:, 0], estimator.predict_proba(LOGITS).max(1), atol=1e-6)


def test_labels_keep_their_shape_when_rows_run_apart(pipeline, tmp_path):
    text = "(int64[N, L] ids) => (float[N, 3] y) { a = Gather(table, ids)  y = ReduceMax<keepdims = 0>(a, one) }"
    save(build(text, table=LOGITS, one=[1]), tmp_path / "model.onnx")
    step = {"op": "classify", "activation": "sigmoid", "labels": ["a", "a##b", "c"]}
    model = pipeline(source=".", pipeline=[{"op": "infer"}, step])
    apart = model(**{"ids": np.array([0, 0, 1, 2]), "ids.lod": np.array([0, 2, 3, 4])})
    assert_same(apart, model(ids=np.array([[0], [1], [2]])))
    assert apart["label_ids"].tolist() == [[1, 0], [-1, -1], [0, 2]]


@pytest.mark.parametrize("saved", ["体育\n体育##篮球\nnews\n", "\ufeff体育 \r\n体育##篮球\r\nnews\r\n\r\n"])
def test_a_label_file_comes_first_and_its_hierarchy_is_split(classifier, tmp_path, saved):
    (tmp_path / "label.txt").write_bytes(saved.encode())
    result = classifier({"activation": "sigmoid"})(x=LOGITS[:2])
    assert result["labels"].tolist() == [["体育##篮球", "体育"], ["", ""]]
    assert result["label_levels"].tolist() == [[["体育", "篮球"], ["体育", ""]], [["", ""], ["", ""]]]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"a\nb\n", "names.txt has 2 labels, but the model scores 3 classes"),
        (b"a\n\nc\n", "line 2 of .* is blank"),
        ("a\nb\nc".encode("utf-16"), "not UTF-8"),
    ],
)
def test_labels_that_would_mislead_are_refused(classifier, tmp_path, saved, cause):
    (tmp_path / "names.txt").write_bytes(saved)
    with pytest.raises(StartupError, match=cause):
        classifier({"label_file": "names.txt"})


@pytest.fixture
def tagger(pipeline, tmp_path):
    """`tags` gives some tokens a label, with a probability of 0.9 or its own. The others are O."""

    def make(tags):
        tags = {token: (tag, 0.9) if isinstance(tag, str) else tag for token, tag in tags.items()}
        labels = ["O", *dict.fromkeys(label for label, _ in tags.values())]
        table = np.zeros((len(VOCABULARY), len(labels)), np.float32)
        for row, token in zip(table, VOCABULARY, strict=True):
            label, probability = tags.get(token, ("O", 0.9))
            row[:] = (1 - probability) / (len(labels) - 1)
            row[labels.index(label)] = probability
        signature = f"(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, L, {len(labels)}] logits)"
        body = "{ logits = Gather(table, input_ids) }"
        save(build(signature + body, table=np.log(table)), tmp_path / "model.onnx")
        (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
        config = {"architectures": ["BertForTokenClassification"], "id2label": dict(enumerate(labels))}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return pipeline(source=".", max_length=12)

    return make


def words(*texts):
    return {"words": np.array(texts, object)}


def test_spans_have_the_offsets_and_spelling_of_the_callers_text(tagger):
    model = tagger({"hello": "B-X", "world": ("I-X", 0.7), "cafe": "B-Y", "你": "B-Z", "好": "I-Z", "[UNK]": "B-U"})
    result = ask(model, words("a  HELLO\tWorld, \u200bCafe\u0301", "", "🙂x你好 q9!"))
    del result["logits"]
    expected = {
        "spans": [["HELLO\tWorld", "Cafe\u0301", ""], ["", "", ""], ["🙂x", "你好", "q9"]],
        "labels": [["X", "Y", ""], ["", "", ""], ["U", "Z", "U"]],
        "scores": [[0.8, 0.9, 0], [0, 0, 0], [0.9, 0.9, 0.9]],
        "starts": [[3, 17, -1], [-1, -1, -1], [0, 2, 5]],
        "ends": [[14, 22, -1], [-1, -1, -1], [2, 4, 7]],
    }
    assert_same(result, expected)


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("B-X I-X B-X I-Y", ["a b", "c", "d"]),
        ("B-X E-X I-X S-X", ["a b", "c", "d"]),
        ("U-X B-X L-X I-X", ["a", "b c", "d"]),
        ("X-B X-I X-B X-I", ["a b", "c d"]),
        ("NOUN NOUN VERB NOUN", ["a b", "c", "d"]),
    ],
)
def test_each_tagging_scheme_joins_its_tokens(tagger, tags, spans):
    assert ask(tagger(dict(zip("abcd", tags.split(), strict=True))), words("a b c d"))["spans"].tolist() == [spans]


def test_parameters_choose_how_a_words_pieces_are_joined_and_what_is_kept(tagger):
    model = tagger({"hello": ("B-X", 0.6), "##s": "B-Y"})
    for parameters, expected in [
        ({}, [("hello", "X"), ("s", "Y")]),
        ({"aggregation": "none"}, [("hello", "B-X"), ("s", "B-Y")]),
        ({"aggregation": "first"}, [("hellos", "X")]),
        ({"aggregation": "max"}, [("hellos", "Y")]),
        ({"threshold": 0.8}, [("s", "Y")]),
        ({"ignore": ["Y"]}, [("hello", "X"), ("a", "O")]),
    ]:
        result = ask(model, words("hellos a"), **parameters)
        assert list(zip(result["spans"][0], result["labels"][0], strict=True)) == expected


def test_tag_leaves_out_no_text_unasked_and_needs_text(tagger):
    model = tagger({"a": "B-X"})
    with pytest.raises(InvalidArgument, match="has 22 tokens"):
        ask(model, words("a " * 20))
    assert ask(model, words("a " * 20), truncate=True)["starts"].tolist() == [list(range(0, 20, 2))]
    tokens = {"input_ids": np.array([[2, 5, 3]]), "attention_mask": np.ones((1, 3), np.int64)}
    assert list(ask(model, tokens)) == ["logits"]
    with pytest.raises(InvalidArgument, match='send "words"'):
        ask(model, tokens, ("spans",))

"""Question answering, zero-shot classification, reranking, and the settings of an embedding."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from opserve_protos.errors import InvalidArgument, TextTooLong
from opserve_server.base.errors import StartupError
from tests.support.models import embedding, save_encoder
from tests.support.text_heads import save_answerer, save_nli, save_pair_classifier, save_reranker

FAR = "a b c d e f g h i j k l m n o p Héllo,  worlds! q r s t u v w"


@pytest.fixture
def answerer(pipeline, tmp_path):
    return pipeline(source=save_answerer(tmp_path))


@pytest.fixture
def nli(pipeline, tmp_path):
    return pipeline(source=save_nli(tmp_path))


def test_an_answer_past_the_first_window_is_whole_words_at_its_place_in_the_context(answerer):
    feed = {"question": ["hello world", "b"], "context": [FAR, "hello world"]}
    result = answerer.predict(feed)
    assert result["answers"].tolist() == [["Héllo,  worlds"], ["hello world"]]
    assert (result["starts"].tolist(), result["ends"].tolist()) == ([[32], [0]], [[46], [11]])
    np.testing.assert_allclose(result["scores"][1], softmax([3, 9, 0])[1] ** 2, rtol=1e-6)
    # The model's own outputs have a row for each question, from the window of its answer.
    assert result["end_logits"].shape[0] == 2
    assert (result["end_logits"] == 9).sum(1).tolist() == [2, 1]
    assert answerer.predict(feed, "answers", {"align_to_words": False})["answers"][0, 0] == "Héllo,  world"


def test_no_answer_is_offered_only_when_asked_for(answerer):
    feed = {"question": "a", "context": "b"}
    assert answerer.predict(feed, parameters={"top_k": 3})["answers"].tolist() == [["b"]]
    result = answerer.predict(feed, parameters={"top_k": 3, "handle_impossible_answer": True})
    assert (result["answers"].tolist(), result["starts"].tolist()) == ([["", "b"]], [[0, 0]])
    np.testing.assert_allclose(result["scores"], [softmax([3, 0]) ** 2], rtol=1e-6)


def test_an_answering_model_still_gives_the_logits_of_a_pair(answerer):
    result = answerer.predict({"words": "a", "text_pair": "hello"})
    assert {name: array.tolist() for name, array in result.items()} == {
        "start_logits": [[3, 0, 0, 9, 0]],
        "end_logits": [[3, 0, 0, 0, 0]],
    }


@pytest.mark.parametrize(
    ("feed", "parameters", "cause"),
    [
        ({"question": "a"}, {}, 'expected a "question" and its "context"'),
        ({"question": "a", "context": "b", "words": "c"}, {}, "alone"),
        ({"words": "a"}, {}, 'needs a "question"'),
        ({"question": ["a", "a"], "context": ["b", " "]}, {}, 'row 1 of "context" is empty'),
        ({"question": "a " * 6, "context": FAR}, {}, "leaves 7 of a window of 16 .* overlap by 8"),
        ({"question": "a", "context": "b " * 9000}, {"doc_stride": 11}, "8989 windows of context; expected 1 to 8192"),
        ({"question": "a", "context": FAR}, {"doc_stride": -1}, "doc_stride is -1"),
        ({"question": "a", "context": "b"}, {"max_answer_length": 3}, 'did you mean "max_answer_len"'),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(answerer, feed, parameters, cause):
    with pytest.raises(InvalidArgument, match=cause):
        answerer.predict(feed, "answers", parameters)


def test_candidates_are_ranked_by_entailment_for_each_text(nli):
    parameters = {"candidate_labels": ["c", "a", "b"], "hypothesis_template": "{}"}
    result = nli.predict({"words": ["d", "e f"]}, parameters=parameters)
    assert (result["labels"].tolist(), result["label_ids"].tolist()) == ([["a", "b", "c"]] * 2, [[1, 2, 0]] * 2)
    np.testing.assert_allclose(result["scores"], [softmax([3, 2, -1])] * 2, rtol=1e-6)
    assert result["logits"].tolist() == [[1, 0, 3]] * 2

    result = nli.predict({"words": "d"}, parameters=parameters | {"multi_label": True, "threshold": 0.2})
    assert result["labels"].tolist() == [["a", "c"]]
    np.testing.assert_allclose(result["scores"], [expit([3 - 1, -1 - 0])], rtol=1e-6)


def test_candidates_may_be_configured_or_come_as_one_text(pipeline, tmp_path):
    steps = [{"op": "hypothesis_reader", "candidate_labels": ["b", "c"]}, {"op": "infer"}, {"op": "zero_shot"}]
    model = pipeline(source=save_nli(tmp_path), pipeline=steps)
    assert model.predict({"words": "d"})["labels"].tolist() == [["b", "c"]]
    assert model.predict({"words": "d"}, None, {"candidate_labels": "c, a,", "top_k": 1})["labels"].tolist() == [["a"]]


def test_a_cut_spares_the_label_and_names_the_callers_row(nli):
    feed, parameters = {"words": ["d", "d " * 20]}, {"candidate_labels": ["b", "a"], "hypothesis_template": "d {}"}
    with pytest.raises(TextTooLong, match='row 1 of "words" has 25 tokens with its label, but the limit is 16'):
        nli.predict(feed, parameters=parameters)
    result = nli.predict(feed, ["labels", "prompt_tokens"], parameters | {"truncate": True})
    assert (result["labels"].tolist(), result.truncated_rows) == ([["a", "b"]] * 2, (1,))
    assert result["prompt_tokens"].tolist() == [12, 32]


def test_with_no_candidates_a_pair_gets_the_models_own_class(nli):
    assert nli.predict({"words": "d", "text_pair": "c"})["labels"].tolist() == [["neutral"]]


@pytest.mark.parametrize(
    ("feed", "parameters", "cause"),
    [
        ({}, {"candidate_labels": []}, "has 0 pairs"),
        ({}, {"candidate_labels": ["a", "a"]}, "blank or repeated"),
        ({}, {"candidate_labels": [None]}, r"candidate_labels\[0\] is null"),
        ({}, {"candidate_labels": ["a " * 12]}, "leaves none of the 16"),
        ({}, {"hypothesis_template": "{0.__class__}"}, "one {} for the label"),
        ({}, {"activation": "sigmoid"}, "set multi_label"),
        ({}, {"candidate_labels": None, "multi_label": True}, "multi_label needs candidate_labels"),
        ({}, {"candidate_labels": None, "hypothesis_template": "{}"}, "hypothesis_template needs candidate_labels"),
        ({}, {"max_pair_length": 1, "hypothesis_template": "{}"}, 'max_pair_length cuts "text_pair"'),
        ({"text_pair": "b"}, {}, 'expected only "words"'),
    ],
)
def test_bad_candidates_are_refused_with_their_cause(nli, feed, parameters, cause):
    with pytest.raises(InvalidArgument, match=cause):
        nli.predict({"words": "a"} | feed, parameters={"candidate_labels": ["a"]} | parameters)


def test_a_reranker_gives_relevance_when_it_is_fetched_and_takes_no_candidates(pipeline, tmp_path):
    model, feed = pipeline(source=save_reranker(tmp_path)), {"words": ["d"] * 2, "text_pair": ["a c", "b a"]}
    assert list(model.predict(feed)) == ["logits", "labels", "label_ids", "scores"]
    np.testing.assert_allclose(model.predict(feed, "relevance")["relevance"], expit([-1.0, 21.0]), rtol=1e-12)
    cut = model.predict(feed, "relevance", {"raw_scores": True, "max_pair_length": 1})
    assert (cut["relevance"].tolist(), cut.truncated_rows) == ([1, 20], (0, 1))
    with pytest.raises(InvalidArgument, match='needs a model with a class named "entailment"'):
        model.predict({"words": "a"}, parameters={"candidate_labels": ["a"]})


def test_a_model_of_two_classes_reranks_by_the_one_that_is_named(pipeline, tmp_path):
    def load(**options):
        return pipeline(source=".", pipeline=[{"op": "text_reader"}, {"op": "infer"}, {"op": "rerank", **options}])

    save_pair_classifier(tmp_path, ["no", "yes"], {"a": [1, 3]})
    assert "relevance" not in pipeline(source=".").outputs
    with pytest.raises(StartupError, match='name the relevant one with "label"'):
        load()
    result = load(label="yes").predict({"words": "d", "text_pair": "a"}, "relevance")
    np.testing.assert_allclose(result["relevance"], softmax([1, 3])[1:])


def test_a_configuration_names_prompts_and_shortens_embeddings(pipeline, tmp_path):
    def unit(vector):
        return [vector / np.linalg.norm(vector)]

    save_encoder(tmp_path)
    model = pipeline(source=".", prompts={"query": "q ", "passage": "p "}, default_prompt_name="passage", dimensions=4)
    assert model.outputs["pooled_output"].shape == (-1, 4)
    for parameters, expected in [
        ({}, embedding("pa")[:4]),
        ({"prompt_name": "query", "dimensions": 2}, embedding("qa")[:2]),
    ]:
        vectors = model.predict({"words": "a"}, parameters=parameters)["pooled_output"]
        np.testing.assert_allclose(vectors, unit(expected), atol=1e-6)
    with pytest.raises(InvalidArgument, match="dimensions is 5, but the model gives only 4"):
        model.predict({"words": "a"}, parameters={"dimensions": 5})
    for keys, cause in [({"dimensions": 9}, "only 8 values"), ({"default_prompt_name": "query"}, "prompts are none")]:
        with pytest.raises(StartupError, match=cause):
            pipeline(source=".", **keys)

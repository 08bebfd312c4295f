"""/v1/embeddings and /v1/models, through the `openai` package."""

import base64
import json

import numpy as np
import openai
import pytest

from tests.support.models import POSITIONS, embedding, token_feed
from tests.support.openai_api import connect, refusal


@pytest.fixture
def api(zoo):
    with connect(zoo) as client:
        yield client


def vectors(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 8, "user": "u"}])
def test_texts_give_the_models_vectors_and_the_tokens_that_it_read(api, options):
    reply = api.embeddings.create(model="text", input=["Hello worlds!", "a", "b " * (POSITIONS - 2)], **options)
    rows = [["hello", "world", "##s", "!"], ["a"], ["b"] * (POSITIONS - 2)]
    np.testing.assert_allclose(vectors(reply), [embedding(row) for row in rows], atol=1e-6)
    assert (reply.object, reply.model) == ("list", "text")
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == 6 + 3 + POSITIONS


def test_dimensions_keeps_the_first_values_of_a_unit_vector_and_normalises_them(api):
    [short] = vectors(api.embeddings.create(model="text", input="a", dimensions=3))
    np.testing.assert_allclose(short, embedding("a")[:3] / np.linalg.norm(embedding("a")[:3]), atol=1e-6)


def test_a_request_may_bring_its_own_prompt(api):
    reply = api.embeddings.create(model="text", input="a", extra_body={"prompt": "q "})
    np.testing.assert_allclose(vectors(reply), [embedding("qa")], atol=1e-6)


def test_base64_is_little_endian_float32(api):
    [text] = vectors(api.embeddings.create(model="text", input="a", encoding_format="base64"))
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(text), "<f4"), embedding("a"), atol=1e-6)


@pytest.mark.parametrize("model", ["cutting", "tokens"])
def test_token_ids_of_any_lengths_need_no_mask_and_no_tokenizer(api, model):
    short, long = (token_feed(row)["input_ids"][0].tolist() for row in ("a", "bcd"))
    reply = api.embeddings.create(model=model, input=[short, long])
    np.testing.assert_allclose(vectors(reply), [embedding("a"), embedding("bcd")], atol=1e-6)
    assert reply.usage.prompt_tokens == 8
    np.testing.assert_allclose(vectors(api.embeddings.create(model=model, input=short)), [embedding("a")], atol=1e-6)


def test_prompt_tokens_is_sent_only_when_fetched_and_skips_padding(zoo):
    assert "prompt_tokens" not in zoo.predict("text", {"words": "a"}).result
    assert zoo.predict("text", {"words": ["a", "a b"]}, "prompt_tokens").result == {"prompt_tokens": [3, 4]}
    padded = {name: np.pad(array, [(0, 0), (0, 2)]) for name, array in token_feed("ab").items()}
    assert zoo.predict("text", padded, "prompt_tokens").result == {"prompt_tokens": [4]}


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"input": []}, "input", "input is empty"),
        ({"input": None}, "input", "input is missing"),
        ({"input": ["a", [1]]}, "input", "a list of texts"),
        ({"input": [[1], []]}, "input[1]", "one or more token ids"),
        ({"input": [1, 2.5]}, "input", "input[1] is 2.5"),
        ({"model": "tokens", "input": [[1], [2, 39]]}, None, "input[1][1] is 39; expected an id from 0 to 38"),
        ({"input": [[2, 5, 3]]}, "input", "check_embedding_ctx_length=False"),
        ({"prompt_name": "query"}, None, "the model's prompts are none"),
        ({"input": ["a"] * 2049}, "input", "the limit is 2048"),
        ({"dimensions": 9}, "dimensions", "gives only 8"),
        ({"encoding_format": "int8"}, "encoding_format", '"float", "base64"'),
        ({"dimension": 8}, "dimension", 'did you mean "dimensions"'),
        ({"model": 7}, "model", "the name of a model"),
        ({"model": "house"}, "model", "gives no embedding"),
        ({"model": "tokens"}, "input", "It has no tokenizer"),
    ],
)
def test_a_bad_request_names_its_parameter(api, body, param, cause):
    error = refusal(openai.BadRequestError, api.embeddings.create, model="text", input="a", extra_body=body)
    assert error["param"] == param
    assert cause in error["message"]


def test_models_are_listed_and_found_by_names_that_hold_slashes(api, zoo):
    assert [model.id for model in api.models.list()] == [name for name, _ in zoo.statuses()]
    assert api.models.retrieve("org/odd").to_dict() == {
        "id": "org/odd",
        "object": "model",
        "created": 0,
        "owned_by": "opserve",
    }


def test_an_unknown_model_or_route_is_a_404_with_openais_code(api):
    assert refusal(openai.NotFoundError, api.models.retrieve, model="tex")["code"] == "model_not_found"
    error = refusal(openai.NotFoundError, api.embeddings.create, model="tex", input="a")
    assert (error["code"], 'did you mean "text"' in error["message"]) == ("model_not_found", True)
    error = refusal(openai.NotFoundError, api.responses.create, model="text", input="a")
    assert (error["code"], "/v1/chat/completions" in error["message"]) == ("unknown_url", True)


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status"),
    [
        ("GET", "/v1", None, {}, 404),
        ("POST", "/v1/text/prediction", b"{}", {}, 404),
        ("GET", "/v1/embeddings", None, {}, 405),
        ("TRACE", "/v1/models", None, {}, 405),
        ("DELETE", "/v1/models/text", None, {}, 405),
        ("POST", "/v1/embeddings", b"{'input': 1}", {}, 400),
        ("POST", "/v1/embeddings", b'{"input": "a"}', {}, 400),
        ("POST", "/v1/completions", b"{}", {"Content-Encoding": "br"}, 415),
        ("POST", "/v1/embeddings", b'{"model": "text", "input": "a"}', {"X-Request-Timeout": "1e-9"}, 504),
    ],
)
def test_every_error_under_v1_has_openais_shape(zoo, method, path, body, headers, status):
    reply = zoo.request(method, path, body, headers)
    assert reply.status == status
    assert json.loads(reply.body)["error"].keys() == {"message", "type", "param", "code"}

"""/openapi.json, its examples, and the console's files. The console itself is driven in tests/real."""

import json
from urllib.parse import unquote

import jsonschema_rs
import pytest
from flask import Flask

from opserve_common.examples import example_body
from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_proxy import console, openapi
from opserve_server.base.config.loading import check_name
from opserve_server.base.errors import StartupError
from tests.support.models import VOCABULARY


@pytest.fixture(scope="module")
def document(zoo):
    return zoo.get("/openapi.json").json


def content(part):
    return part["content"]["application/json"]


def validator(document, part):
    return jsonschema_rs.Draft202012Validator(content(part)["schema"] | {"components": document["components"]})


def example_for(*inputs, outputs=()):
    fields = dict.fromkeys(ModelMetadata.__dataclass_fields__) | {"pipeline": ()}
    specs = {"inputs": {spec.name: spec for spec in inputs}, "outputs": {spec.name: spec for spec in outputs}}
    return example_body(ModelMetadata(**fields | specs))


def test_each_model_has_a_path_whose_example_works_and_fits_the_schemas(zoo, document):
    posts = {path: item["post"] for path, item in document["paths"].items() if "post" in item}
    assert set(map(unquote, posts)) == {f"/{name}/prediction" for name, _ in zoo.statuses()} | {"/v1/embeddings"}
    for path, operation in posts.items():
        example = content(operation["requestBody"])["example"]
        validator(document, operation["requestBody"]).validate(example)
        reply = zoo.request("POST", path, json.dumps(example))
        assert reply.status == 200, path
        validator(document, operation["responses"]["200"]).validate(reply.json)


def test_the_console_has_the_same_example(zoo, document):
    example = content(document["paths"]["/text/prediction"]["post"]["requestBody"])["example"]
    assert example == zoo.get("/v1/console/example?model=text").json
    assert (list(example["feed"]), example["fetch"]) == (["words"], ["pooled_output"])


@pytest.mark.parametrize(
    ("model", "body", "fits"),
    [
        ("house", {"feed": {"x": [0.5] * 13}, "timings": True}, True),
        ("house", {"feed": [{"x": [[0.5] * 13] * 2}, {"x": ["NaN"] * 13}], "fetch": "y"}, True),
        ("house", {"feed": {"x": [0.5] * 12}}, False),
        ("house", {"feed": {}}, False),
        ("house", {"feed": {"x": [0.5] * 13}, "fetch": ["w"]}, False),
        ("ratio", {"feed": {"a": [1] * 6, "b": [[0] * 3] * 2}}, True),
        ("fixed", {"feed": {"x": [[0.5] * 13] * 5}}, True),
        ("wide", {"feed": [{"x": [1]}, {"x": [1, 2]}]}, True),
        ("text", {"feed": {"words": ["hello", "a b c"]}}, True),
        ("text", {"feed": {"input_ids": [len(VOCABULARY)], "attention_mask": [1], "token_type_ids": [0]}}, False),
    ],
)
def test_the_schemas_agree_with_the_server(zoo, document, model, body, fits):
    operation = document["paths"][f"/{model}/prediction"]["post"]
    reply = zoo.post(model, json.dumps(body))
    assert validator(document, operation["requestBody"]).is_valid(body) == fits
    assert reply.status == (200 if fits else 400)
    described = operation["responses"]["200"] if fits else document["components"]["responses"]["Error400"]
    validator(document, described).validate(reply.json)
    assert not validator(document, described).is_valid({"result": {"unheard_of": [1]}})


def test_an_example_keeps_to_what_the_model_and_json_can_take():
    assert example_for(TensorSpec("ids", "int64", (-1, 2), id_limit=1)) == {"feed": {"ids": [0, 0]}}
    assert example_for(TensorSpec("video", "float32", (1, 16, 3, 224, 224))) is None
    outputs = TensorSpec("spectrum", "complex64", (-1,)), TensorSpec("power", "float32", (-1,))
    assert example_for(TensorSpec("x", "bool", ()), outputs=outputs) == {"feed": {"x": True}, "fetch": ["power"]}


def test_no_model_can_be_named_as_one_of_these_routes():
    app = Flask(__name__, static_folder=None)
    for module in (console, openapi):
        module.add_routes(app, None)
    paths = [rule.rule for rule in app.url_map.iter_rules()]
    assert {"/", "/openapi.json"} < set(paths)
    for path in paths:
        with pytest.raises(StartupError, match="a model cannot be named"):
            check_name(path[1:])


def test_the_console_serves_its_own_files_and_no_others(zoo):
    page = zoo.get("/")
    assert page.headers["Content-Type"] == "text/html; charset=utf-8"
    policy = dict(part.split(" ", 1) for part in page.headers["Content-Security-Policy"].split("; "))
    assert (policy["default-src"], policy["script-src"], policy["connect-src"]) == ("'none'", "'self'", "'self'")
    assert zoo.get("/v1/console/static/main.js").headers["Content-Type"] == "text/javascript; charset=utf-8"
    for file in ("absent.js", "__init__.py", "..%2F__init__.py"):
        assert zoo.get(f"/v1/console/static/{file}").status == 404
    assert 'takes GET, not "POST"' in zoo.request("POST", "/", "{}").error(405)

"""Each task in the console, in /openapi.json and in `opserve predict`. The server loads its models on demand."""

import json
import re
import subprocess

import jsonschema_rs
import numpy as np
import pytest
import schemathesis
from playwright.sync_api import expect

from tests.support.audio import save_whisper, tone, wav_file
from tests.support.browsers import copied_results, field, output, press
from tests.support.console_models import MARKUP
from tests.support.generators import save_decoder
from tests.support.images import image_file, noise
from tests.support.models import build, house, save
from tests.support.servers import FREE_PORTS, OPSERVE, Server, write_config
from tests.support.text_files import write_files
from tests.support.text_heads import save_answerer, save_nli, save_reranker

pytestmark = pytest.mark.real
TABLE = """
from opserve_server.ops import Op, Signature, TensorSpec

class Table(Op):
    def signature(self, incoming):
        town = TensorSpec("Home town", "string", (-1,), labels=("Oslo", "Bergen"), nullable=True)
        columns = [town, TensorSpec("Age (years)", "float64", (-1,), nullable=True), TensorSpec("n", "int64", (-1,))]
        return Signature(columns, columns)

    def run(self, inputs, ctx):
        return inputs
"""


def save_detector(folder):
    """It sees a dog in the lower left quarter of any image."""
    graph = """(float[N, 3, H, W] pixel_values) => (float[N, 1, 2] logits, float[N, 1, 4] pred_boxes) {
        mean = ReduceMean <keepdims = 0> (pixel_values, axes)
        column = Reshape(mean, shape)
        zeros = Sub(column, column)
        logits = Add(zeros, chances)
        pred_boxes = Add(zeros, place)
    }"""
    constants = {"chances": np.float32([2, 0]), "place": np.float32([0.25, 0.75, 0.5, 0.5])}
    save(build(graph, axes=[1, 2, 3], shape=[-1, 1, 1], **constants), folder / "model.onnx")
    processor = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 8, "longest_edge": 12}}
    config = {"model_type": "detr", "id2label": {0: "dog"}}
    write_files(folder, {"config.json": config, "preprocessor_config.json": processor})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module")
def server(folder):
    savers = {"reranker": save_reranker, "qa": save_answerer, "nli": save_nli}
    for name, save_model in savers.items():
        save_model(folder / name, length=128)
    save_detector(folder / "detector")
    save_whisper(folder / "whisper")
    save_decoder(folder / "chat", says=["Hi"], length=256)
    (folder / "table.py").write_text(TABLE)
    models = {name: {"source": name} for name in (*savers, "detector", "whisper", "chat")}
    models["table"] = {"pipeline": [{"op": "table:Table"}]}
    save(house(1), folder / "house/1/model.onnx")
    models["house"] = {"source": "house", "shadow_percent": 100}
    config = write_config(folder, models, memory_budget="8GB", reload_interval=0.2, state_dir="state")
    server = Server("serve", *FREE_PORTS, "--config", config)
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture
def console(visit, server):
    return lambda model: visit(f"http://{server.http}/", model=model)


def bars(page):
    return field(page, "Result").get_by_role("listitem").locator("span:first-child")


def test_only_the_model_that_the_reader_opens_is_loaded(visit, server):
    page = visit(f"http://{server.http}/")
    expect(page.get_by_text("No model is loaded")).to_be_visible()
    page.get_by_role("link", name="reranker unloaded").click()
    field(page, "text_pair").fill(json.dumps([f"c {MARKUP}", "a"]))
    press(page, "Run")
    expect(bars(page)).to_have_text(["a", f"c {MARKUP}"])
    assert [model["name"] for model in server.get("/health/ready").json["models"] if model["state"] == "ready"] == [
        "reranker"
    ]


def test_an_answer_is_marked_in_its_context(console):
    page = console("qa")
    field(page, "context").fill("🙂🙂 <b> hello, world x")
    field(page, "parameters").fill('{"top_k": 2, "handle_impossible_answer": true}')
    press(page, "Run")
    expect(field(page, "Result").locator("mark")).to_have_text(["hello, world"])
    expect(bars(page)).to_have_count(2)


def test_candidate_labels_are_ranked(console):
    page = console("nli")
    expect(field(page, "parameters")).to_have_value(re.compile("candidate_labels"))
    field(page, "parameters").fill('{"candidate_labels": ["c", "a"]}')
    press(page, "Run")
    expect(bars(page)).to_have_text(["a", "c"])


def test_a_box_is_drawn_where_it_lies_in_the_image(console):
    page = console("detector")
    field(page, "image").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": image_file(noise(90, 900))}
    )
    expect(page.get_by_text("a.png, ")).to_be_visible()
    press(page, "Run")
    box, image = (page.locator(f".boxed {part}").bounding_box() for part in ("rect", "img"))
    quarter = {"x": image["x"], "y": image["y"] + image["height"] / 2}
    assert box == pytest.approx(quarter | {key: image[key] / 2 for key in ("width", "height")}, abs=3)


def test_a_recording_can_be_played_and_transcribed(console, tmp_path):
    page = console("whisper")
    (tmp_path / "a.wav").write_bytes(wav_file(tone(0.5)))
    field(page, "audio").set_input_files(tmp_path / "a.wav")
    expect(page.locator("audio")).to_have_js_property("duration", 0.5)
    press(page, "Run")
    expect(output(page, "text")).to_have_text("hello")
    assert copied_results(page, cwd=tmp_path)["language"] == ["en"]


def test_a_column_suggests_its_categories_and_may_be_left_empty(console):
    page = console("table")
    town, age, count = (
        page.get_by_role("combobox", name=name, exact=True) for name in ("Home town", "Age (years)", "n")
    )
    assert town.evaluate("input => [...input.list.options].map(option => option.value)") == ["Oslo", "Bergen"]
    for cell, text in ((town, "Bergen"), (age, ""), (count, "")):
        cell.fill(text)
    press(page, "Run")
    expect(count).to_have_accessible_description(re.compile("needs a value"))
    count.fill("7")
    assert copied_results(page) == {"Home town": ["Bergen"], "Age (years)": ["NaN"], "n": [7]}


def test_a_schema_binds_the_chat_and_the_form(console):
    page = console("chat")
    field(page, "JSON schema").fill('{"const": 41}')
    press(page, "Send")
    expect(page.locator(".assistant")).to_have_text("41")
    page.get_by_role("radio", name="Tensors").check()
    field(page, "JSON schema").fill('{"type": "nothing"}')
    press(page, "Run")
    expect(field(page, "JSON schema")).to_have_attribute("aria-invalid", "true")
    field(page, "JSON schema").fill('{"const": 42}')
    press(page, "Run")
    expect(output(page, "text")).to_have_text("42")


def test_a_canary_is_marked_and_compared_with_the_stable_version(console, server, folder):
    page = console("house")
    expect(field(page, "x")).to_be_visible()
    save(house(2), folder / "staged/model.onnx").parent.rename(folder / "house/2")
    expect(field(page, "Versions").get_by_role("link")).to_have_text(["Version 1 (stable)", "Version 2 (canary)"])
    rollout = field(page, "Rollout")
    expect(rollout).to_contain_text("No outputs have been compared")
    server.predict("house", {"x": [1] * 13})
    expect(rollout).to_contain_text(re.compile(r"distance between their outputs is [\d.]+, over 1 request"))
    expect(rollout.locator("tbody tr")).to_have_text([re.compile(rf"{name}\)10\d") for name in ("stable", "canary")])


def test_every_example_in_the_openapi_document_works_and_fits_its_schemas(server):
    for name, _ in server.statuses():
        server.get(f"/{name}/metadata")
    document = server.get("/openapi.json").json
    schemathesis.openapi.from_dict(document).validate()
    posts = {path: item["post"] for path, item in document["paths"].items() if "post" in item}
    shared = ["/rerank", "/v1/rerank", "/v1/completions", "/v1/chat/completions"]
    assert {path for path in posts if not path.endswith("/prediction")} == {
        *shared,
        *(f"/v1/audio/{task}" for task in ("transcriptions", "translations")),
    }

    def check(content, value):
        jsonschema_rs.Draft202012Validator(content["schema"] | {"components": document["components"]}).validate(value)

    for path, operation in posts.items():
        if not (asked := operation["requestBody"]["content"].get("application/json")):
            continue
        check(asked, asked["example"])
        reply = server.request("POST", path, json.dumps(asked["example"]))
        assert reply.status == 200, reply.body
        check(operation["responses"]["200"]["content"]["application/json"], reply.json)
        if path in shared:
            check(
                operation["responses"]["default"]["content"]["application/json"],
                server.request("POST", path, "{}").json,
            )


def test_predict_answers_the_questions_in_a_csv_file(server, tmp_path):
    (tmp_path / "a.csv").write_text('question,context\nx,"y hello, world"\nx,hello world z\n')
    command = [*OPSERVE, "predict", "qa", "--server", server.grpc, "--file", tmp_path / "a.csv", "--fetch", "answers"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [json.loads(line)["result"]["answers"] for line in lines] == [[["hello, world"]], [["hello world"]]]

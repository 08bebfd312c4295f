"""The console, in Chromium. Each test also fails on a script error, a breach of policy or a call to another origin."""

import ast
import json
import os
import re
import subprocess
import sys
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.special import softmax

from tests.support.browsers import chromium
from tests.support.console_models import COLOURS, MARKUP, ODD_NAME, SAYS, save_console_models
from tests.support.images import image_file, noise
from tests.support.models import direct, embedding, house, save
from tests.support.servers import FREE_PORTS, Server, wait_until, write_config

pytestmark = pytest.mark.real
expect.set_options(timeout=30_000)

KEY = "sesame-$7c1f'09e2"
ROW = list(range(13))
AWKWARD = f'{MARKUP} it\'s "$HOME" `id` \\ true\nEND\n你好 🙂'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    models = save_console_models(folder)
    models["broken"] = {"source": "house", "optional": True, "pipeline": [{"op": "sample_ops:Broken"}]}
    models["obey"] = {"source": "house", "pipeline": [{"op": "infer"}, {"op": "sample_ops:Obey"}]}
    server = Server("serve", *FREE_PORTS, "--config", write_config(folder, models, api_key=KEY), api_key=KEY)
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a server's console, and gives the page."""
    faults = []

    def visit(server, **place):
        origin = f"http://{server.http}/"
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith((origin, "data:")) or faults.append(sent.url))
        page.on("console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line.text))
        page.goto(f"{origin}#{urlencode(place)}")
        return page

    with browser.new_context(permissions=["clipboard-read"]) as context:
        yield visit
    assert faults == []


@pytest.fixture
def console(visit, server):
    """Opens the page of a model, and gives the key."""

    def console(model):
        page = visit(server, model=model)
        page.get_by_label("API key").fill(KEY)
        press(page, "Unlock")
        expect(page.get_by_role("heading", level=1)).to_have_text(model)
        return page

    return console


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def field(page, name):
    return page.get_by_label(name, exact=True)


def output(page, name):
    return field(page, "Result").locator(".output").filter(has=page.get_by_text(name, exact=True)).locator("pre, .text")


def price(version):
    return direct(house(seed=version), {"x": np.float32([ROW])})["y"]


def run_copied(page, language, api_key=KEY):
    """What the snippet prints, as it comes off the clipboard."""
    page.get_by_role("radio", name=language).check()
    press(page, "Copy")
    code = page.evaluate("navigator.clipboard.readText()")
    assert "sesame" not in code
    environment = {"PATH": os.environ["PATH"]} | ({"OPSERVE_API_KEY": api_key} if api_key else {})
    command = ["sh"] if language == "curl" else [sys.executable, "-"]
    return subprocess.check_output(command, input=code, env=environment, text=True, timeout=90)


def copied_results(page, **options):
    by_curl = json.loads(run_copied(page, "curl", **options))["result"]
    assert ast.literal_eval(run_copied(page, "Python", **options)) == by_curl
    return by_curl


def test_it_asks_for_the_key_and_keeps_it_for_the_tab(visit, server):
    page = visit(server)
    expect(field(page, "API key")).to_be_focused()
    assert "house" not in page.content()
    for wrong, message in [("guess", "refused that key"), ("鍵", "ASCII")]:
        field(page, "API key").fill(wrong)
        press(page, "Unlock")
        expect(field(page, "API key")).to_have_accessible_description(re.compile(message))
    field(page, "API key").fill(f" {KEY} ")
    press(page, "Unlock")
    expect(page.get_by_role("heading", level=1)).to_have_text("house")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("house")
    assert "sesame" not in page.content() + page.url
    press(page, "Forget the key")
    expect(field(page, "API key")).to_be_visible()


def test_it_describes_a_model_and_runs_each_version(console):
    page = console("house")
    expect(page.locator(".facts")).to_have_text(re.compile(r"Device\s*cpu, fp32.*Worker memory\s*[\d.]+ MiB"))
    expect(field(page, "Inputs").locator("td")).to_have_text(["x", "float32", "[-1, 13]", ""])
    for version in (2, 1):
        field(page, "x").fill(str(ROW))
        press(page, "Run")
        expect(field(page, "Result")).to_contain_text(f"from version {version}")
        np.testing.assert_allclose(json.loads(output(page, "y").inner_text()), price(version), rtol=1e-5)
        page.get_by_role("link", name="Version 1").click()
        expect(page.get_by_role("link", name="Version 1")).to_have_attribute("aria-current", "true")
    np.testing.assert_allclose(copied_results(page)["y"], price(1), rtol=1e-5)
    page.get_by_role("link", name="broken failed").click()
    expect(page.get_by_role("article")).to_contain_text("RuntimeError: no licence")


def test_plots_and_step_times_follow_the_traffic(console, server, tmp_path, background):
    page = console("obey")
    expect(field(page, "Requests").locator("strong")).to_have_text("0")
    expect(field(page, "Latency").locator("strong")).to_have_text("\N{EN DASH}")
    told = {"started": str(tmp_path / "started"), "wait_for": str(tmp_path / "gate")}
    held = background(server.predict, "obey", {"x": ROW}, parameters=told)
    wait_until((tmp_path / "started").exists)
    page.wait_for_timeout(1000)
    (tmp_path / "gate").touch()
    assert held.result().result
    server.predict("obey", {"x": [1]}).error(400)

    expect(field(page, "Batch size").locator("strong")).to_have_text("1")
    expect(field(page, "Latency").locator("strong")).to_have_text(re.compile(r"^[\d.]+ s$"))
    expect(field(page, "Latency").locator(".legend")).to_have_text(re.compile(r"^p95 [\d.]+ s$"))
    for plot in ("Requests", "Errors"):
        expect(field(page, plot).locator("strong")).to_have_text(re.compile("[1-9]"))
    steps = page.get_by_role("region", name="Pipeline").get_by_role("listitem")
    expect(steps.locator("code")).to_have_text(["queue", "reader", "infer", "Obey", "response"])
    seconds = float(steps.nth(3).locator("strong").inner_text().removesuffix(" s"))
    assert seconds == pytest.approx(server.metric("step_seconds_sum", model="obey", step="Obey"), abs=0.06)


def test_an_error_is_shown_beside_the_field_that_it_names(console):
    page = console(ODD_NAME)
    for name, typed, message in [
        ("id", "1.5", "feed.id is 1.5; expected an integer"),
        ("id.flags", "[true]", "feed.id.flags has 1 value"),
        ("id.flags", "", 'lacks the input "id.flags"'),
        ("id", "[1,", "id is not valid JSON"),
        ("parameters", "[1]", "parameters is a list"),
    ]:
        before = field(page, name).input_value()
        field(page, name).fill(typed)
        press(page, "Run")
        expect(field(page, name)).to_have_accessible_description(re.compile(re.escape(message)))
        expect(field(page, name)).to_be_focused()
        expect(page.locator("[aria-invalid]")).to_have_count(1)
        field(page, name).fill(before)
    press(page, "Run")
    expect(output(page, "out_id")).to_have_text("[1]")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_error_that_names_no_field_is_shown_with_its_request_id(console):
    page = console("obey")
    field(page, "parameters").fill('{"do": "return_an_object"}')
    press(page, "Run")
    expect(field(page, "Result").get_by_role("alert")).to_have_text(re.compile(r'step "Obey".*Request \w{16}'))


def test_names_outputs_and_errors_stay_text_and_numbers_stay_exact(console):
    page = console(ODD_NAME)
    field(page, "id").fill(json.dumps(MARKUP))
    press(page, "Run")
    expect(field(page, "id")).to_have_accessible_description(re.compile("<img src=x"))
    field(page, "words").fill(AWKWARD)
    field(page, "id").fill(str(2**63 - 1))
    press(page, "Run")
    assert output(page, "out_words").text_content() == AWKWARD
    expect(output(page, "out_id")).to_have_text(f"[{2**63 - 1}]")
    expect(page.get_by_role("region", name="Pipeline")).to_contain_text("<i>echo")
    expect(page.locator("main img, nav img, main i")).to_have_count(0)
    assert page.title() == f"{ODD_NAME} · opserve"
    assert copied_results(page) == {"out_words": [AWKWARD], "out_id": [2**63 - 1], "out_id.flags": [[True, True]]}


def test_an_image_file_gets_its_labels_as_bars(console):
    page = console("colour")
    bars = field(page, "Result").get_by_role("listitem")
    press(page, "Run")
    expect(bars).to_have_count(3)
    # Too large for one argument of a command.
    pixels = noise(300, 300) // np.uint8([3, 200, 1])
    field(page, "image").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": image_file(pixels)})
    expect(page.get_by_text("a.png, ")).to_be_visible()
    press(page, "Run")
    scores = softmax(pixels.mean((0, 1)) / 255)
    expect(bars).to_have_text([f"{COLOURS[index]}{scores[index]:.4f}" for index in (2, 0, 1)])
    share = "bar => parseFloat(getComputedStyle(bar, '::before').width) / bar.offsetWidth"
    assert bars.first.locator(".bar").evaluate(share) == pytest.approx(scores[2], abs=0.01)
    assert copied_results(page)["labels"] == [[COLOURS[2], "red", "green"]]

    field(page, "image").set_input_files({"name": "b.png", "mimeType": "image/png", "buffer": b"not an image"})
    expect(page.get_by_text("b.png, ")).to_be_visible()
    press(page, "Run")
    expect(field(page, "image")).to_have_accessible_description(re.compile("is not an image"))


def test_a_chat_streams_stops_and_remembers(console):
    page = console("chat")
    turns = page.get_by_role("log").locator("p")
    press(page, "Send")
    expect(turns).to_have_text(["What is the capital of France?", "".join(SAYS)])
    expect(page.get_by_text(re.compile(r"\d tokens in "))).to_be_visible()
    assert run_copied(page, "Python") == "".join(SAYS)
    assert run_copied(page, "curl").endswith("data: [DONE]\n\n")

    field(page, "Message").fill("x" * 3000)
    field(page, "Message").press("Enter")
    expect(field(page, "Message")).to_have_accessible_description(re.compile("too long"))
    field(page, "Message").fill(MARKUP)
    field(page, "Settings").fill('{"temperature": -1}')
    field(page, "Message").press("Enter")
    expect(field(page, "Settings")).to_have_accessible_description(re.compile("temperature"))

    field(page, "Settings").fill('{"ignore_eos": true, "max_tokens": 1800}')
    # The answer is stopped from within the page as soon as any of it shows, however slow this process is.
    stop_early = """log => new MutationObserver((_, observer) => {
        if (!log.children[3]?.textContent) return;
        observer.disconnect();
        log.closest("form").requestSubmit();
    }).observe(log, {childList: true, subtree: true})"""
    page.get_by_role("log").evaluate(stop_early)
    with page.expect_request("**/chat/completions") as sent:
        field(page, "Message").press("Enter")
    expect(page.get_by_text("Stopped")).to_be_visible()
    said = [turn["content"] for turn in sent.value.post_data_json["messages"]]
    assert said == ["What is the capital of France?", "".join(SAYS), MARKUP]
    assert 0 < turns.last.text_content().count(SAYS[0]) < 1800 // 4

    page.get_by_role("radio", name="Tensors").check()
    press(page, "Run")
    expect(output(page, "text")).to_have_text("".join(SAYS))
    field(page, "parameters").fill('{"beam_size": 500}')
    press(page, "Run")
    expect(field(page, "parameters")).to_have_accessible_description(re.compile("beam_size"))


def test_it_works_by_keyboard_alone(visit, server):
    page = visit(server)

    def tab_to(target):
        target.wait_for()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                assert target.evaluate("element => getComputedStyle(element).outlineStyle") == "solid"
                return
        pytest.fail(f"Tab never reaches {target}")

    expect(field(page, "API key")).to_be_focused()
    page.keyboard.type(f"{KEY}\n")
    tab_to(page.get_by_role("link", name="console"))
    page.keyboard.press("Enter")
    tab_to(field(page, "words"))
    page.keyboard.press("Control+a")
    page.keyboard.type("hello world")
    page.keyboard.press("Control+Enter")
    vectors = json.loads(output(page, "pooled_output").inner_text())
    np.testing.assert_allclose(vectors, [embedding(["hello", "world"])], atol=1e-5)
    # The page has been redrawn by now.
    expect(field(page, "Batch size").locator("strong")).to_have_text("1")
    expect(field(page, "words")).to_be_focused()
    tab_to(page.get_by_role("radio", name="curl"))
    page.keyboard.press("ArrowRight")
    tab_to(page.get_by_role("button", name="Copy"))
    page.keyboard.press("Space")
    assert "urllib" in page.evaluate("navigator.clipboard.readText()")


def test_it_fits_a_phone_and_follows_the_colour_scheme(console):
    page = console(ODD_NAME)
    page.set_viewport_size({"width": 340, "height": 700})
    press(page, "Run")
    output(page, "out_words").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    for scheme, is_light in [("light", True), ("dark", False)]:
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert all((int(part) > 128) == is_light for part in re.findall(r"\d+", colour))


def test_with_no_key_it_follows_a_repository_and_says_when_the_server_goes(visit, serve, tmp_path):
    save(house(seed=1), tmp_path / "models/house/1/model.onnx")
    save(house(seed=2), tmp_path / "next/model.onnx")
    server = serve("--model-repository", tmp_path / "models", "--reload-interval", 0.2)
    page = visit(server)
    field(page, "x").fill(str(ROW))
    (tmp_path / "next").rename(tmp_path / "models/house/2")
    expect(field(page, "Versions")).to_have_text("Version 2")
    np.testing.assert_allclose(copied_results(page, api_key=None)["y"], price(2), rtol=1e-5)
    server.process.terminate()
    expect(page.get_by_role("alert")).to_contain_text("cannot reach the server")

"""The console's pages and forms, in Chromium."""

import json
import re
from urllib.parse import urljoin

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.special import softmax

from tests.support.browsers import (
    PHONE,
    copied_results,
    field,
    output,
    press,
    run_copied,
    unlock,
)
from tests.support.console_models import COLOURS, MARKUP, ODD_NAME, SAYS, save_console_models
from tests.support.images import image_file, noise
from tests.support.models import direct, embedding, house
from tests.support.reverse_proxy import ReverseProxy
from tests.support.servers import FREE_PORTS, Server, wait_until, write_config

pytestmark = pytest.mark.real

KEY = "sesame-$7c1f'09e2"
WITH_KEY = {"OPSERVE_API_KEY": KEY}
STEPS = [f"normalise_the_customer_features_{end}" for end in ("before", "after")]
ROW = list(range(13))
AWKWARD = f'{MARKUP} it\'s "$HOME" `id` \\ true\nEND\n你好 🙂'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    models = save_console_models(folder)
    models["broken"] = {"source": "house", "optional": True, "pipeline": [{"op": "sample_ops:Broken"}]}
    models["obey"] = {"source": "house", "pipeline": [{"op": "infer"}, {"op": "sample_ops:Obey"}]}
    models["obey"]["pipeline"][:0] = [{"op": "sample_ops:Obey", "name": name} for name in STEPS]
    server = Server("serve", *FREE_PORTS, "--config", write_config(folder, models, api_key=KEY), api_key=KEY)
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture
def console(visit, server):
    """Opens the page of a model, and gives the key."""

    def console(model):
        page = visit(f"http://{server.http}/", model=model)
        unlock(page, KEY)
        expect(page.get_by_role("heading", level=1)).to_have_text(model)
        return page

    return console


def price(version):
    return direct(house(seed=version), {"x": np.float32([ROW])})["y"]


def test_it_asks_for_the_key_and_keeps_it_for_the_tab(visit, server):
    page = visit(f"http://{server.http}/")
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
        page.get_by_role("link", name="Version 1").press("Enter")
        expect(page.get_by_role("link", name="Version 1")).to_have_attribute("aria-current", "true")
        expect(page.get_by_role("link", name="Version 1")).to_be_focused()
    expect(field(page, "Versions").get_by_role("link")).to_have_text(["Version 1", "Version 2 (default)"])
    np.testing.assert_allclose(copied_results(page, **WITH_KEY)["y"], price(1), rtol=1e-5)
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
    expect(steps.locator("code")).to_have_text(["queue", "reader", *STEPS, "infer", "Obey", "response"])
    seconds = float(steps.nth(2).locator("strong").inner_text().removesuffix(" s"))
    assert seconds == pytest.approx(server.metric("step_seconds_sum", model="obey", step=STEPS[0]), abs=0.06)
    whole = (
        "name => name.scrollWidth <= name.clientWidth && name.parentNode.scrollHeight <= name.parentNode.offsetHeight"
    )
    for size in (page.viewport_size, PHONE):
        page.set_viewport_size(size)
        assert all(name.evaluate(whole) for name in steps.locator("code").all())


def test_an_error_is_shown_beside_the_field_that_it_names(console):
    page = console(ODD_NAME)
    for name, typed, message in [
        ("id", "1.5", "id is 1.5; expected an integer"),
        ("id.flags", "[true]", "id.flags has 1 value"),
        ("id.flags", "", "id.flags needs a value"),
        ("id", "[1,", "id cannot be read. Write it like 1,"),
        ("parameters", "[1]", "Write parameters as names and values"),
    ]:
        before = field(page, name).input_value()
        field(page, name).fill(typed)
        press(page, "Run")
        expect(field(page, name)).to_have_accessible_description(re.compile(f"^{re.escape(message)}"))
        expect(field(page, name)).to_be_focused()
        expect(page.locator("[aria-invalid]")).to_have_count(1)
        field(page, name).fill(before)
        expect(page.get_by_role("alert")).to_have_count(0)
    press(page, "Run")
    expect(output(page, "out_id")).to_have_text("[1]")
    expect(page.get_by_text("an earlier request")).to_be_hidden()
    field(page, "id").fill("2")
    expect(page.get_by_text("an earlier request")).to_be_visible()


def test_a_text_that_is_too_long_is_cut_only_when_asked_and_says_so(console):
    page = console("console")
    field(page, "words").fill("hello " * 600)
    press(page, "Run")
    expect(field(page, "words")).to_have_accessible_description(re.compile(r"602 tokens[^{]*Cut the text and run"))
    press(page, "Cut the text and run")
    expect(field(page, "Result")).to_contain_text("Cut: the text was too long")
    assert json.loads(run_copied(page, "curl", **WITH_KEY))["truncated_rows"] == [0]
    field(page, "words").fill("hello")
    press(page, "Run")
    expect(output(page, "pooled_output")).to_be_visible()
    expect(field(page, "Result")).not_to_contain_text("Cut")


def test_an_error_that_names_no_field_is_shown_with_its_request_id(console):
    page = console("obey")
    field(page, "parameters").fill('{"do": "return_an_object"}')
    press(page, "Run")
    expect(field(page, "Result").get_by_role("alert")).to_have_text(re.compile(r'step "normalise.*Request \w{16}'))
    field(page, "parameters").fill("")
    expect(page.get_by_role("alert")).to_have_count(0)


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
    assert copied_results(page, **WITH_KEY) == {
        "out_words": [AWKWARD],
        "out_id": [2**63 - 1],
        "out_id.flags": [[True, True]],
    }


def test_a_photo_gets_its_labels_as_bars_and_snippets_that_read_it(console, tmp_path):
    page = console("colour")
    bars = field(page, "Result").get_by_role("listitem")
    press(page, "Run")
    expect(bars).to_have_count(3)
    pixels, photo = noise(1500, 1500) // np.uint8([2, 3, 1]), tmp_path / "Ada's $photo.png"
    photo.write_bytes(image_file(pixels))
    assert photo.stat().st_size > 5 * 2**20
    field(page, "image").set_input_files(photo)
    expect(page.get_by_text("photo.png, ")).to_be_visible()
    press(page, "Run")
    scores = softmax(pixels.mean((0, 1)) / 255)
    expect(bars.locator("span:first-child")).to_have_text([COLOURS[index] for index in (2, 0, 1)])
    assert [float(score) for score in bars.locator("data").all_inner_texts()] == pytest.approx(
        scores[[2, 0, 1]], abs=1e-3
    )
    share = "bar => parseFloat(getComputedStyle(bar, '::before').width) / bar.offsetWidth"
    assert bars.first.locator(".bar").evaluate(share) == pytest.approx(scores[2], abs=0.01)
    np.testing.assert_allclose(copied_results(page, cwd=tmp_path, **WITH_KEY)["scores"], [scores[[2, 0, 1]]], atol=1e-3)

    field(page, "image").set_input_files({"name": "b.png", "mimeType": "image/png", "buffer": b"not an image"})
    expect(page.get_by_text("b.png, ")).to_be_visible()
    press(page, "Run")
    expect(field(page, "image")).to_have_accessible_description(re.compile("is not an image"))


def test_it_works_behind_a_reverse_proxy_under_a_path(visit, server):
    with ReverseProxy(server.http) as front:
        page = visit(front.url, model="house")
        unlock(page, KEY)
        field(page, "x").fill(str(ROW))
        press(page, "Run")
        np.testing.assert_allclose(json.loads(output(page, "y").inner_text()), price(2), rtol=1e-5)
        np.testing.assert_allclose(copied_results(page, **WITH_KEY)["y"], price(2), rtol=1e-5)
        expect(field(page, "The same call")).to_contain_text(f"{front.url}house/prediction")
        [described] = server.get("/openapi.json").json["servers"]
        assert urljoin(f"{front.url}openapi.json", described["url"]) == front.url


def test_a_generated_text_that_reaches_its_limit_is_marked_in_the_form(console):
    page = console("chat")
    page.get_by_role("radio", name="Tensors").check()
    press(page, "Run")
    expect(output(page, "text")).to_have_text("".join(SAYS))
    expect(field(page, "Result")).not_to_contain_text("Cut")
    field(page, "parameters").fill('{"max_tokens": 1}')
    press(page, "Run")
    expect(field(page, "Result")).to_contain_text("Cut: the answer reached max_tokens")
    field(page, "parameters").fill('{"beam_size": 500}')
    press(page, "Run")
    expect(field(page, "parameters")).to_have_accessible_description(re.compile("beam_size"))
    field(page, "parameters").fill("")
    field(page, "messages").fill(json.dumps([{"role": "user", "content": "a " * 3000}]))
    press(page, "Run")
    expect(field(page, "messages")).to_have_accessible_description(re.compile("too long"))
    expect(page.get_by_role("button", name="Cut the text and run")).to_have_count(0)


@pytest.mark.release
def test_it_works_by_keyboard_alone(visit, server):
    page = visit(f"http://{server.http}/")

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
    page = console("house")
    page.set_viewport_size(PHONE)
    menu = page.get_by_role("combobox", name="Model")
    expect(menu.get_by_role("option")).to_have_text(
        ["house", "console", "colour", "chat", ODD_NAME, "broken (failed)", "obey"]
    )
    menu.select_option(ODD_NAME)
    expect(field(page, "words")).to_be_in_viewport(ratio=1)
    press(page, "Run")
    expect(output(page, "out_words")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    for scheme, is_light in [("light", True), ("dark", False)]:
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert all((int(part) > 128) == is_light for part in re.findall(r"\d+", colour))

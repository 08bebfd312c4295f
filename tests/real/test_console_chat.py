"""The console's chat, in Chromium. A reverse proxy lets each test decide when an answer goes on."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.browsers import PHONE, field, figure, press, run_copied
from tests.support.console_models import MARKUP, SAYS
from tests.support.generators import save_decoder
from tests.support.reverse_proxy import ReverseProxy
from tests.support.servers import FREE_PORTS, Server, wait_until, write_config

pytestmark = pytest.mark.real

QUESTION, ANSWER = "What is the capital of France?", "".join(SAYS)
COMPLETIONS = "**/chat/completions"
ENDLESS = '{"ignore_eos": true, "max_tokens": 200}'
TALL = "line\n" * 40


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_decoder(folder / "chat", says=SAYS, length=2048)
    models = {"chat": {"source": "chat"}, "other": {"source": "absent.onnx", "optional": True}}
    server = Server("serve", *FREE_PORTS, "--config", write_config(folder, models))
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture
def front(server):
    with ReverseProxy(server.http) as front:
        yield front


@pytest.fixture
def page(front, visit):
    return visit(front.url, model="chat")


def say(page, text):
    """Gives the body that was sent."""
    field(page, "Message").fill(text)
    with page.expect_request(COMPLETIONS) as sent:
        field(page, "Message").press("Enter")
    return sent.value.post_data_json


def turns(page):
    return page.get_by_role("log").locator("> div")


def begin_long_answer(page, front, question=TALL):
    field(page, "Settings").fill(ENDLESS)
    front.hold()
    say(page, question)
    front.release(2)
    expect(turns(page).last).to_contain_text(SAYS[0].strip())


def test_it_remembers_the_conversation_and_sends_a_system_prompt_from_either_place(page):
    press(page, "Send")
    expect(page.get_by_text(re.compile(r"\d tokens in "))).to_be_visible()
    expect(turns(page)).to_have_text([QUESTION, ANSWER])
    field(page, "System prompt").fill("Be brief.")
    field(page, "Settings").fill('{"messages": [{"role": "system", "content": "Speak French."}]}')
    assert [(turn["role"], turn["content"]) for turn in say(page, MARKUP)["messages"]] == [
        *[("system", "Be brief."), ("system", "Speak French.")],
        *[("user", QUESTION), ("assistant", ANSWER), ("user", MARKUP)],
    ]
    expect(turns(page)).to_have_text([QUESTION, ANSWER, MARKUP, ANSWER])


def test_a_refusal_appears_under_its_field_until_that_changes(page):
    for name, typed, message in [
        ("Message", "x" * 3000, "tokens"),
        ("Settings", '{"temperature": -1}', "temperature"),
        ("Settings", '{"n": 2}', "cannot take n"),
        ("Settings", '{"model": "other"}', "cannot take model"),
    ]:
        field(page, name).fill(typed)
        press(page, "Send")
        expect(field(page, name)).to_have_accessible_description(re.compile(message))
        field(page, "Message").fill(QUESTION)
        expect(page.get_by_role("alert")).to_have_count(0)
    expect(turns(page)).to_have_count(0)


def test_an_answer_that_reaches_the_limit_is_marked(page):
    field(page, "Settings").fill('{"max_tokens": 1}')
    press(page, "Send")
    expect(turns(page).last).to_have_text(re.compile(f"^{SAYS[0]}Cut: the answer reached max_tokens"))


def test_the_copied_code_runs_with_settings_that_openais_client_lacks(page):
    field(page, "Settings").fill('{"top_k": 1, "ignore_eos": true, "max_tokens": 5}')
    assert run_copied(page, "Python") == ANSWER + SAYS[0]
    assert run_copied(page, "curl").endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("size", [PHONE, pytest.param({"width": 1280, "height": 720}, marks=pytest.mark.release)])
def test_an_answer_that_breaks_off_shows_that_in_view_even_in_a_full_log(page, front, size):
    page.set_viewport_size(size)
    begin_long_answer(page, front)
    front.break_off()
    expect(turns(page).last.get_by_role("alert")).to_contain_text("The answer broke off: the connection closed")
    expect(turns(page).last.get_by_role("alert")).to_be_in_viewport(ratio=1)


def test_an_error_event_ends_an_answer_with_the_servers_words(page):
    events = [{"choices": [{"index": 0, "delta": {"content": "Bon"}}]}, {"error": {"message": "the worker crashed"}}]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route(COMPLETIONS, lambda route: route.fulfill(body=body, content_type="text/event-stream"))
    press(page, "Send")
    expect(turns(page).last).to_have_text("BonThe answer broke off: the worker crashed")


def test_a_growing_answer_moves_neither_stop_nor_a_log_that_was_scrolled_up(page, front):
    page.set_viewport_size(PHONE)
    begin_long_answer(page, front)
    log, stop = page.get_by_role("log"), page.get_by_role("button", name="Stop")
    expect(turns(page).last).to_be_in_viewport()
    expect(stop).to_be_in_viewport(ratio=1)
    log.evaluate("log => log.scrollTop = 20")
    front.release(60)
    expect(turns(page).last).to_contain_text(ANSWER * 10)
    assert log.evaluate("log => log.scrollTop") == 20
    expect(stop).to_be_in_viewport(ratio=1)
    with page.expect_event("requestfailed", lambda sent: sent.method == "POST"):
        stop.click()
    expect(turns(page).last).to_contain_text("Stopped before the end")


def test_a_chat_is_kept_when_it_is_left_and_its_request_is_cancelled(page, front):
    begin_long_answer(page, front, QUESTION)
    page.get_by_role("link", name="Version 1").click()
    front.release(4)
    expect(turns(page).last).to_contain_text(ANSWER)
    with page.expect_event("requestfailed", lambda sent: sent.method == "POST"):
        page.get_by_role("link", name="other").click()
    page.get_by_role("link", name="chat").click()
    expect(turns(page)).to_have_text([QUESTION, re.compile("Stopped before the end")])
    assert len(say(page, "And then?")["messages"]) == 3


def test_a_generator_gets_plots_of_its_tokens_and_its_cache(page, server):
    expect(figure(page, "Tokens")).to_have_text("0")
    expect(figure(page, "Cache")).to_have_text("0%")
    feed, endless = {"input_ids": list(range(5, 50)) * 4}, {"ignore_eos": True, "max_tokens": 1800}
    with server.client("chat") as client:
        # A reading has to fall within a stream, so they follow one another until one does.
        def reading_shows_the_cache_in_use():
            shown = {figure(page, "Cache").inner_text() for _ in client.stream(feed, "ids", parameters=endless)}
            return shown - {"0%"}

        assert all(re.fullmatch(r"[\d.]+%", share) for share in wait_until(reading_shows_the_cache_in_use))
        client.predict(feed, "ids", parameters={"max_tokens": 2})
    expect(field(page, "Cache").locator(".legend")).to_have_text(re.compile(r"^hits [1-9][\d.]*%$"))
    expect(figure(page, "Tokens")).to_have_text(re.compile("[1-9]"))
    expect(field(page, "Tokens").locator(".legend")).to_have_text(re.compile("^prompt .*[1-9]"))
    for plot in ("First token", "Between tokens"):
        expect(figure(page, plot)).to_have_text(re.compile(r"^[\d.]+ [µm]?s$"))
    expect(figure(page, "Cache")).to_have_text("0%")
    page.get_by_role("link", name="other failed").click()
    expect(page.get_by_role("region", name="Traffic")).to_be_visible()
    expect(page.get_by_role("region", name="Generation")).to_be_hidden()

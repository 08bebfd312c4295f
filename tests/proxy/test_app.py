"""Flask's hooks run around views that are coroutines."""

import asyncio
import time

import pytest
from flask import g, request
from werkzeug.test import EnvironBuilder

from opserve_protos.errors import NotFound
from opserve_proxy.factory import create_app
from opserve_proxy.groups import GroupReply, Member
from opserve_proxy.upstream import Upstream
from tests.support.access import proxy_settings


@pytest.mark.parametrize(
    ("action", "status", "expected"),
    [
        ("answer", 200, ["before", "view", "after 200", "teardown"]),
        ("raise", 404, ["before", "view", "after 404", "teardown"]),
        ("intercept", 202, ["before", "after 202", "teardown"]),
        ("break", 500, ["before", "view", "after 200", "after 500", "teardown"]),
    ],
)
def test_hooks_run_in_flasks_order(action, status, expected):
    settings, events = proxy_settings(), []
    app = create_app(settings, Upstream(settings))

    @app.get("/hooked")
    async def view():
        await asyncio.sleep(0)
        events.append("view")
        if action == "raise":
            raise NotFound("no")
        return "yes"

    @app.before_request
    def before():
        events.append("before")
        return ("later", 202) if action == "intercept" else None

    @app.after_request
    def after(response):
        events.append(f"after {response.status_code}")
        assert action != "break"
        return response

    @app.teardown_request
    def teardown(_):
        assert request.path == "/hooked"
        events.append("teardown")

    response = asyncio.run(app.respond(EnvironBuilder("/hooked").get_environ(), b"", time.monotonic()))
    assert (response.status_code, events) == (status, expected)


@pytest.mark.parametrize("intercepts", [False, True])
def test_hooks_apply_to_every_member_of_a_group(intercepts):
    settings = proxy_settings()
    app = create_app(settings, Upstream(settings))

    @app.post("/together")
    def view():
        reply = GroupReply()
        reply.bodies = [member.content.upper() for member in g.members]
        return reply

    app.before_request(lambda: ("no", 403) if intercepts else None)
    app.after_request(lambda response: response.headers.add("X-Hooked", "yes") or response)
    environ = EnvironBuilder("/together", method="POST").get_environ()
    replies = asyncio.run(app.respond_to_group([Member(environ, None, body, "id", 0) for body in (b"a", b"b")]))
    if intercepts:
        # Each then comes alone, and meets the hook itself.
        assert replies == [None, None]
    else:
        assert [(status, dict(headers)[b"X-Hooked"], body) for status, headers, body in replies] == [
            (200, b"yes", b"A"),
            (200, b"yes", b"B"),
        ]


@pytest.mark.parametrize(
    ("path", "body", "model"),
    [
        ("/v1/embeddings", b'{"model": "bert"}', "bert"),
        ("/v1/embeddings", b"{}", ""),
        ("/GeneralModelService/inference", b"[", ""),
    ],
)
def test_a_refusal_is_counted_once_even_if_the_request_names_no_model(path, body, model):
    settings, counted = proxy_settings(), []
    upstream = Upstream(settings)
    upstream.report_refusal = lambda *refusal: counted.append(refusal)
    environ = EnvironBuilder(path, method="POST").get_environ()
    asyncio.run(create_app(settings, upstream).respond(environ, body, time.monotonic()))
    assert counted == [(model, "INVALID_ARGUMENT")]

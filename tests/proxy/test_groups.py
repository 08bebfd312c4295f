"""Groups at the gate, with a router that stands in for the servers."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from opserve_protos.errors import DeadlineExceeded, Unavailable
from opserve_protos.messages import Response
from opserve_proxy.factory import create_app
from opserve_proxy.gate import Gate
from opserve_proxy.upstream import Upstream
from tests.support.access import proxy_settings
from tests.support.models import random

PLAIN = {"feed": {"x": [1]}}


def play(script, predict):
    """`script` gets a function that posts a body and gives the status and the JSON. Returns the refusals counted."""
    settings, counted = proxy_settings(), []

    class Stub(Upstream):
        router = SimpleNamespace(is_stackable=lambda *_: True, predict=predict)

        def report_refusal(self, model, code):
            counted.append(code)

    async def post(body, headers=(), uploaded=None):
        sent, uploads = [], [{"type": "http.request", "body": json.dumps(body).encode()}]

        async def receive():
            if uploaded:
                await uploaded.wait()
            return uploads.pop() if uploads else await asyncio.Future()

        async def send(message):
            sent.append(message)

        scope = {"method": "POST", "scheme": "http", "path": "/m/prediction", "query_string": b""}
        await gate(scope | {"headers": [(b"host", b"localhost"), *headers]}, receive, send)
        return sent[0]["status"], json.loads(sent[1]["body"])

    gate = Gate(create_app(settings, Stub(settings)), settings)
    asyncio.run(asyncio.wait_for(script(post), 5))
    return counted


def answer(**extras):
    return Response("m", "1", {"y": random(2, 1)}, "id", **extras)


def test_a_slow_upload_does_not_pass_its_deadline_on(monkeypatch):
    now, header = [100.0], [(b"x-request-timeout", b"10")]
    monkeypatch.setattr("opserve_proxy.gate.time", SimpleNamespace(monotonic=lambda: now[0]))

    async def predict(model, version, translate, deadline):
        if deadline < now[0]:
            raise DeadlineExceeded("too late", "id")
        return answer()

    async def script(post):
        uploaded = asyncio.Event()
        slow = asyncio.create_task(post(PLAIN, header, uploaded))
        await asyncio.sleep(0)
        now[0] += 60
        uploaded.set()
        assert [status for status, _ in await asyncio.gather(slow, post(PLAIN, header))] == [504, 200]

    play(script, predict)


@pytest.mark.parametrize("other", [{"version": 2}, {"fetch": ["y"]}])
def test_a_request_does_not_wait_for_a_group_that_it_is_no_part_of(other):
    calls = []

    async def predict(*_):
        calls.append(asyncio.Future())
        if len(calls) == 2:
            for call in calls:
                call.set_result(answer())
        return await calls[-1]

    async def script(post):
        assert [status for status, _ in await asyncio.gather(post(PLAIN), post(PLAIN | other))] == [200, 200]

    play(script, predict)


def test_a_lone_member_learns_of_its_truncated_rows():
    async def predict(*_):
        return answer(truncated_rows=(1,))

    async def script(post):
        assert (await post(PLAIN))[1].get("truncated_rows") == [1]

    play(script, predict)


def test_a_group_that_no_server_answers_is_not_sent_again():
    calls = []

    async def predict(*_):
        calls.append(1)
        raise Unavailable("the stream ended")

    async def script(post):
        assert [status for status, _ in await asyncio.gather(post(PLAIN), post(PLAIN))] == [503, 503]

    assert (play(script, predict), len(calls)) == (["UNAVAILABLE"] * 2, 1)

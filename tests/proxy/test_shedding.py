"""Which calls the proxy refuses without asking a server."""

import asyncio
from types import SimpleNamespace

import pytest
from flask import Flask, g

from opserve_protos.errors import Overloaded
from opserve_protos.messages import Request
from opserve_protos.v1 import inference_pb2 as pb
from opserve_proxy.shedding import SheddingRouter


class Scene:
    """A router, and a server on which each version holds `room` calls until they are let go."""

    def __init__(self, room):
        self.room, self.held, self.asked, self.reported, self.now = room, {}, 0, [], 0.0
        self.router = SheddingRouter(lambda *refusal: self.reported.append(refusal), lambda: self.now)
        self.router.replace([self])

    async def metadata(self, model, version, deadline):
        return SimpleNamespace(name=model, signature_id="", max_request_bytes=1000, idempotent=True)

    async def predict(self, message, deadline):
        self.asked += 1
        held = self.held.setdefault((message.model, message.version), [])
        if len(held) >= self.room:
            raise Overloaded("it is full", "theirs")
        held.append(asyncio.Event())
        await held[-1].wait()
        return pb.PredictResponse()

    async def call(self, model="house", version="1"):
        """Who refused it, or "taken"."""

        async def translate(metadata):
            return Request(model)

        before = self.asked
        task = asyncio.create_task(self.router.predict(model, version, translate, None))
        await asyncio.sleep(0)
        if not task.done():
            return "taken"
        assert (type(task.exception()), task.exception().message) == (Overloaded, "it is full")
        return "server" if self.asked > before else "proxy"

    async def finish_one(self):
        self.held["house", "1"].pop(0).set()
        await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def in_a_view():
    with Flask(__name__).app_context():
        g.request_id = "ours"
        yield


async def filled():
    scene = Scene(room=2)
    assert [await scene.call() for _ in range(5)] == ["taken", "taken", "server", "proxy", "proxy"]
    return scene


def test_a_full_version_gets_a_call_for_each_that_ends_and_the_rest_are_counted():
    async def play():
        scene = await filled()
        await scene.finish_one()
        assert [await scene.call() for _ in range(2)] == ["taken", "proxy"]
        assert scene.reported == [("house", "OVERLOADED", "1")] * 3

    asyncio.run(play())


def test_other_models_and_versions_are_not_held_back():
    async def play():
        scene = await filled()
        assert [await scene.call(model="other"), await scene.call(version="2")] == ["taken", "taken"]

    asyncio.run(play())


def test_room_that_other_callers_leave_is_found():
    async def play():
        scene = await filled()
        scene.room, scene.now = 3, 0.25
        assert [await scene.call() for _ in range(3)] == ["taken", "server", "proxy"]

    asyncio.run(play())


def test_with_no_call_of_its_own_to_wait_for_it_always_asks():
    async def play():
        scene = Scene(room=0)
        assert [await scene.call() for _ in range(3)] == ["server"] * 3

    asyncio.run(play())

"""The callers who wait for a model's first load."""

import asyncio
import gc
import time
import weakref
from pathlib import Path

import pytest

from opserve_protos.errors import DeadlineExceeded, Overloaded, SequenceLost, Unavailable
from opserve_server.base.config.schema import ModelConfig
from opserve_server.serving.models import waiting_room
from opserve_server.serving.scheduling.sequences import TeamsId


def play(script, **settings):
    room, model, order = waiting_room.WaitingRoom(), ModelConfig(name="m", base_dir=Path(), **settings), []

    def admit(name, size=0, deadline=None):
        room.admit(model, answer := asyncio.Future(), deadline, size, lambda: order.append(name), order.append)
        return answer

    asyncio.run(asyncio.wait_for(script(room, admit), 10))
    return order


@pytest.mark.parametrize("bound", [{"max_queue_size": 2}, {"max_queue_bytes": 250}])
def test_a_full_room_refuses_callers_until_one_leaves(bound):
    async def script(room, admit):
        first, _ = admit("first", 100), admit("second", 100)
        with pytest.raises(Overloaded, match='"m" is loading, and has 2 requests'):
            admit("refused", 100)
        first.cancel()
        await asyncio.sleep(0)
        admit("third", 100)
        room.let_in()

    assert play(script, **bound) == ["CANCELLED", "second", "third"]


def test_a_lone_request_may_be_larger_than_the_room():
    async def script(room, admit):
        admit("large", 1000)
        room.let_in()

    assert play(script, max_queue_bytes=10) == ["large"]


def test_no_caller_waits_for_ever(monkeypatch):
    monkeypatch.setattr(waiting_room, "_PATIENCE_S", 0)

    async def script(room, admit):
        admit("patient", deadline=time.monotonic() + 60)
        with pytest.raises(DeadlineExceeded, match='while model "m" was loading'):
            await admit("hurried", deadline=time.monotonic())
        with pytest.raises(Unavailable, match=r"still loading after 0\.01 s"):
            await admit("no deadline")
        room.let_in()

    assert play(script, max_queue_wait_s=0.01) == ["DEADLINE_EXCEEDED", "UNAVAILABLE", "patient"]


def test_a_sequence_is_lost_while_a_step_of_it_waits_and_then_forgotten():
    async def script(room, admit):
        def step(sequence):
            answer = asyncio.Future()
            proceed = room.as_step(TeamsId("", sequence), answer, lambda: answer.set_result("ran"))
            room.admit(ModelConfig(name="m", base_dir=Path()), answer, None, 0, proceed, lambda code: None)
            return answer

        waiting, gone = step("a"), [step("a"), step("b")]
        references = list(map(weakref.ref, gone))
        while gone:
            gone.pop().cancel()
        await asyncio.sleep(0.01)
        gc.collect()
        assert [reference() for reference in references] == [None, None]
        restarted = step("b")
        room.let_in()
        assert (type(waiting.exception()), restarted.result()) == (SequenceLost, "ran")

    play(script)

"""Sequences and priorities in the scheduler. The test plays each worker."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path

import pytest

from opserve_protos.errors import DeadlineExceeded, Overloaded, SequenceLost
from opserve_protos.messages import SequenceStep
from opserve_server.base.config.schema import ModelConfig, QueuePolicy
from opserve_server.base.worker_protocol import Forget
from opserve_server.serving.models.waiting_room import WaitingRoom
from opserve_server.serving.scheduling.queue import Job, Queue
from opserve_server.serving.scheduling.sequences import TeamsId
from tests.server.serving.test_worker_group import LOADED, FakeNode, play

STATEFUL = replace(LOADED, metadata=replace(LOADED.metadata, stateful=True, idempotent=False))


class Node(FakeNode):
    def __init__(self, name):
        super().__init__(name, STATEFUL)
        self.forgotten = asyncio.Queue()

    def _hear(self, message):
        if isinstance(message, Forget):
            self.forgotten.put_nowait(message.sequence_id)
        super()._hear(message)

    async def run_next(self):
        self.answer(run := await self.runs.get())
        return [call.request_id for call in run.calls]


def send(scheduler, sequence_id, name="", **step):
    answer = asyncio.Future()
    scheduler.submit(Job([b""], name, answer, time.monotonic(), step=SequenceStep(sequence_id, **step)))
    return answer


def test_a_sequence_keeps_to_its_worker_and_is_lost_with_it_alone():
    a, b = Node("a"), Node("b")

    async def script(nodes, scheduler):
        answers = [send(scheduler, id, f"{id}{n}", start=n == 0) for n in range(3) for id in "xy"]
        assert [await b.run_next() for _ in range(3)] == [["y0"], ["y1"], ["y2"]]
        assert await a.run_next() == ["x0"]
        await answers[0]
        nodes.remove(a)
        assert await a.run_next() == ["x1"]
        with pytest.raises(SequenceLost, match="its worker was taken out of service"):
            await answers[4]
        last = send(scheduler, "y", end=True)
        await b.run_next()
        assert (await last, await b.forgotten.get(), scheduler.is_idle()) == ([b"b"], "y", True)

    play(script, a, b)


def test_steps_of_different_sequences_share_a_batch_and_do_not_run_again_after_its_timeout():
    node = Node("a")

    async def script(nodes, scheduler):
        answers = [send(scheduler, id, f"{id}{n}", start=n == 0) for id in "xyz" for n in range(2)]
        assert await node.run_next() == ["x0"]
        stuck = await node.runs.get()
        assert [call.request_id for call in stuck.calls] == ["y0", "z0", "x1"]
        errors = await asyncio.gather(*answers[1:], return_exceptions=True)
        assert list(map(type, errors)) == [DeadlineExceeded, *[DeadlineExceeded, SequenceLost] * 2]
        node.answer(stuck)

    play(script, node, timeout_s=0.3)


def test_a_place_is_free_only_when_the_worker_has_finished_a_step_whose_caller_left():
    node = Node("a")

    async def script(nodes, scheduler):
        left, waiting = send(scheduler, 1, start=True), send(scheduler, 2, "next", start=True)
        run = await node.runs.get()
        left.cancel()
        await asyncio.sleep(0.01)
        assert node.forgotten.empty()
        with pytest.raises(SequenceLost, match="its caller left"):
            send(scheduler, 1)
        node.answer(run)
        assert (await node.forgotten.get(), await node.run_next(), await waiting) == (1, ["next"], [b"a"])
        with pytest.raises(Overloaded, match=r"1 open sequence \(max_open_sequences\)"):
            await send(scheduler, 3, start=True)
        assert not scheduler.is_idle()

    play(script, node, max_open_sequences=1, max_queue_wait_s=0.3)


def test_a_start_waits_for_as_long_as_an_evicted_model_takes_to_come_back(monkeypatch):
    node = Node("a")

    async def script(nodes, scheduler):
        with monkeypatch.context() as evicted:
            evicted.setattr(type(scheduler.workers), "in_service", [])
            with pytest.raises(Overloaded, match="it has no worker"):
                await send(scheduler, 1, start=True)
            evicted.setattr(type(scheduler.workers), "waking", True)
            answer = send(scheduler, 2, start=True)
            await asyncio.sleep(0.05)
        scheduler.workers_changed()
        assert not answer.done()
        await node.run_next()
        assert await answer == [b"a"]

    play(script, node, max_queue_wait_s=0.01)


def test_an_idle_sequence_ends_and_one_that_skips_a_step_is_lost():
    node = Node("a")

    async def script(nodes, scheduler):
        send(scheduler, 1, start=True)
        await node.run_next()
        await scheduler.drained()
        with pytest.raises(SequenceLost, match=r"idle for more than 0\.01 s"):
            send(scheduler, 1)
        send(scheduler, 2, start=True, number=1)
        for number in (3, 2):
            with pytest.raises(SequenceLost, match="step 3 came where step 2 was due"):
                send(scheduler, 2, number=number)
        await node.run_next()

    play(script, node, max_sequence_idle_s=0.01)


def test_no_step_runs_if_another_of_its_sequence_failed_while_the_model_loaded():
    async def main():
        room, ran, model = WaitingRoom(), [], ModelConfig(name="m", base_dir=Path())
        answers = [(id, asyncio.Future()) for id in "xxxyyz"]
        for id, answer in answers:
            proceed = room.as_step(TeamsId("", id), answer, lambda id=id: ran.append(id))
            room.admit(model, answer, None, 0, proceed, count=lambda code: None)
        answers[1][1].cancel()
        room.lose_sequence(TeamsId("", "z"))
        room.let_in()
        assert ran == ["y", "y"]
        assert all(isinstance(answers[place][1].exception(), SequenceLost) for place in (0, 2, 5))

    asyncio.run(main())


def queue_with(*priorities, **settings):
    queue = Queue(ModelConfig(name="m", base_dir=Path(), priority_levels=3, **settings))
    jobs = [Job([], "", None, arrived_at=at, priority=priority) for at, priority in enumerate(priorities)]
    for job in jobs:
        queue.admit(job)
    return queue, jobs


def test_the_highest_priority_goes_first_and_a_level_that_the_model_lacks_is_the_default():
    queue, jobs = queue_with(3, 0, 9, 1, 2, 1, default_priority_level=2)
    assert list(map(jobs.index, queue.take(9))) == [3, 5, 1, 2, 4, 0]


def test_in_a_full_queue_a_request_displaces_only_the_newest_of_a_lower_priority():
    queue, jobs = queue_with(3, 3, 1, max_queue_size=3)
    assert not list(queue.displace(Job([], "", None, 3, priority=3)))
    urgent = Job([], "", None, 3, priority=2)
    assert [job for job, _ in queue.displace(urgent)] == [jobs[1]]
    queue.admit(urgent)
    assert queue.take(9) == [jobs[2], urgent, jobs[0]]


def test_each_priority_has_its_own_policy():
    policies = QueuePolicy(max_queue_size=1, timeout_s=5), QueuePolicy(level=3, timeout_s=4, timeout_action="delay")
    queue, jobs = queue_with(3, 1, 2, 3, queue_policies=policies)
    with pytest.raises(Overloaded, match="1 request of priority 2 waiting"):
        queue.admit(Job([], "", None, 4, priority=2))
    assert [job for job, _ in queue.expire(now=6)] == [jobs[1]]
    assert queue.take(9) == [jobs[2], jobs[3], jobs[0]]

"""A version's workers as nodes come and go. The test plays each worker."""

import asyncio
import os
import socket
import time
from pathlib import Path

import psutil
import pytest

from opserve_protos.errors import DeadlineExceeded, Overloaded, Unavailable
from opserve_protos.metadata import ModelMetadata, Step
from opserve_server.base.channel import AsyncChannel
from opserve_server.base.config.schema import ModelConfig, ServerSettings
from opserve_server.base.errors import StartupError
from opserve_server.base.processes import Exit
from opserve_server.base.worker_protocol import Capacity, Done, Load, Loaded, Progress, Run, Stop
from opserve_server.serving.metrics import VersionMetrics
from opserve_server.serving.scheduling.queue import Job
from opserve_server.serving.scheduling.scheduler import Scheduler
from opserve_server.serving.scheduling.streamed_answer import StreamedAnswer
from opserve_server.serving.workers.local_node import LocalNode
from opserve_server.serving.workers.memory_budget import NoRoom
from opserve_server.serving.workers.nodes import LOST, Cores, Nodes
from opserve_server.serving.workers.worker_handle import DiedLoading

KILLED = Exit.of(-9)
LOADED = Loaded(
    ModelMetadata(
        "m", "1", {}, {}, True, (Step("only", "op", ()),), "cpu", True, "", 0, 0, "fp32", False, "", False, 0, ""
    ),
    Capacity(1, 1, True),
)


class FakeNode:
    """A node, and the one process in it. It loads at once, and answers with its name when told to."""

    slot_files, budget = (), None

    def __init__(self, name, answer=LOADED):
        self.where, self.cores = f" on {name}", Cores(1)
        self.runs, self.released = asyncio.Queue(), asyncio.Event()
        self._name, self._answer = name, answer

    def start(self, load):
        self._ended = asyncio.Future()
        return self

    def release(self, load):
        self.released.set()

    async def connection(self):
        ours, theirs = socket.socketpair()
        self._channel = AsyncChannel(self._hear)
        await self._channel.connect(ours)
        return theirs

    async def wait(self, patience_s=None):
        if patience_s is not None:
            self.kill()
        return await self._ended

    def kill(self, how=KILLED):
        if not self._ended.done():
            self._channel.hang_up()
            self._ended.set_result(how)

    def resident_bytes(self):
        return 0

    def answer(self, run, seconds=0):
        self._channel.send(Done(run.slot, [[self._name.encode()]] * len(run.calls), [seconds], []))

    def give_turn(self, run):
        self._channel.send(Progress(run.slot))

    def give_part(self, run, size):
        self._channel.send(Progress(run.slot, [bytes(size)]))

    def _hear(self, message):
        if isinstance(message, Load):
            self._channel.send(self._answer)
        elif isinstance(message, Run):
            self.runs.put_nowait(message)
        elif isinstance(message, Stop):
            self._channel.send(message)


def load_of(**settings):
    return Load(ModelConfig(name="m", base_dir=Path(), **settings), "1", 1, 0, "text", "info", Path(), ())


def submit(scheduler, answer):
    scheduler.submit(Job([b""], "id", answer, time.monotonic()))
    return answer


def play(script, *present, metrics=None, **settings):
    async def main():
        nodes = Nodes(1, *present)
        scheduler = Scheduler(load_of(**settings), nodes, metrics or VersionMetrics())
        await scheduler.workers.start()
        await script(nodes, scheduler)
        await scheduler.workers.stop()

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_node_that_leaves_finishes_its_request_and_gets_no_other():
    a, b = FakeNode("a"), FakeNode("b")

    async def script(nodes, scheduler):
        first = submit(scheduler, asyncio.Future())
        run = await a.runs.get()
        nodes.remove(a)
        second = submit(scheduler, asyncio.Future())
        b.answer(await b.runs.get())
        assert await second == [b"b"]
        assert not a.released.is_set()
        a.answer(run)
        assert await first == [b"a"]
        await a.released.wait()

    play(script, a, b)


def test_requests_are_told_when_every_node_is_lost_and_a_new_node_ends_that():
    a, b = FakeNode("a"), FakeNode("b")

    async def script(nodes, scheduler):
        stranded = submit(scheduler, asyncio.Future())
        await a.runs.get()
        nodes.remove(a)
        a.kill(LOST)
        with pytest.raises(Unavailable, match="its replicas are gone"):
            await stranded
        nodes.add(b)
        while scheduler.workers.fault:
            await asyncio.sleep(0.01)
        answer = submit(scheduler, asyncio.Future())
        b.answer(await b.runs.get())
        assert await answer == [b"b"]

    play(script, a, max_queue_wait_s=0.1)


def test_a_later_node_that_cannot_load_is_reported_and_the_others_serve(caplog):
    a = FakeNode("a")

    async def script(nodes, scheduler):
        nodes.add(FakeNode("b", StartupError("no module named x")))
        while caplog.text.count("no module named x (its worker on b)") < 3:
            await asyncio.sleep(0.01)
        assert not scheduler.workers.fault
        answer = submit(scheduler, asyncio.Future())
        a.answer(await a.runs.get())
        assert await answer == [b"a"]

    play(script, a)


@pytest.mark.parametrize(("size", "cause"), [(1, "the request ran"), (2**20, "the caller left the stream unread")])
def test_a_stream_that_times_out_says_who_held_it_up(size, cause):
    a = FakeNode("a")

    async def script(nodes, scheduler):
        parts = submit(scheduler, StreamedAnswer())
        a.give_part(await a.runs.get(), size)
        with pytest.raises(DeadlineExceeded, match=f"{cause} for longer than the timeout_s"):
            await parts

    play(script, a, timeout_s=1)


def test_an_answer_that_came_while_the_server_was_held_up_is_not_a_timeout():
    a = FakeNode("a")

    async def script(nodes, scheduler):
        answer = submit(scheduler, asyncio.Future())
        a.answer(await a.runs.get())
        # The loop's next turn then finds both the answer and the end of timeout_s.
        time.sleep(0.3)
        assert await answer == [b"a"]

    play(script, a, timeout_s=0.3)


def test_a_request_that_cannot_be_handed_over_is_told_so_and_the_next_one_runs():
    a = FakeNode("a")
    a.slot_files = (os.open("/dev/full", os.O_WRONLY),)

    async def script(nodes, scheduler):
        scheduler.submit(Job([bytes(2**22)], "id", large := asyncio.Future(), time.monotonic()))
        with pytest.raises(Unavailable, match="No space left"):
            await asyncio.wait_for(large, 10)
        answer = submit(scheduler, asyncio.Future())
        a.answer(await a.runs.get())
        assert await answer == [b"a"]

    play(script, a)


def test_a_version_that_takes_down_every_node_as_it_loads_fails_in_the_end():
    nodes = Nodes(1)

    class Doomed(FakeNode):
        async def connection(self):
            nodes.remove(self)
            self._ended.set_result(LOST)
            nodes.add(Doomed("successor"))

    async def main():
        nodes.add(Doomed("first"))
        workers = Scheduler(load_of(), nodes, VersionMetrics()).workers
        with pytest.raises(DiedLoading, match="replicas were lost while it loaded"):
            await workers.start()
        await workers.stop()

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_restart_that_finds_no_room_leaves_the_version_in_service():
    class Budget:
        full = False

        async def reserve(self, reservation, patience_s):
            if self.full:
                raise NoRoom("no room")

        async def check_fit(self, reservation): ...

        def release(self, reservation): ...

    a = FakeNode("a")
    a.budget = Budget()

    async def script(nodes, scheduler):
        refused = submit(scheduler, asyncio.Future())
        await a.runs.get()
        a.budget.full = True
        a.kill()
        with pytest.raises(Overloaded, match="no room"):
            await refused
        a.budget.full = False
        answer = submit(scheduler, asyncio.Future())
        a.answer(await a.runs.get())
        assert await answer == [b"a"]

    play(script, a)


def test_a_local_worker_that_cannot_start_leaves_no_file_open(monkeypatch):
    monkeypatch.setattr("sys.executable", "/no/such/python")
    before = psutil.Process().num_fds()
    for _ in range(20):
        with pytest.raises(FileNotFoundError):
            LocalNode(ServerSettings(thread=1)).start(load_of())
    # Other tests' threads may hold a few.
    assert psutil.Process().num_fds() < before + 20


def test_under_a_backlog_the_worker_gets_its_next_batch_before_it_ends_the_last():
    a = FakeNode("a")

    async def script(nodes, scheduler):
        first = submit(scheduler, asyncio.Future())
        a.answer(await a.runs.get(), seconds=0.025)
        await first
        answers = [submit(scheduler, asyncio.Future()) for _ in range(11)]
        runs = [await a.runs.get(), await a.runs.get()]
        assert ([len(run.calls) for run in runs], len(scheduler.queue)) == ([4, 4], 3)
        for run in runs:
            a.answer(run, seconds=0.1)
        a.answer(await a.runs.get(), seconds=0.1)
        await asyncio.gather(*answers)

    play(script, a)


def test_the_wait_of_a_batch_that_was_sent_ahead_counts_as_time_in_the_queue():
    a, metrics = FakeNode("a"), VersionMetrics()

    async def script(nodes, scheduler):
        first = submit(scheduler, asyncio.Future())
        a.answer(await a.runs.get(), seconds=0.025)
        await first
        answers = [submit(scheduler, asyncio.Future()) for _ in range(8)]
        running, ahead = await a.runs.get(), await a.runs.get()
        a.answer(running)
        await asyncio.gather(*answers[:4])
        before = metrics.queue_seconds.total
        await asyncio.sleep(0.05)
        a.give_turn(ahead)
        a.answer(ahead)
        await asyncio.gather(*answers)
        assert metrics.queue_seconds.total - before >= 4 * 0.04

    play(script, a, metrics=metrics)

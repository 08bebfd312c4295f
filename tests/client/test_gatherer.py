import asyncio

from opserve_client.groups import Gatherer


def play(script):
    """`script` gets a Gatherer, the groups that it has sent, and an event that lets them be answered."""

    async def main():
        sent, release = [], asyncio.Event()

        async def answer(members):
            sent.append(members)
            try:
                await release.wait()
            except asyncio.CancelledError:
                sent.append("cancelled")
                raise
            return [member * 10 for member in members]

        await script(Gatherer(answer), sent, release)

    asyncio.run(asyncio.wait_for(main(), 30))


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def test_a_lone_member_waits_for_no_timer_and_keys_never_mix():
    async def script(gatherer, sent, release):
        calls = asyncio.gather(*(gatherer.join(key, member) for key, member in [("a", 1), ("b", 2), ("a", 3)]))
        await turns(4)
        assert sent == [[1, 3], [2]]
        release.set()
        assert await calls == [10, 20, 30]

    play(script)


def test_a_slow_group_does_not_hold_the_next_one_back():
    async def script(gatherer, sent, release):
        first = asyncio.create_task(gatherer.join("a", 1))
        await turns(4)
        later = asyncio.gather(gatherer.join("a", 2), gatherer.join("a", 3))
        while len(sent) < 2:
            await asyncio.sleep(0.001)
        assert sent == [[1], [2, 3]]
        release.set()
        assert (await first, await later) == (10, [20, 30])

    play(script)


def test_a_group_is_cancelled_only_once_all_its_members_have_left():
    async def script(gatherer, sent, release):
        calls = [asyncio.create_task(gatherer.join("a", member)) for member in (1, 2)]
        for call, expected in zip(calls, ([[1, 2]], [[1, 2], "cancelled"]), strict=True):
            await turns(4)
            call.cancel()
            await turns(4)
            assert sent == expected

    play(script)

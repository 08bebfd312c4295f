"""Runs the calls of one ModelStreamInfer side by side, and puts their replies on the stream."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from opserve_protos.v1 import open_inference_pb2 as pb

# A stream is not read while this many of its calls are unanswered.
_MAX_CALLS = 256


async def answer_stream(
    messages: AsyncIterator[pb.InferRequest],
    replies_to: Callable[[pb.InferRequest], AsyncGenerator[pb.StreamResponse, None]],
    is_decoupled: Callable[[pb.InferRequest], bool],
    stopping: asyncio.Event,
) -> AsyncGenerator[pb.StreamResponse, None]:
    """Calls are answered in order, except that a decoupled model's replies leave as they come."""
    due, room = asyncio.Queue[pb.StreamResponse | None](1), asyncio.Semaphore(_MAX_CALLS)
    calls: set[asyncio.Task[None]] = set()

    async def answer(message: pb.InferRequest, earlier: asyncio.Task[None] | None) -> None:
        async with contextlib.aclosing(replies_to(message)) as replies:
            async for reply in replies:
                if earlier and not earlier.done():
                    await asyncio.wait([earlier])
                await due.put(reply)
        room.release()

    async def read() -> None:
        latest = None
        async for message in messages:
            if is_decoupled(message):
                call = asyncio.create_task(answer(message, None))
            else:
                call = latest = asyncio.create_task(answer(message, latest))
            calls.add(call)
            call.add_done_callback(calls.discard)
            await room.acquire()

    async def finish() -> None:
        await asyncio.wait([reader])
        await asyncio.gather(*calls, return_exceptions=True)
        await due.put(None)

    reader, closer = asyncio.create_task(read()), asyncio.create_task(stopping.wait())
    finisher = asyncio.create_task(finish())
    closer.add_done_callback(lambda _: reader.cancel())
    try:
        while reply := await due.get():
            yield reply
        if not reader.cancelled():
            reader.result()
    finally:
        for task in (closer, reader, finisher, *calls):
            task.cancel()

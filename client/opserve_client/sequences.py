"""The caller's end of a sequence: calls to a stateful model that share its state."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Coroutine, Mapping
from typing import Any, Self

from opserve_client.base import BaseClient, Feed, Names, Prediction, RoutingKey, run_blocking
from opserve_client.routing import Router
from opserve_client.snapshot import snapshot
from opserve_protos.errors import SequenceLost, ServingError
from opserve_protos.messages import SequenceId, SequenceStep
from opserve_protos.wording import shown

# Closing is a courtesy, since the server also ends a sequence that is idle.
_CLOSE_S = 1.0


class _BaseSequence:
    """It numbers its steps, so the server notices one that is lost on the way, and keeps to one server."""

    def __init__(self, client: BaseClient, sequence_id: SequenceId | None, routing_key: RoutingKey) -> None:
        self.id = secrets.randbits(63) + 1 if sequence_id is None else sequence_id
        self._client, self._routing_key, self._numbers = client, routing_key, itertools.count(1)
        self._router: Router | None = None
        self._ended, self._failure = False, ""

    def _next_step(self, end: bool) -> SequenceStep:
        number = next(self._numbers)
        return SequenceStep(self.id, number == 1, end, number)

    async def _send(
        self,
        step: SequenceStep,
        feed: Feed,
        fetch: Names,
        batch: bool,
        parameters: Mapping[str, Any] | None,
        deadline: float | None,
    ) -> Prediction:
        if self._failure:
            raise SequenceLost(
                f"sequence {shown(self.id)} is not open: an earlier step failed ({self._failure}). "
                "Start it again from its first step"
            )
        client, model, version = self._client, self._client._model, self._client._version
        try:
            self._router = self._router or await client._router(client._draw()).pinned(model, version, deadline)
            with client._calling(self._routing_key) as caller:
                translate = client._translator(feed, fetch, batch, parameters, sequence=step, caller=caller)
                response = await self._router.predict(model, version, translate, deadline)
        except BaseException as failure:
            # The server may have run the step and lost only its answer, so a second try could count twice.
            self._failure = str(failure) or type(failure).__name__
            raise
        self._ended = step.end
        return Prediction(response)

    async def _close(self) -> None:
        if self._router and not self._ended and not self._client._closed:
            self._ended = True
            with contextlib.suppress(ServingError):
                await self._router.end_sequence(self._client._model, self.id, self._client._deadline(_CLOSE_S))


class Sequence(_BaseSequence):
    """From `Client.sequence`. Once a step has failed, the later ones raise SequenceLost."""

    def predict(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        *,
        end: bool = False,
        parameters: Mapping[str, Any] | None = None,
        timeout_s: float | None = None,
    ) -> Prediction:
        """Run the next step, as `Client.predict` would. With `end`, the model learns that it is the last."""
        deadline = self._client._deadline(timeout_s)
        return run_blocking(self._send(self._next_step(end), feed, fetch, batch, parameters, deadline))

    def close(self) -> None:
        """Have the server drop the state, if no step has ended the sequence."""
        run_blocking(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSequence(_BaseSequence):
    """From `AsyncClient.sequence`. Steps run in the order of the calls, so await them in that order, or gather them."""

    def __init__(self, client: BaseClient, sequence_id: SequenceId | None, routing_key: RoutingKey) -> None:
        super().__init__(client, sequence_id, routing_key)
        self._turn = asyncio.Lock()

    def predict(
        self,
        feed: Feed,
        fetch: Names = None,
        batch: bool = False,
        *,
        end: bool = False,
        parameters: Mapping[str, Any] | None = None,
        timeout_s: float | None = None,
    ) -> Coroutine[Any, Any, Prediction]:
        """See `Sequence.predict`. The arguments are copied now."""
        step, feed, fetch, parameters = self._next_step(end), snapshot(feed), snapshot(fetch), snapshot(parameters)

        async def in_turn() -> Prediction:
            deadline = self._client._deadline(timeout_s)
            async with self._turn:
                return await self._send(step, feed, fetch, batch, parameters, deadline)

        return in_turn()

    async def close(self) -> None:
        async with self._turn:
            await self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

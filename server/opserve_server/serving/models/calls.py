"""Queues the calls that one model makes to another, as any caller's, and refuses those that could never end."""

import asyncio
import graphlib
import time
from collections.abc import AsyncGenerator

from opserve_protos.callers import CALLER, UNKNOWN_TEAM
from opserve_protos.errors import DeadlineExceeded, InvalidArgument, NotFound, Unavailable
from opserve_protos.tensors import WireBuffers
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.wording import shown
from opserve_server.base.worker_protocol import Ask
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.scheduling.streamed_answer import StreamedAnswer

_POLL_S = 0.05


class ModelCalls:
    def __init__(self, manager: ModelManager) -> None:
        self._manager, self._models = manager, manager.models
        # For each model that has calls under way, the model that each of them waits for.
        self._awaited: dict[str, list[str]] = {}

    async def answer(self, caller: str, ask: Ask) -> AsyncGenerator[WireBuffers, None]:
        header, data = pb.PredictRequest.FromString(bytes(ask.request[0])), ask.request[1:]
        if ask.kind == "ready":
            if not self._is_ready(header.model, header.version):
                raise Unavailable("it is not ready")
            return
        deadline = None if ask.timeout_s is None else time.monotonic() + ask.timeout_s
        answer = StreamedAnswer() if ask.kind == "parts" else asyncio.Future[WireBuffers]()
        self._awaited.setdefault(caller, []).append(header.model)
        try:
            self._check_for_cycle()
            await self._until_loaded(header.model, deadline)
            # The operator wired the models together, so no team's limits apply.
            team = ask.caller.team or (UNKNOWN_TEAM if self._manager.teams.in_use else "")
            CALLER.set(ask.caller._replace(team=team, key_hash=""))
            self._manager.submit(header, data, header.request_id, deadline, answer)
            if isinstance(answer, StreamedAnswer):
                async for part in answer:
                    yield part
            else:
                yield await answer
        except NotFound:
            if header.model in self._models:
                raise
            # The usual message lists every model, and the op may pass it on to a caller who may use only one.
            raise NotFound(f"unknown model {shown(header.model)}") from None
        finally:
            answer.cancel()
            self._awaited[caller].remove(header.model)
            if not self._awaited[caller]:
                del self._awaited[caller]

    def _is_ready(self, name: str, version: str) -> bool:
        statuses = self._models[name].statuses() if name in self._models else []
        return any(version in ("", each.version) and each.state not in ("loading", "failed") for each in statuses)

    def _check_for_cycle(self) -> None:
        """A model may run one request at a time, so even the calls of different requests can wait for each other."""
        try:
            graphlib.TopologicalSorter(self._awaited).prepare()
        except graphlib.CycleError as cycle:
            names = " -> ".join(map(shown, reversed(cycle.args[1])))
            raise InvalidArgument(f"the call is refused, since models would wait for each other: {names}") from None

    async def _until_loaded(self, name: str, deadline: float | None) -> None:
        """Models load side by side, and one may call another while it warms up."""
        while (model := self._models.get(name)) and model.loading and not model.serving:
            if deadline is not None and deadline < time.monotonic():
                raise DeadlineExceeded(f"the call's timeout passed while model {shown(name)} was loading")
            await asyncio.sleep(_POLL_S)

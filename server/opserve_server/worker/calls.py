"""An op's calls to the server's other models. They travel on the worker's own channel, so they need no key or port."""

import contextlib
import itertools
import queue
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from opserve_protos.errors import ServingError, Unavailable
from opserve_protos.messages import Request, Response, SequenceStep, request_id_from
from opserve_protos.v1.inference_pb2 import PredictResponse
from opserve_server.base.channel import BlockingChannel, sendable
from opserve_server.base.worker_protocol import Answer, Ask, Pull
from opserve_server.ops.interface import Models, Parts, Reply, Tensors


class ServerModels(Models):
    def __init__(self, channel: BlockingChannel) -> None:
        self._channel, self._numbers = channel, itertools.count()
        self._inboxes: dict[int, queue.SimpleQueue[Answer]] = {}
        self._hung_up = False

    def call(
        self,
        model: str,
        inputs: Tensors,
        *,
        version: str = "",
        fetch: Sequence[str] = (),
        parameters: Mapping[str, Any] = {},
        request_id: str = "",
        deadline: float | None = None,
        stream: bool = False,
        sequence: SequenceStep | None = None,
    ) -> Parts:
        request = Request(model, version, dict(inputs), tuple(fetch), dict(parameters), request_id_from(request_id))
        request.sequence = sequence
        timeout_s = None if deadline is None else deadline - time.monotonic()
        number, inbox = self._ask(request, "parts" if stream else "whole", timeout_s)
        parts = self._parts(number, inbox)
        # A generator that never began does not run its `finally`.
        weakref.finalize(parts, self._withdraw, number)
        return parts

    def is_ready(self, model: str, version: str = "") -> bool:
        number, inbox = self._ask(Request(model, version), "ready", None)
        try:
            return not isinstance(inbox.get().part, ServingError)
        finally:
            self._withdraw(number)

    def deliver(self, answer: Answer) -> None:
        if inbox := self._inboxes.get(answer.number):
            inbox.put(answer)

    def hang_up(self) -> None:
        self._hung_up = True
        for number in list(self._inboxes):
            self.deliver(Answer(number, Unavailable("the worker is stopping")))

    def _ask(self, request: Request, kind: Any, timeout_s: float | None) -> tuple[int, queue.SimpleQueue[Answer]]:
        header, data = request.to_parts()
        inbox = self._inboxes[number := next(self._numbers)] = queue.SimpleQueue()
        buffers = sendable([header.SerializeToString(), *data])
        self._send(Ask(number, kind, buffers, timeout_s, request.caller, bool(request.sequence)))
        return number, inbox

    def _parts(self, number: int, inbox: queue.SimpleQueue[Answer]) -> Parts:
        try:
            while (answer := inbox.get()).part is not None:
                if isinstance(answer.part, ServingError):
                    raise answer.part
                if answer.more:
                    self._send(Pull(number, True))
                response = Response.from_proto(PredictResponse.FromString(b"".join(answer.part)))
                yield Reply(response.outputs, response.parameters)
                if not answer.more:
                    return
        finally:
            self._withdraw(number)

    def _withdraw(self, number: int) -> None:
        if self._inboxes.pop(number, None):
            self._send(Pull(number, False))

    def _send(self, message: Ask | Pull) -> None:
        with contextlib.suppress(ConnectionError):
            self._channel.send(message)
        if self._hung_up:
            self.hang_up()

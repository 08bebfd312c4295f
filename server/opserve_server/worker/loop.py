"""A worker's threads. Each takes a batch from the server, runs it through the shared pipeline, and replies."""

import functools
import logging
import os
import threading
import time

from opserve_protos import limits
from opserve_protos.callers import ANONYMOUS, CALLER, Caller
from opserve_protos.errors import ServingError, TooLarge
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata
from opserve_protos.ragged import check_offsets
from opserve_protos.tensors import WireBuffers, size_of
from opserve_protos.v1.inference_pb2 import PredictRequest
from opserve_server.base import memory
from opserve_server.base.channel import BlockingChannel, sendable
from opserve_server.base.errors import DeviceLost
from opserve_server.base.op_metrics import Recorder
from opserve_server.base.worker_protocol import (
    EXIT_DEVICE_LOST,
    EXIT_OUT_OF_MEMORY,
    Answer,
    Call,
    Done,
    Forget,
    Pause,
    Progress,
    Run,
    Stop,
)
from opserve_server.runtime.session import StopSignal
from opserve_server.worker.calls import ServerModels
from opserve_server.worker.pipeline.runner import Outputs, Pipeline

_log = logging.getLogger(__name__)
_WIND_DOWN_S = 1.0
_STOP_POLL_S = 0.1


class WorkerLoop:
    """Idle threads take turns to wait on the channel, which saves a hand-over for every batch.

    There are two more threads than slots: one may hold the next batch, and one is always free to hear a Stop.
    """

    _pipeline: Pipeline
    _model: ModelMetadata
    _turns: threading.Semaphore

    def __init__(self, channel: BlockingChannel, slots: int, recorder: Recorder) -> None:
        self._channel, self._recorder = channel, recorder
        self._stops: dict[int, StopSignal] = {}
        # Set for each slot, except while its caller is behind with its parts.
        self._flowing: dict[int, threading.Event] = {}
        self._hung_up = threading.Event()
        # The threads listen from the start, since an op may call another model while it loads.
        self._listening, self._serving = threading.Lock(), threading.Event()
        self.models = ServerModels(channel)
        self._threads: list[threading.Thread] = []
        self.add_threads_for(slots)

    def add_threads_for(self, slots: int) -> None:
        while len(self._threads) < slots + 2:
            self._threads.append(threading.Thread(target=self._work, daemon=True))
            self._threads[-1].start()

    def serve(self, pipeline: Pipeline, model: ModelMetadata, slots: int) -> None:
        """Returns when the server has hung up, and the batches that were running have had a moment to end."""
        self._pipeline, self._model, self._turns = pipeline, model, threading.Semaphore(slots)
        self._serving.set()
        self._hung_up.wait()
        for slot in self._stops:
            self._stop(slot)
        until = time.monotonic() + _WIND_DOWN_S
        for thread in self._threads:
            thread.join(until - time.monotonic())

    def join(self) -> None:
        """After `serve`, wait for the batches that were still running."""
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        try:
            # The answer leaves only after the batch's memory is free, since the next batch may need all of it.
            while answer := self._run_next():
                self._channel.send_frame(answer)
        except ConnectionError:
            pass
        # The server answers for a worker that dies, but it would wait for one that had only lost a thread.
        except MemoryError:
            os._exit(EXIT_OUT_OF_MEMORY)
        except DeviceLost as fault:
            _log.error("%s", fault)
            os._exit(EXIT_DEVICE_LOST)
        except BaseException:
            _log.exception("the worker cannot go on")
            os._exit(1)
        self.models.hang_up()
        self._hung_up.set()

    def _run_next(self) -> bytes:
        """The framed answer to the next batch, or nothing once the server has hung up."""
        if not (run := self._receive_batch()):
            return b""
        if not (has_turn := self._turns.acquire(blocking=False)):
            has_turn = self._wait_for_turn(run)
        try:
            return self._run(run)
        finally:
            if has_turn:
                self._turns.release()

    def _wait_for_turn(self, run: Run) -> bool:
        """False if the batch was stopped first. Its wait counts as time in the queue, and not against `timeout_s`."""
        began = time.monotonic()
        while not self._turns.acquire(timeout=_STOP_POLL_S):
            if self._stops[run.slot].terminate:
                return False
        self._channel.send(Progress(run.slot))
        waited_s = time.monotonic() - began
        run.calls = [
            call._replace(queued_s=call.queued_s + waited_s, timeout_s=call.timeout_s and call.timeout_s - waited_s)
            for call in run.calls
        ]
        return True

    def _run(self, run: Run) -> bytes:
        decoded = list(map(self._decode, run.calls))
        requests = [request for request in decoded if isinstance(request, Request)]
        if _log.isEnabledFor(logging.DEBUG):
            for request in requests:
                for request_id in request.member_ids or [request.request_id]:
                    _log.debug("running in a batch of %d", len(requests), extra={"request_id": request_id})
        CALLER.set(_shared_caller(run.calls))
        report = functools.partial(self._report, run.slot, run.calls[0].request_id)
        outcomes, seconds, batch_rows = self._pipeline.run(requests, self._stops[run.slot], run.wide, report)
        results = iter(outcomes)
        replies = [
            self._reply(next(results), request, call, seconds) if isinstance(request, Request) else request
            for call, request in zip(run.calls, decoded, strict=True)
        ]
        memory.note_work()
        return self._channel.frame(Done(run.slot, replies, seconds, batch_rows, self._recorder.read()), run.slot)

    def _receive_batch(self) -> Run | None:
        with self._listening:
            while isinstance(message := self._channel.receive(), Stop | Pause | Answer | Forget):
                if isinstance(message, Answer):
                    self.models.deliver(message)
                elif isinstance(message, Forget):
                    self._pipeline.forget(message.sequence_id)
                elif isinstance(message, Stop):
                    self._stop(message.slot)
                    self._channel.send(message)
                elif message.on and not self._stops[message.slot].terminate:
                    self._flowing[message.slot].clear()
                else:
                    self._flowing[message.slot].set()
            if not isinstance(message, Run):
                return None
            self._serving.wait()
            self._stops[message.slot] = StopSignal()
            if self._model.streams:
                self._flowing.setdefault(message.slot, threading.Event()).set()
            return message

    def _decode(self, call: Call) -> Request | ServingError:
        """The server has checked the tensors' names, types and shapes, but has not looked at their bytes."""
        header, *data = call.request
        deadline = None if call.timeout_s is None else time.monotonic() + call.timeout_s
        try:
            request = Request.from_parts(
                PredictRequest.FromString(bytes(header)), data, call.request_id, deadline, call.stream
            )
            request.caller = call.caller or ANONYMOUS
            check_offsets(request.inputs, self._model.inputs)
        except ServingError as error:
            return error.with_traceback(None)
        return request

    def _reply(
        self, outcome: Outputs | ServingError, request: Request, call: Call, seconds: list[float]
    ) -> WireBuffers | ServingError:
        if isinstance(outcome, ServingError):
            return outcome
        timings_ms = {}
        if request.timings:
            steps = zip((step.name for step in self._model.pipeline), seconds, strict=True)
            timings_ms = {name: 1000 * took for name, took in [("queue", call.queued_s), *steps]}
        if outcome.is_end and not timings_ms:
            return []
        try:
            return self._encode(outcome, call.request_id, timings_ms)
        except ServingError as error:
            return error

    def _encode(self, outputs: Outputs, request_id: str, timings_ms: dict[str, float]) -> WireBuffers:
        model = self._model
        buffers = Response(
            model.name, model.version, outputs, request_id, timings_ms, outputs.truncated_rows, outputs.parameters
        ).to_wire()
        if (size := size_of(buffers)) > limits.MAX_MESSAGE_BYTES:
            raise TooLarge(
                f"the reply would take {size} bytes; the limit is {limits.MAX_MESSAGE_BYTES}. "
                "Send fewer rows, or fetch fewer outputs"
            )
        return sendable(buffers)

    def _report(self, slot: int, request_id: str, part: Outputs | None) -> None:
        encoded = None if part is None else self._encode(part, request_id, {})
        self._channel.send(Progress(slot, encoded, self._recorder.read()))
        if part is not None:
            self._flowing[slot].wait()

    def _stop(self, slot: int) -> None:
        self._stops[slot].terminate = True
        if flowing := self._flowing.get(slot):
            flowing.set()


def _shared_caller(calls: list[Call]) -> Caller:
    """Whom the batch's calls to other models are for."""
    if len(calls) == 1:
        return calls[0].caller or ANONYMOUS
    teams = {call.caller.team if call.caller else "" for call in calls}
    return Caller(teams.pop()) if len(teams) == 1 else ANONYMOUS

"""A worker's threads, which share one loaded pipeline."""

import functools
import logging
import os
import threading
import time

from opserve_server.base import memory
from opserve_server.base.channel import BlockingChannel
from opserve_server.base.errors import DeviceLost
from opserve_server.base.worker_protocol import (
    EXIT_DEVICE_LOST,
    EXIT_OUT_OF_MEMORY,
    Done,
    Outputs,
    Pause,
    Progress,
    Run,
    Stop,
)
from opserve_server.runtime.session import StopSignal
from opserve_server.worker.pipeline.runner import Pipeline

_log = logging.getLogger(__name__)
_TIDY_AFTER_S = 1.0
_WIND_DOWN_S = 1.0


class Lanes:
    """Idle threads take turns to wait on the channel, which saves a hand-over for every batch.

    There is one more thread than lanes, so that one is always free to hear a Stop.
    """

    _pipeline: Pipeline

    def __init__(self, channel: BlockingChannel, count: int) -> None:
        self._channel = channel
        self._stops: dict[int, StopSignal] = {}
        # Set for each lane, except while its caller is behind with its parts.
        self._flowing: dict[int, threading.Event] = {}
        self._worked, self._hung_up = threading.Event(), threading.Event()
        # Held until there is a pipeline.
        self._listening = threading.Lock()
        self._listening.acquire()
        self._threads: list[threading.Thread] = []
        self.widen(count)
        threading.Thread(target=self._tidy, daemon=True).start()

    def widen(self, count: int) -> None:
        while len(self._threads) <= count:
            self._threads.append(threading.Thread(target=self._work, daemon=True))
            self._threads[-1].start()

    def serve(self, pipeline: Pipeline) -> None:
        """Returns when the server has hung up and the batches, which nobody wants now, have had a moment to end."""
        self._pipeline = pipeline
        self._listening.release()
        self._hung_up.wait()
        for lane in self._stops:
            self._stop(lane)
        until = time.monotonic() + _WIND_DOWN_S
        for thread in self._threads:
            thread.join(until - time.monotonic())

    def _work(self) -> None:
        try:
            # The answer leaves only after the batch's memory is free, since the next may need all of it.
            while answer := self._run_next():
                self._channel.send_frame(answer)
        except ConnectionError:
            pass
        # The server answers for a worker that dies, but would wait for one that lost a thread.
        except MemoryError:
            os._exit(EXIT_OUT_OF_MEMORY)
        except DeviceLost as fault:
            _log.error("%s", fault)
            os._exit(EXIT_DEVICE_LOST)
        except BaseException:
            _log.exception("the worker cannot go on")
            os._exit(1)
        self._hung_up.set()

    def _run_next(self) -> bytes:
        with self._listening:
            while isinstance(message := self._channel.receive(), Stop | Pause):
                if isinstance(message, Stop):
                    self._stop(message.lane)
                    self._channel.send(message)
                elif message.on and not self._stops[message.lane].terminate:
                    self._flowing[message.lane].clear()
                else:
                    self._flowing[message.lane].set()
            if not isinstance(message, Run):
                return b""
            stop = self._stops[message.lane] = StopSignal()
            if self._pipeline.streams:
                self._flowing.setdefault(message.lane, threading.Event()).set()
        if _log.isEnabledFor(logging.DEBUG):
            for request in message.requests:
                _log.debug("running in a batch of %d", len(message.requests), extra={"request_id": request.request_id})
        report = functools.partial(self._report, message.lane)
        done = Done(message.lane, *self._pipeline.run(message.requests, stop, message.wide, report))
        if not self._worked.is_set():
            self._worked.set()
        return self._channel.frame(done, None if self._pipeline.slots else message.lane)

    def _stop(self, lane: int) -> None:
        self._stops[lane].terminate = True
        if flowing := self._flowing.get(lane):
            flowing.set()

    def _report(self, lane: int, part: Outputs | None) -> None:
        self._channel.send(Progress(lane, part))
        if part is not None:
            self._flowing[lane].wait()

    def _tidy(self) -> None:
        while self._worked.wait():
            time.sleep(_TIDY_AFTER_S)
            self._worked.clear()
            memory.give_back()

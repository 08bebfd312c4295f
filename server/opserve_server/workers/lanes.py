"""A worker's threads, which share one loaded pipeline."""

import logging
import os
import threading
import time

from opserve_server.pipeline.running import Pipeline
from opserve_server.runtime.session import StopSignal
from opserve_server.workers import memory
from opserve_server.workers.channel import WorkerEnd
from opserve_server.workers.protocol import EXIT_OUT_OF_MEMORY, Done, Run, Stop

_log = logging.getLogger(__name__)
_TIDY_AFTER_S = 1.0
_WIND_DOWN_S = 1.0


class Lanes:
    """Idle threads take turns to wait on the channel, which saves a hand-over for every bundle.

    There is one more thread than lanes, so that one is always free to hear a Stop.
    """

    _pipeline: Pipeline

    def __init__(self, channel: WorkerEnd, count: int) -> None:
        self._channel = channel
        self._stops: dict[int, StopSignal] = {}
        self._worked, self._hung_up = threading.Event(), threading.Event()
        # Held until there is a pipeline.
        self._listening = threading.Lock()
        self._listening.acquire()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(count + 1)]
        for thread in [*self._threads, threading.Thread(target=self._tidy, daemon=True)]:
            thread.start()

    def serve(self, pipeline: Pipeline) -> None:
        """Returns when the server has hung up and the bundles, which nobody wants now, have had a moment to end."""
        self._pipeline = pipeline
        self._listening.release()
        self._hung_up.wait()
        for stop in self._stops.values():
            stop.terminate = True
        until = time.monotonic() + _WIND_DOWN_S
        for thread in self._threads:
            thread.join(until - time.monotonic())

    def _work(self) -> None:
        try:
            # The answer leaves only after the bundle's memory is free, since the next may need all of it.
            while answer := self._run_next():
                self._channel.send_frame(answer)
        except ConnectionError:
            pass
        # The server answers for a worker that dies, but would wait for one that lost a thread.
        except MemoryError:
            os._exit(EXIT_OUT_OF_MEMORY)
        except BaseException:
            _log.exception("the worker cannot go on")
            os._exit(1)
        self._hung_up.set()

    def _run_next(self) -> bytes:
        with self._listening:
            while isinstance(message := self._channel.receive(), Stop):
                self._stops[message.lane].terminate = True
                self._channel.send(message)
            if not isinstance(message, Run):
                return b""
            stop = self._stops[message.lane] = StopSignal()
        if _log.isEnabledFor(logging.DEBUG):
            for request in message.requests:
                _log.debug("running in a bundle of %d", len(message.requests), extra={"request_id": request.request_id})
        done = Done(message.lane, *self._pipeline.run(message.requests, stop, message.wide))
        if not self._worked.is_set():
            self._worked.set()
        return self._channel.frame(done, message.lane)

    def _tidy(self) -> None:
        while self._worked.wait():
            time.sleep(_TIDY_AFTER_S)
            self._worked.clear()
            memory.give_back()

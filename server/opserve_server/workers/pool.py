"""Feeds one version's waiting requests to its worker."""

import asyncio
import itertools
import logging
from collections import deque
from dataclasses import dataclass

from opserve_protos.errors import Internal, ServingError, Unavailable
from opserve_protos.messages import Request, Response
from opserve_protos.wording import shown
from opserve_server.faults import StartupError
from opserve_server.workers.protocol import Done, Load, Loaded, Outcome, Run
from opserve_server.workers.worker import Worker

_log = logging.getLogger(__name__)
_MAX_BUNDLE = 32


@dataclass(slots=True)
class _Job:
    request: Request
    answer: asyncio.Future[Response]


class Pool:
    """Lives on the event loop. Every submitted request is answered, unless its future is cancelled."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._waiting: deque[_Job] = deque()
        self._running: dict[int, list[_Job]] = {}
        self._bundle_ids = itertools.count()
        self._worker: Worker | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._dispatch_due = False
        # Why the pool cannot answer, or "".
        self.fault = ""

    async def start(self) -> Loaded:
        """Raises StartupError."""
        worker = Worker(self._load, self._finish)
        loaded = await worker.load()
        self._worker, self._watcher = worker, asyncio.create_task(self._watch(worker))
        self._dispatch()
        return loaded

    async def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._worker:
            await self._worker.stop()

    def submit(self, request: Request) -> asyncio.Future[Response]:
        loop = asyncio.get_running_loop()
        job = _Job(request, loop.create_future())
        self._waiting.append(job)
        # Not at once, so that requests which came in one message leave in one bundle.
        if not self._dispatch_due:
            self._dispatch_due = True
            loop.call_soon(self._dispatch)
        return job.answer

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self._worker and self._waiting and (idle := self._load.threads - len(self._running)):
            share = min(-(-len(self._waiting) // idle), _MAX_BUNDLE)
            taken = (self._waiting.popleft() for _ in range(share))
            if jobs := [job for job in taken if not job.answer.done()]:
                bundle_id = next(self._bundle_ids)
                self._running[bundle_id] = jobs
                self._worker.send(Run(bundle_id, [job.request for job in jobs]))

    def _finish(self, done: Done) -> None:
        jobs = self._running.pop(done.bundle_id)
        self._dispatch()
        for job, outcome in zip(jobs, done.outcomes, strict=True):
            self._answer(job, outcome)

    def _answer(self, job: _Job, outcome: Outcome) -> None:
        if job.answer.done():
            return
        if isinstance(outcome, ServingError):
            job.answer.set_exception(outcome)
        else:
            job.answer.set_result(Response(self._load.model.name, self._load.version, outcome, job.request.request_id))

    async def _watch(self, worker: Worker) -> None:
        death = f"the worker of model {shown(self._load.model.name)} {await worker.ended()}"
        _log.error("%s", death)
        self._worker = None
        while self._running:
            for job in self._running.popitem()[1]:
                self._answer(job, Internal(death))
        try:
            await self.start()
        except StartupError as fault:
            self.fault = str(fault)
            while self._waiting:
                self._answer(self._waiting.popleft(), Unavailable(death))

"""The models that a server has. Every dialect's requests come through here.

To a team, a model that it may not call does not exist.
"""

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from opserve_protos.errors import (
    KINDS,
    InvalidArgument,
    NotFound,
    Overloaded,
    SendAlone,
    ServingError,
    Unavailable,
)
from opserve_protos.messages import Request, Response, SequenceId, SequenceStep
from opserve_protos.metadata import ServerStatus
from opserve_protos.tensors import WireBuffers, size_of
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.formats import Formats
from opserve_server.base.config.schema import Config
from opserve_server.serving.callers.reception import Reception
from opserve_server.serving.callers.teams import Teams
from opserve_server.serving.metrics import Metrics
from opserve_server.serving.models.loader import Loader
from opserve_server.serving.models.model import Model
from opserve_server.serving.models.rollout_commands import carry_out
from opserve_server.serving.models.version import Host, Version
from opserve_server.serving.object_storage.mirror import Mirror
from opserve_server.serving.scheduling.queue import Job
from opserve_server.serving.scheduling.sequences import TeamsId
from opserve_server.serving.validation import check_request, check_size
from opserve_server.serving.workers.nodes import Nodes

# What JSON can grow to as Python objects.
_BYTES_PER_JSON_BYTE = 24


class ModelManager:
    def __init__(self, config: Config, formats: Formats, nodes: Nodes, scratch: Path) -> None:
        self.config, self.formats, self.scratch = config, formats, scratch
        self.metrics = Metrics()
        self.teams = Teams(config.server)
        self._reception = Reception(self.teams, self.metrics, access_log=config.server.access_log)
        mirror = Mirror(config, formats, scratch)
        self._host = Host(config.server, formats, nodes, self.metrics, scratch, mirror)
        self.loader = Loader(config, self._host)
        self.models = self.loader.models
        # Once set, the server is not ready, though it still answers.
        self.draining = False

    async def watch(self) -> None:
        """Follow changes in storage and in the load until cancelled. Raises StartupError if the nodes are lost."""
        following = asyncio.create_task(self.loader.follow_storage())
        try:
            await self._host.nodes.keep_up(self._demand)
        finally:
            following.cancel()

    def submit(
        self,
        header: pb.PredictRequest,
        data: WireBuffers,
        request_id: str,
        deadline: float | None,
        answer: asyncio.Future[WireBuffers] | None = None,
    ) -> asyncio.Future[WireBuffers]:
        """Queue a request, given as a message without its tensors' data, and that data.

        Raises a ServingError, or returns a future for the serialized reply. Cancel the future to drop the request.
        """
        answer = answer or asyncio.Future()
        route = functools.partial(self._route, header, data, request_id, deadline, answer)
        self._reception.receive(header, request_id, self._label(header.model), answer, route)
        return answer

    def _route(
        self,
        header: pb.PredictRequest,
        data: WireBuffers,
        request_id: str,
        deadline: float | None,
        answer: asyncio.Future[WireBuffers],
        refusal: ServingError | None = None,
    ) -> None:
        request, members = [header.SerializeToString(), *data], len(header.member_ids) or 1
        step = None
        try:
            step = SequenceStep.of(header)
            if refusal:
                raise refusal
            check_size(header, request, self.config.server.max_body_size)
            size = size_of(data) + _BYTES_PER_JSON_BYTE * len(header.parameters_json)
            if model := self._awaiting_load(header.model):
                # The load ends in the context of whichever caller began it.
                again = functools.partial(self._route, header, data, request_id, deadline, answer)
                proceed: Callable[[], object] = functools.partial(contextvars.copy_context().run, again)
                if step:
                    proceed = model.waiting.as_step(self._own(step.id), answer, proceed)
                count = functools.partial(self._count_for_model, header.model, header.version, count=members)
                model.wait(answer, deadline, size, proceed, count)
                return
            if step and step.start:
                self.end_sequence(header.model, step.id)
            version = self.find(header.model, header.version, step)
            rows = check_request(header, version.metadata, version.model)
            job = Job(request, request_id, answer, time.monotonic(), deadline, size, rows, members)
            job.priority, job.step = header.priority, step
            self._queue(job, header, version)
        except ServingError as error:
            self._lose_sequence(header.model, step, error)
            if members > 1 and not isinstance(error, Overloaded):
                raise SendAlone(error.message) from None
            self._count_for_model(header.model, header.version, error.code, members)
            raise

    def _queue(self, job: Job, header: pb.PredictRequest, version: Version) -> None:
        # A rollout shares out whole sequences, by their first steps.
        settled = job.step and not job.step.start and version.metadata.stateful
        scheduler, traffic = version.scheduler, None if settled else self.models[version.model.name].rollout.traffic
        if traffic and scheduler is traffic.stable and not header.version:
            traffic.submit(job, header)
        else:
            self._host.shadows.give_way(scheduler)
            scheduler.submit(job)

    async def change_rollout(self, command: pb.RolloutRequest) -> ServerStatus:
        if not (model := self._named(command.model)):
            raise self._unknown(command.model)
        await carry_out(model, command)
        return ServerStatus(self.status().ready, tuple(model.statuses()))

    async def predict(self, request: Request) -> Response:
        """`submit`, for a dialect that has translated its caller's tensors into arrays."""
        reply = await self.submit(*request.to_parts(), request.request_id, request.deadline)
        return Response.from_proto(pb.PredictResponse.FromString(b"".join(reply)))

    def count_refusal(self, name: str, number: str, code: str) -> None:
        """Count a request that reached no queue. `submit` counts its own."""
        code = code if code in KINDS else "INTERNAL"
        self._reception.count_refusal(self._label(name), code)
        self._count_for_model(name, number, code, 1)

    def _count_for_model(self, name: str, number: str, code: str, count: int) -> None:
        metrics = self.metrics.unknown
        if model := self._named(name):
            meant = (version.metrics for version in model.serving if number in ("", str(version.number)))
            metrics = next(meant, None) or self.metrics.of(model.name, "")
        metrics.requests[code] += count

    @contextlib.contextmanager
    def counting_refusals(self, name: str, number: str = "") -> Iterator[None]:
        """For a dialect to translate a request in."""
        try:
            yield
        except ServingError as error:
            self.count_refusal(name, number, error.code)
            raise

    @contextlib.contextmanager
    def losing_sequence(self, name: str, step: SequenceStep | None) -> Iterator[None]:
        """For a dialect to translate a step in. The steps after it may be on their way, and must not run without it."""
        try:
            yield
        except ServingError as error:
            self._lose_sequence(name, step, error)
            raise

    def end_sequence(self, name: str, sequence_id: SequenceId, cause: str = "") -> None:
        """The steps that it has still run. Any later one is refused with `cause`."""
        if version := self._holding(name, sequence_id):
            version.scheduler.sequences.close(self._own(sequence_id), cause)

    def find(self, name: str, number: str, step: SequenceStep | None = None) -> Version:
        """A version that can answer. `name` may be empty if there is one model, and `number` for the default.

        A `step` that continues a sequence gets the version on which that started, even if it is retiring.
        """
        if self.loader.closed:
            raise Unavailable("the server is stopping")
        if step and not step.start and (version := self._holding(name, step.id)):
            if number.isdecimal() and number != str(version.number):
                raise InvalidArgument(
                    f"sequence {shown(step.id)} started on {version.scheduler.label}, not {shown(number)}"
                )
            return version
        if model := self._named(name):
            return model.find(number)
        raise self._unknown(name)

    def _unknown(self, name: str) -> ServingError:
        if refusal := self.teams.key_refusal():
            return refusal
        names = self.callable_models()
        if not self.models and not self.loader.started:
            return Unavailable("the server is starting")
        if not name:
            return InvalidArgument(f"name a model; this server has {listed(names)}")
        return NotFound(f"unknown model {shown(name)}{suggestion(name, names)}; this server has {listed(names)}")

    async def find_or_load(
        self, name: str, number: str, deadline: float | None = None, step: SequenceStep | None = None
    ) -> Version:
        """`find`, after the first load of a model that loads on demand."""
        if model := self._awaiting_load(name):
            await model.first_load(deadline)
        return self.find(name, number, step)

    def callable_models(self) -> dict[str, Model]:
        """Those that the current caller may call."""
        team = self.teams.current()
        return {name: model for name, model in self.models.items() if team.may_call(name)} if team else self.models

    def status(self) -> ServerStatus:
        models = self.models.values()
        ready = self.loader.started and not self.draining and all(model.ready or model.optional for model in models)
        statuses = [status for model in self.callable_models().values() for status in model.statuses()]
        return ServerStatus(ready, tuple(map(self.loader.noting_outage, statuses)))

    def metrics_text(self) -> str:
        serving = (version for model in self.models.values() for version in model.serving)
        budgets = [node.budget for node in self._host.nodes.present if node.budget]
        self.metrics.budget_used_bytes = sum(budget.used_bytes for budget in budgets) if budgets else None
        downloaded = not any(model.storage_failed for model in self.models.values())
        self.metrics.storage_ok = self.loader.found_all and self._host.mirror.ok and downloaded
        self.metrics.keys_file_ok = self.teams.file_ok if self.teams.in_use else None
        levels = {(version.model.name, str(version.number)): version.levels() for version in serving}
        return self.metrics.text(levels, self.teams.current())

    async def finish_accepted(self) -> None:
        """Wait for the answers to the requests that are here now."""
        for shadow in self._host.shadows.running.values():
            shadow.answer.cancel()
        answers = [job.answer for version in self._versions() for job in version.scheduler.unanswered]
        if answers := [*answers, *(answer for model in self.models.values() for answer in model.waiting.answers)]:
            await asyncio.wait(answers)

    def close(self) -> None:
        """Refuse requests from now on."""
        self.loader.closed = True

    def abandon(self) -> None:
        """Refuse requests from now on, and fail those that are here."""
        self.close()
        stopped = Unavailable("the server stopped before the request ended (drain_timeout_s)")
        for model in self.models.values():
            model.waiting.let_in(stopped)
        for version in self._versions():
            version.scheduler.fail_all(stopped)

    async def stop(self) -> None:
        self.abandon()
        for model in self.models.values():
            model.retire()
        await asyncio.gather(*self._host.retiring.values(), *self._host.chores)
        await self._host.nodes.close()

    def _demand(self) -> float:
        return sum(version.scheduler.demand() for version in self._versions())

    def _lose_sequence(self, name: str, step: SequenceStep | None, error: ServingError) -> None:
        if step:
            self.end_sequence(name, step.id, f"an earlier step was refused ({error})")
            if model := self._awaiting_load(name):
                model.waiting.lose_sequence(self._own(step.id))

    def _holding(self, name: str, sequence_id: SequenceId) -> Version | None:
        model = self._named(name)
        name, own = model.name if model else name, self._own(sequence_id)
        if not self.teams.may_call(name):
            return None
        versions = (*(model.serving if model else ()), *self._host.retiring)
        return next((v for v in versions if v.model.name == name and v.scheduler.sequences.knows(own)), None)

    def _named(self, name: str) -> Model | None:
        if name:
            return model if (model := self.models.get(name)) and self.teams.may_call(name) else None
        return next(iter(models.values())) if len(models := self.callable_models()) == 1 else None

    def _label(self, name: str) -> str:
        return model.name if (model := self._named(name)) else ""

    def _own(self, sequence_id: SequenceId) -> TeamsId:
        return TeamsId(self.teams.current_name(), sequence_id)

    def _awaiting_load(self, name: str) -> Model | None:
        model = self._named(name)
        return model if model and model.awaits_first_load and not self.loader.closed else None

    def _versions(self) -> list[Version]:
        return [*(version for model in self.models.values() for version in model.serving), *self._host.retiring]

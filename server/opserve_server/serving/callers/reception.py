"""Where every transport's requests are tied to their caller: limited, counted, logged and traced."""

import asyncio
import functools
import time
from collections.abc import Callable, Sequence

from opserve_common.logs import log_access
from opserve_protos.callers import CALLER, Caller
from opserve_protos.errors import Cancelled, Internal, SendAlone, ServingError
from opserve_protos.tensors import WireBuffers
from opserve_protos.tracing import tracer_for
from opserve_protos.v1.inference_pb2 import PredictRequest
from opserve_server.serving.callers.teams import Teams
from opserve_server.serving.metrics import Metrics
from opserve_server.serving.scheduling.streamed_answer import StreamedAnswer

# Most requests repeat an earlier one's caller.
_caller = functools.lru_cache(1024)(Caller)


class Reception:
    """A `model` here is the name of one that the caller may call, or empty, and so is safe as a label."""

    def __init__(self, teams: Teams, metrics: Metrics, *, access_log: bool) -> None:
        self._teams, self._metrics, self._access_log = teams, metrics, access_log
        self._tracer = tracer_for()
        self._observes = teams.in_use or access_log or self._tracer is not None

    def receive(
        self,
        header: PredictRequest,
        request_id: str,
        model: str,
        answer: asyncio.Future[WireBuffers],
        route: Callable[[ServingError | None], None],
    ) -> None:
        """Calls `route` with any reason to refuse the request, and with CALLER set for this request alone."""
        if not (self._observes or header.routing_key):
            return route(None)
        began, team, ids = time.monotonic(), self._teams.current(), header.member_ids or (request_id,)
        outer, span = CALLER.get(), None
        name = team.name if team else outer.team
        caller = _caller(name, outer.key_hash, "", header.routing_key or outer.routing_key or name)
        if self._tracer:
            traced = header if header.traceparent else outer
            caller = caller._replace(traceparent=traced.traceparent, tracestate=traced.tracestate)
            attributes = {"opserve.model": model, "opserve.team": name, "opserve.request_id": request_id}
            span = self._tracer.start(f"predict {model}".strip(), caller, "SERVER", attributes)
            caller = span.caller
        refusal, count = self._teams.charge(team, len(ids)) if team else None, len(ids)

        def end(failure: BaseException | None) -> None:
            code = getattr(failure, "code", Internal.code) if failure else "OK"
            if not isinstance(failure, SendAlone):
                self._record(name, model, code, ids, time.monotonic() - began)
            elif team and not refusal:
                # Its members are charged and counted when they come again.
                self._teams.refund(team, count)
            if span:
                span.end({"opserve.requests": count}, code if failure else "")

        token = CALLER.set(caller)
        try:
            route(refusal)
        except ServingError as error:
            end(error)
            raise
        finally:
            CALLER.reset(token)
        answer.add_done_callback(lambda _: end(Cancelled("") if answer.cancelled() else answer.exception()))
        if team and isinstance(answer, StreamedAnswer):
            self._teams.end_with_key(answer)
        return None

    def count_refusal(self, model: str, code: str) -> None:
        """For a request that a dialect or a proxy answered by itself."""
        self._record(self._teams.current_name(), model, code, [""], 0)

    def _record(self, team: str, model: str, code: str, request_ids: Sequence[str], seconds: float) -> None:
        if self._teams.in_use:
            self._metrics.team_requests[team, model, code] += len(request_ids)
            self._metrics.team_seconds[team, model] += seconds * len(request_ids)
        if self._access_log:
            for request_id in request_ids:
                log_access(f"predict {model}".strip(), code, team, request_id, seconds)

"""The spans of a request's wait in the queue, and of each op.

The server makes them from the times that a worker reports anyway, so no worker needs OpenTelemetry or a way to the
collector.
"""

from opserve_protos.tracing import is_sampled, tracer_for
from opserve_server.serving.scheduling.queue import Job


def trace_job(job: Job, version: str, code: str, ended_at: float) -> None:
    if not ((tracer := tracer_for()) and is_sampled(job.caller)):
        return
    common = {"opserve.version": version}
    queue = tracer.start("queue", job.caller, "INTERNAL", common, job.arrived_at)
    queue.end(fault="" if job.started_at or code == "OK" else code, at=job.started_at or ended_at)
    if not job.started_at:
        return
    if not job.steps:
        # It was cancelled, timed out or crashed, so its worker said nothing of the steps.
        tracer.start("pipeline", job.caller, "INTERNAL", common, job.started_at).end(fault=code, at=ended_at)
    at = job.started_at
    for step, seconds in job.steps:
        span = tracer.start(step.name, job.caller, "INTERNAL", common | {"opserve.op": step.op}, at)
        at += seconds
        span.end(fault=code if step.name == job.failed_step else "", at=at)
        if step.name == job.failed_step:
            break

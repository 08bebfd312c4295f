"""The worker process: loads one version of a model, and serves it until the server hangs up."""

import faulthandler
import os
import sys

from opserve_common.garbage_collector import settle_collector
from opserve_common.logs import start_logging
from opserve_protos.metadata import Step
from opserve_protos.wording import sized
from opserve_server.base import memory
from opserve_server.base.channel import BlockingChannel
from opserve_server.base.errors import StartupError, cause_of
from opserve_server.base.worker_protocol import Load, Loaded, LoadFailed, Read
from opserve_server.ops.infer import Infer
from opserve_server.runtime.files import Files
from opserve_server.runtime.private_copy import PrivateCopy
from opserve_server.worker.loop import Lanes
from opserve_server.worker.pipeline.builder import build_pipeline
from opserve_server.worker.pipeline.runner import Pipeline


def main(descriptor: int, *slot_files: int) -> None:
    channel = BlockingChannel(descriptor, slot_files)
    load: Load = channel.receive()
    private = PrivateCopy(
        load.private_dir, filling=not load.copied, on_read=lambda path, stamp: channel.send(Read(path, stamp))
    )
    work(channel, load, private, Files(load.model.base_dir, private))


def work(channel: BlockingChannel, load: Load, private: PrivateCopy, files: Files) -> None:
    faulthandler.enable()
    memory.volunteer_for_oom_killer()
    start_logging(f"worker {load.model.name}", load.log_format, load.log_level)
    # Started first, so that the threads' stacks do not count against the limit.
    lanes = Lanes(channel, load.threads)
    try:
        pipeline, memory_bytes = _load(load, files, lanes)
    except Exception as fault:
        channel.send(LoadFailed(private.as_original(cause_of(fault))))
        return
    channel.send(_describe(pipeline, memory_bytes, load.model.precision))
    lanes.serve(pipeline)
    pipeline.close()


def _load(load: Load, files: Files, lanes: Lanes) -> tuple[Pipeline, int]:
    before = memory.resident_bytes()
    pipeline = build_pipeline(load.model, load.threads, files, load.private_dir)
    lanes.widen(pipeline.slots)
    settle_collector()
    memory.give_back()
    taken, limit = max(memory.resident_bytes() - before, 0), load.model.memory_limit
    # On a GPU, the limit is CUDA's to keep.
    if limit and pipeline.device == "cpu":
        if taken >= limit:
            raise StartupError(
                f"it takes {sized(taken)} before any request, and its memory_limit is {sized(limit)}; raise that"
            )
        memory.allow_only(limit - taken)
    return pipeline, taken


def _describe(pipeline: Pipeline, memory_bytes: int, precision: str) -> Loaded:
    wiring, stages = pipeline.wiring, pipeline.stages
    models = {stage.name: stage.op for stage in stages if isinstance(stage.op, Infer)}
    reasons = [f"{name}: {op.batching}" if len(models) > 1 else op.batching for name, op in models.items()]
    if pipeline.slots:
        reasons = [f"up to {pipeline.slots} requests take each step together, and come and go between steps"]
    elif pipeline.streams:
        reasons = ["an op streams"]
    merges = bool(pipeline.slots) or (not pipeline.streams and any(op.merges for op in models.values()))
    return Loaded(
        inputs=wiring.inputs,
        outputs=wiring.outputs,
        undeclared_outputs=wiring.undeclared_outputs,
        pipeline=tuple(Step(stage.name, stage.config.op, stage.config.after or ()) for stage in stages),
        device=pipeline.device,
        idempotent=pipeline.idempotent,
        memory_bytes=memory_bytes,
        precision=precision,
        merges_callers=pipeline.idempotent and merges,
        batching=("; ".join(reasons) or "it runs no ONNX model") if pipeline.idempotent else "an op is not idempotent",
        streams=pipeline.streams,
        slots=pipeline.slots,
        cache="; ".join(stage.op._reserved for stage in stages if stage.op._reserved),
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    # A thread that an op left running must not keep the process alive.
    os._exit(0)

"""The worker process: loads one version of a model, and serves it until the server hangs up."""

import contextlib
import faulthandler
import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from opserve_common.heap import give_back, settle_collector
from opserve_common.logs import start_logging
from opserve_protos.limits import MAX_MESSAGE_BYTES
from opserve_protos.metadata import ModelMetadata, Step
from opserve_protos.wording import sized
from opserve_server.base import machine, memory
from opserve_server.base.channel import BlockingChannel
from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.errors import StartupError, cause_of
from opserve_server.base.op_metrics import Recorder
from opserve_server.base.storage import Stamp
from opserve_server.base.worker_protocol import Capacity, Load, Loaded, Read
from opserve_server.runtime.files import Files
from opserve_server.runtime.private_copy import PrivateCopy
from opserve_server.worker.loop import WorkerLoop
from opserve_server.worker.pipeline.builder import build_pipeline
from opserve_server.worker.pipeline.runner import Pipeline
from opserve_server.worker.user_modules import importing_watched_copies


def main(descriptor: int, *slot_files: int) -> None:
    channel = BlockingChannel(descriptor, slot_files)
    load: Load = channel.receive()
    private = private_copy(load, lambda path, stamp: channel.send(Read(path, stamp)))
    work(channel, load, private, Files(load.model.base_dir, private))


def private_copy(load: Load, on_read: Callable[[Path, Stamp], None]) -> PrivateCopy:
    if not load.copied:
        # The shared worker may have begun to fill it.
        for leftover in load.private_dir.glob("*"):
            shutil.rmtree(leftover, ignore_errors=True)
    root = load.private_dir
    return PrivateCopy(root, filling=not load.copied, on_read=on_read, formats=load.formats, scratch=root.parent)


def become_worker(name: str, log_format: str, log_level: str) -> None:
    faulthandler.enable()
    memory.volunteer_for_oom_killer()
    start_logging(name, log_format, log_level)
    memory.keep_giving_back()


def work(channel: BlockingChannel, load: Load, private: PrivateCopy, files: Files) -> None:
    become_worker(f"worker {load.model.name}", load.log_format, load.log_level)
    if load.budget_bytes:
        machine.GRANTS["the memory_budget"] = load.budget_bytes
    recorder = Recorder()
    # Started first, so that the threads' stacks do not count against the limit.
    loop = WorkerLoop(channel, load.threads, recorder)
    try:
        pipeline, memory_bytes = _load(load, files, loop, recorder)
    except Exception as fault:
        channel.send(StartupError(private.as_original(cause_of(fault))))
    else:
        serve(channel, load, loop, pipeline, recorder, memory_bytes)


def serve(
    channel: BlockingChannel, load: Load, loop: WorkerLoop, pipeline: Pipeline, recorder: Recorder, memory_bytes: int
) -> None:
    metadata = describe_model(pipeline, load.model, load.version, load.max_request_bytes, memory_bytes)
    capacity = _capacity(pipeline, load)
    # A server that has hung up already is noticed by the loop.
    with contextlib.suppress(ConnectionError):
        channel.send(Loaded(metadata, capacity, tuple(recorder.declared), recorder.read()))
    loop.serve(pipeline, metadata, capacity.slots)
    pipeline.close()


def _load(load: Load, files: Files, loop: WorkerLoop, recorder: Recorder) -> tuple[Pipeline, int]:
    before = memory.resident_bytes()
    with importing_watched_copies(load.model.base_dir, files):
        pipeline = build_pipeline(
            load.model, load.threads, files, load.private_dir, recorder=recorder, models=loop.models
        )
    loop.add_threads_for(pipeline.slots)
    settle_collector()
    give_back()
    taken, limit = max(memory.resident_bytes() - before, 0), load.model.memory_limit
    # On a GPU, the limit is CUDA's to keep.
    if limit and pipeline.device == "cpu":
        if taken >= limit:
            raise StartupError(
                f"it takes {sized(taken)} before any request, and its memory_limit is {sized(limit)}; raise that"
            )
        memory.allow_only(limit - taken)
    return pipeline, taken


def _capacity(pipeline: Pipeline, load: Load) -> Capacity:
    max_rows = min((said.max_rows for said in pipeline.batching.values() if said.max_rows), default=0)
    if pipeline.slots:
        return Capacity(pipeline.slots, cores=1, batches=False, max_rows=max_rows)
    # A request that cannot run again must not share the fate of a batch.
    batches = load.model.batching and pipeline.idempotent and not pipeline.streams
    return Capacity(load.threads, load.threads, batches, max_rows)


def describe_model(
    pipeline: Pipeline,
    config: ModelConfig,
    version: str = "1",
    max_request_bytes: int = MAX_MESSAGE_BYTES,
    memory_bytes: int = 0,
) -> ModelMetadata:
    wiring, stages = pipeline.wiring, pipeline.stages
    said = pipeline.batching
    reason = "; ".join(f"{name}: {each.reason}" if len(said) > 1 else each.reason for name, each in said.items())
    merges = any(each.merges for each in said.values())
    if not pipeline.idempotent:
        merges, reason = False, "an op is not idempotent"
    elif not pipeline.slots and (pipeline.streams or not config.batching):
        merges, reason = False, "an op streams" if pipeline.streams else "batching is off"
    row_wise = all(stage.op.row_wise and not stage.op.changes_rows for stage in stages) and all(
        spec.batch_axis for spec in (*wiring.inputs.values(), *wiring.outputs.values())
    )
    precisions = dict.fromkeys(stage.op.model_precision for stage in stages)
    return ModelMetadata(
        name=config.name,
        version=version,
        signature_id=hashlib.sha256(repr((wiring.inputs, wiring.outputs)).encode()).hexdigest()[:16],
        max_request_bytes=max_request_bytes,
        allow_token_ids=config.allow_token_ids,
        inputs=wiring.inputs,
        outputs=wiring.outputs,
        undeclared_outputs=wiring.undeclared_outputs,
        pipeline=tuple(Step(stage.name, stage.config.op, stage.config.after or ()) for stage in stages),
        device=pipeline.device,
        idempotent=pipeline.idempotent and not pipeline.stateful,
        stateful=pipeline.stateful,
        memory_bytes=memory_bytes,
        precision=" and ".join(filter(None, precisions)) or config.precision,
        merges_callers=merges,
        stackable=merges and row_wise and not config.max_request_rows and not pipeline.stateful,
        batching=reason or "it runs no ONNX model",
        streams=pipeline.streams,
        decoupled=any(stage.op.decoupled for stage in stages),
        slots=pipeline.slots,
        cache="; ".join(each.cache for each in said.values() if each.cache),
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    # A thread that an op left running must not keep the process alive.
    os._exit(0)

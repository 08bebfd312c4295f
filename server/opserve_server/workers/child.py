"""The worker process: loads one version of a model, and runs bundles on threads that share it."""

import faulthandler
import gc
import logging
import os
import sys
import threading

from opserve_protos.logs import start_logging
from opserve_protos.metadata import Step
from opserve_server.faults import StartupError, describe
from opserve_server.pipeline.building import build_pipeline
from opserve_server.pipeline.running import Pipeline
from opserve_server.workers.channel import WorkerEnd
from opserve_server.workers.protocol import Done, Load, Loaded, LoadFailed

_log = logging.getLogger(__spec__.name)


def main(descriptor: int) -> None:
    faulthandler.enable()
    channel = WorkerEnd(descriptor)
    load: Load = channel.receive()
    start_logging(f"worker {load.model.name}")
    try:
        pipeline = build_pipeline(load.model, load.threads)
    except Exception as fault:
        channel.send(LoadFailed(str(fault) if isinstance(fault, StartupError) else describe(fault)))
        return
    # Full collections would otherwise walk all that was loaded, in the middle of a request.
    gc.collect()
    gc.freeze()
    channel.send(_describe(pipeline))
    threads = [threading.Thread(target=_serve, args=(channel, pipeline)) for _ in range(load.threads)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    pipeline.close()


def _describe(pipeline: Pipeline) -> Loaded:
    wiring, stages = pipeline.wiring, pipeline.stages
    steps = tuple(Step(stage.name, stage.config.op, stage.config.after or ()) for stage in stages)
    idempotent = all(stage.op.idempotent for stage in stages)
    return Loaded(wiring.inputs, wiring.outputs, wiring.undeclared_outputs, steps, pipeline.device, idempotent)


def _serve(channel: WorkerEnd, pipeline: Pipeline) -> None:
    """Each idle thread waits on the channel itself, which saves a hand-over for every bundle."""
    try:
        while run := channel.receive():
            channel.send(Done(run.bundle_id, pipeline.run(run.requests)))
            del run
    except ConnectionError:
        pass
    except BaseException:
        # The server answers for a worker that dies, but would wait for one that lost a thread.
        _log.exception("the worker cannot go on")
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""The shared worker process: runs many small models, each on threads of its own and over a connection of its own."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from opserve_common.heap import give_back, settle_collector
from opserve_server.base.channel import BlockingChannel
from opserve_server.base.errors import StartupError, cause_of
from opserve_server.base.locations import HubLocation
from opserve_server.base.op_metrics import Recorder
from opserve_server.base.storage import Stamp
from opserve_server.base.worker_protocol import TENANT_NUMBER, Load, NeedsOwnProcess, Read
from opserve_server.ops.registry import installed_ops
from opserve_server.runtime.files import Files
from opserve_server.worker.loop import WorkerLoop
from opserve_server.worker.main import become_worker, private_copy, serve
from opserve_server.worker.pipeline.builder import CannotShare, build_pipeline

# Loading holds up the other models, and a larger one gains from more threads.
_MAX_FILES_BYTES = 16 * 2**20
# About what a session, a pipeline and their threads take, besides the weights.
_EMPTY_MODEL_BYTES = 400 * 2**10


def main(descriptor: int, log_format: str, log_level: str) -> None:
    become_worker("shared worker", log_format, log_level)
    installed_ops()
    settle_collector()
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    control.send(TENANT_NUMBER.pack(0))
    while (received := socket.recv_fds(control, TENANT_NUMBER.size, 1, socket.MSG_CMSG_CLOEXEC))[0]:
        number, [connection], *_ = received
        threading.Thread(target=_host, args=[connection, number, control], daemon=True).start()


def _host(connection: int, number: bytes, control: socket.socket) -> None:
    channel = BlockingChannel(connection)
    try:
        with contextlib.suppress(ConnectionError):
            if isinstance(load := channel.receive(), Load):
                loop = WorkerLoop(channel, 1, recorder := Recorder())
                try:
                    _work(channel, replace(load, threads=1), loop, recorder)
                finally:
                    # Its threads use the channel until the server hangs up.
                    loop.join()
    finally:
        channel.close()
        # The server counts on the memory as soon as it hears of this.
        give_back()
        control.send(number)


def _work(channel: BlockingChannel, load: Load, loop: WorkerLoop, recorder: Recorder) -> None:
    sizes: dict[Path, int] = {}

    def on_read(path: Path, stamp: Stamp) -> None:
        channel.send(Read(path, stamp))
        sizes[path] = path.stat().st_size if stamp and path.is_file() else 0
        if sum(sizes.values()) > _MAX_FILES_BYTES:
            raise CannotShare

    private = private_copy(load, on_read)
    try:
        files = _LocalFiles(load.model.base_dir, private)
        pipeline = build_pipeline(
            load.model, 1, files, load.private_dir, recorder=recorder, shared=True, models=loop.models
        )
        # Another model's crash would fail the requests that cannot run again.
        if pipeline.stateful or pipeline.streams or not pipeline.idempotent:
            pipeline.close()
            raise CannotShare
    except CannotShare:
        channel.send(NeedsOwnProcess(sum(sizes.values())))
    except Exception as fault:
        channel.send(StartupError(private.as_original(cause_of(fault))))
    else:
        copied = sum(file.stat().st_size for file in load.private_dir.rglob("*") if file.is_file())
        serve(channel, load, loop, pipeline, recorder, _EMPTY_MODEL_BYTES + copied)
        loop.join()
        # The stages refer to one another, and collecting that cycle would hold up every other model.
        for stage in pipeline.stages:
            del stage.op


class _LocalFiles(Files):
    def library(self, location: str) -> Path:
        """Its code could corrupt the other models' memory."""
        raise CannotShare

    def _download(self, remote: HubLocation, choose: Callable[[Collection[str]], list[str]]) -> Path:
        """There is no telling how large it is."""
        raise CannotShare


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
    os._exit(0)

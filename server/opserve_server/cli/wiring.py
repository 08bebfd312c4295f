"""Puts together the model manager that `serve`, `check` and `convert` use."""

import contextlib
from collections.abc import AsyncIterator

from opserve_protos.tracing import tracer_for
from opserve_server.base.config.schema import Config
from opserve_server.base.errors import StartupError, explaining
from opserve_server.base.scratch import scratch_folder
from opserve_server.compat.formats import FORMATS
from opserve_server.ray.server.cluster import Cluster
from opserve_server.serving.models.calls import ModelCalls
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.workers.local_node import LocalNode
from opserve_server.serving.workers.nodes import Nodes


@contextlib.asynccontextmanager
async def open_manager(config: Config) -> AsyncIterator[ModelManager]:
    check_tracing()
    with scratch_folder() as scratch:
        manager = ModelManager(config, FORMATS, nodes := nodes_for(config), scratch)
        nodes.answerer = ModelCalls(manager).answer
        try:
            yield manager
        finally:
            await manager.stop()


def check_tracing() -> None:
    with explaining("", catch=ValueError):
        tracer_for()


def nodes_for(config: Config) -> Nodes:
    if config.server.ray:
        return Cluster(config, FORMATS)
    if config.server.replicas:
        raise StartupError("--replicas needs --ray ADDRESS, or --ray local; on one machine, --thread uses its cores")
    return LocalNode(config.server)

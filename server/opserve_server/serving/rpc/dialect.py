"""The interface behind which the server speaks another system's RPC protocol."""

import asyncio
import contextlib
from typing import Any, TypeAlias

from opserve_server.base.config.schema import ServerSettings
from opserve_server.serving.models.manager import ModelManager

Listener: TypeAlias = contextlib.AbstractAsyncContextManager[None]


class Dialect:
    """Translates its callers' messages to and from the model manager's, and decides nothing else."""

    # The gRPC services that reflection lists, and the methods that need no API key, as /SERVICE/METHOD.
    reflected_services: tuple[str, ...] = ()
    open_methods: tuple[str, ...] = ()

    def handlers(self, manager: ModelManager, stopping: asyncio.Event) -> list[Any]:
        """Its generic handlers for the gRPC server. Their streams must end once `stopping` is set."""
        return []

    def listen(self, manager: ModelManager, settings: ServerSettings, flush_s: float) -> Listener:
        """Serves on a port of its own, if it has one. On exit, replies have `flush_s` to leave."""
        return contextlib.nullcontext()

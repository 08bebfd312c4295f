"""Paddle Serving's protocols: two services over gRPC, and one of them over baidu_std too."""

import asyncio
import contextlib
from typing import Any

from opserve_common.paddle import general_model, pipeline
from opserve_server.base.config.schema import ServerSettings
from opserve_server.compat.paddle.servicer.baidu_std import BaiduStdServer
from opserve_server.compat.paddle.servicer.services import PaddleServicer
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.rpc.dialect import Dialect, Listener


class PaddleDialect(Dialect):
    reflected_services = (general_model.SERVICE.full_name, pipeline.SERVICE.full_name)

    def handlers(self, manager: ModelManager, stopping: asyncio.Event) -> list[Any]:
        return [*PaddleServicer(manager).handlers()]

    def listen(self, manager: ModelManager, settings: ServerSettings, flush_s: float) -> Listener:
        port = settings.brpc_port
        return contextlib.nullcontext() if port is None else BaiduStdServer(manager, settings).listening(port, flush_s)

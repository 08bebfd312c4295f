"""A WebService or a pipeline, as one op that takes the request's message and gives the reply's."""

import contextlib
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from opserve_common.paddle.messages import from_bytes
from opserve_common.paddle.relay import PIPELINE, WEB_SERVICE, Relay
from opserve_protos.errors import InvalidArgument
from opserve_protos.paddle import pipeline_pb2
from opserve_server.base.errors import describe, without_folders
from opserve_server.compat.hosting import ALONE, HostedModel, read_body, users_code
from opserve_server.compat.paddle.format.serving_conf import SERVING_CONF, variables_by_alias
from opserve_server.compat.paddle.ops.dag import Dag
from opserve_server.compat.paddle.service.script import run_script
from opserve_server.compat.paddle.service.settings import pipeline_plan
from opserve_server.ops import Batching, Context, Op, Setup, Signature, StartupError, Tensors, TensorSpec
from opserve_server.paddle_serving import PipelineServer, WebService, host

# These services were written for NumPy 1, and reply with the text of its values: 0.5, not np.float32(0.5).
_NUMPY_1: dict[str, Any] = {"legacy": "1.25"}
_CHANGED_KIND = "the script now starts another kind of service; start the server again"


class _ServingModel(HostedModel):
    def __init__(self, setup: Setup, source: str) -> None:
        super().__init__(setup, source)
        self.feed_vars: Mapping[str, Any]
        self.fetch_vars: Mapping[str, Any]
        self.feed_vars, self.fetch_vars = variables_by_alias(self.folder / SERVING_CONF)


class _ServiceOp(Op):
    exact_signature = runs_model = True
    _relay: ClassVar[Relay]

    @contextlib.contextmanager
    def _loading(self, setup: Setup) -> Iterator[WebService | PipelineServer]:
        """Until the block ends, the service's code can load models."""
        self._models: list[HostedModel] = []

        def open_model(source: str) -> host.Model:
            self._models.append(model := _ServingModel(setup, source))
            return model

        host.open_model = open_model
        try:
            yield run_script(setup.options["argv"], setup.files.file)
        finally:
            host.open_model = None

    def describe_batching(self) -> Batching:
        return ALONE

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return Signature([self._relay.takes], [self._relay.gives])

    def close(self) -> None:
        for model in self._models:
            model.close()


class WebServiceOp(_ServiceOp):
    _relay = WEB_SERVICE

    def __init__(self, setup: Setup) -> None:
        with self._loading(setup) as service:
            if not isinstance(service, WebService):
                raise StartupError(_CHANGED_KIND)
            self._service = service

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        request = SimpleNamespace(json=read_body(WEB_SERVICE.message_in(inputs), "feed"))
        with users_code(type(self._service).__name__, ctx), np.printoptions(**_NUMPY_1):
            try:
                reply = self._service.get_prediction(request)
            except ValueError as fault:
                # This is how a WebService refuses a request.
                raise InvalidArgument(without_folders(str(fault) or describe(fault))) from None
            return WEB_SERVICE.json_reply(reply)


class PipelineOp(_ServiceOp):
    _relay = PIPELINE

    def __init__(self, setup: Setup) -> None:
        with self._loading(setup) as server:
            if not isinstance(server, PipelineServer):
                raise StartupError(_CHANGED_KIND)
            self._dag = Dag(pipeline_plan(server, setup.files.file), setup)

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        request = from_bytes(pipeline_pb2.Request, PIPELINE.message_in(inputs))
        with np.printoptions(**_NUMPY_1):
            return PIPELINE.reply(self._dag.answer(request, ctx))

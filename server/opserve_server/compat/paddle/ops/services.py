"""A WebService or a pipeline, as one op that takes the request's message and gives the reply's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

import numpy as np

from opserve_common.paddle.messages import from_bytes
from opserve_common.paddle.relay import PIPELINE, WEB_SERVICE, Relay
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.paddle import pipeline_pb2
from opserve_protos.ragged import OFFSETS
from opserve_server.base.errors import describe, without_folders
from opserve_server.compat.hosting import ALONE, HostedModel, read_body, users_code
from opserve_server.compat.paddle.format.serving_conf import SERVING_CONF, variables_by_alias
from opserve_server.compat.paddle.ops.dag import Dag
from opserve_server.compat.paddle.service import numpy_1
from opserve_server.compat.paddle.service.script import run_script
from opserve_server.compat.paddle.service.settings import pipeline_plan
from opserve_server.ops import Batching, Context, Op, Setup, Signature, StartupError, Tensors, TensorSpec
from opserve_server.paddle_serving import PipelineServer, WebService, host

_Service = TypeVar("_Service", WebService, PipelineServer)
# A detector's row: a class, a score and two corners.
_BOX_SIZE = 6


class _ServingModel(HostedModel):
    def __init__(self, setup: Setup, source: str) -> None:
        super().__init__(setup, source)
        self.feed_vars: Mapping[str, Any]
        self.fetch_vars: Mapping[str, Any]
        self.feed_vars, self.fetch_vars = variables_by_alias(self.folder / SERVING_CONF)

    def predict(self, feed: Mapping[str, Any], fetch: Sequence[str] = ()) -> dict[str, Array]:
        """Paddle gives a detector's boxes with the offsets of each image's, which its converted graph lacks."""
        marked = [name for name in fetch or self.metadata.outputs if self._is_marked_lod(name)]
        counters = [name for name, spec in self.metadata.outputs.items() if marked and spec.dtype == "int32"]
        outputs = super().predict(feed, fetch and list(dict.fromkeys([*fetch, *counters])))
        for name in marked:
            boxes = outputs[name]
            if boxes.shape[1:] == (_BOX_SIZE,) and not any(key.endswith(OFFSETS) for key in (*feed, *outputs)):
                # Older detectors do not count each image's boxes.
                readings = [*(outputs[key] for key in counters), np.array([len(boxes)])]
                images = len(next(iter(feed.values())))
                for counts in readings:
                    if counts.shape == (images,) and counts.sum() == len(boxes):
                        outputs[name + OFFSETS] = np.cumsum([0, *counts])
        return {key: array for key, array in outputs.items() if not fetch or key.removesuffix(OFFSETS) in fetch}

    def _is_marked_lod(self, name: str) -> bool:
        return name in self.fetch_vars and self.fetch_vars[name].is_lod_tensor


def _started(setup: Setup, kind: type[_Service]) -> _Service:
    if not isinstance(service := run_script(setup.options["argv"], setup.files.file), kind):
        raise StartupError("the script now starts another kind of service; start the server again")
    return service


class _ServiceOp(Op):
    exact_signature = runs_model = True
    _relay: ClassVar[Relay]

    @contextlib.contextmanager
    def _loading(self, setup: Setup) -> Iterator[None]:
        """Until the block ends, the service's code can load models. It gets one for each folder."""
        self._models: dict[str, _ServingModel] = {}

        def open_model(source: str) -> host.Model:
            if source not in self._models:
                self._models[source] = _ServingModel(setup, source)
            return self._models[source]

        host.open_model = open_model
        try:
            with np.printoptions(**numpy_1.PRINT_OPTIONS):
                yield
                # NumPy keeps these for each thread, but what the script sets is meant for all its requests.
                self._print_options: Mapping[str, Any] = np.get_printoptions()
        finally:
            host.open_model = None

    def describe_batching(self) -> Batching:
        return ALONE

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return Signature([self._relay.takes], [self._relay.gives])

    def close(self) -> None:
        for model in self._models.values():
            model.close()


class WebServiceOp(_ServiceOp):
    _relay = WEB_SERVICE

    def __init__(self, setup: Setup) -> None:
        with self._loading(setup):
            self._service = _started(setup, WebService)

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        request = SimpleNamespace(json=read_body(WEB_SERVICE.message_in(inputs), "feed"))
        with users_code(type(self._service).__name__, ctx), np.printoptions(**self._print_options):
            try:
                reply = self._service.get_prediction(request)
            except ValueError as fault:
                # This is how a WebService refuses a request.
                raise InvalidArgument(without_folders(str(fault) or describe(fault))) from None
            return WEB_SERVICE.json_reply(reply)


class PipelineOp(_ServiceOp):
    _relay = PIPELINE

    def __init__(self, setup: Setup) -> None:
        with self._loading(setup):
            self._dag = Dag(lambda: pipeline_plan(_started(setup, PipelineServer), setup.files.file), setup)

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        request = from_bytes(pipeline_pb2.Request, PIPELINE.message_in(inputs))
        with np.printoptions(**self._print_options):
            return PIPELINE.reply(self._dag.answer(request, ctx))

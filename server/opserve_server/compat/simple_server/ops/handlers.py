"""A registration with a handler of the user's own, as one op that takes the request's body and gives the reply's."""

import threading
from collections.abc import Mapping

import numpy as np

from opserve_common.paddle.relay import SIMPLE_SERVER
from opserve_protos.dtypes import Array
from opserve_protos.wording import shown
from opserve_server.compat.hosting import ALONE, HostedModel, read_body, users_code
from opserve_server.compat.simple_server.import_app import find_app
from opserve_server.compat.simple_server.ops.tokenizer import Tokenizer
from opserve_server.ops import Batching, Context, Op, Setup, Signature, StartupError, Tensors, TensorSpec


class Handlers(Op):
    exact_signature = runs_model = True

    def __init__(self, setup: Setup) -> None:
        registrations, task = find_app(setup.options["app"])._registrations, setup.options["task"]
        if task not in registrations:
            raise StartupError(f"the application no longer registers {shown(task)}")
        self._model_handler, self._post_handler = registrations[task].model_handler, registrations[task].post_handler
        self._model = HostedModel(setup, setup.options["source"])
        self._tokenizer = Tokenizer(setup.files.tokenizer(setup.settings.tokenizer or ""))
        # PaddleNLP runs one request at a time, so handlers may keep state.
        self._lock = threading.Lock()

    def describe_batching(self) -> Batching:
        return ALONE

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return Signature([SIMPLE_SERVER.takes], [SIMPLE_SERVER.gives])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        body = read_body(SIMPLE_SERVER.message_in(inputs), "data")
        parameters = body.get("parameters") or {}
        with self._lock:
            with users_code(f"{self._model_handler.__name__}.process", ctx):
                result = self._model_handler.process(Predictor(self._model), self._tokenizer, body["data"], parameters)
            with users_code(f"{(self._post_handler or self._model_handler).__name__}.process", ctx):
                result = self._post_handler.process(result, parameters) if self._post_handler else result
                return SIMPLE_SERVER.json_reply({"result": result})

    def close(self) -> None:
        self._model.close()


class Handle:
    """One of the model's tensors, as Paddle Inference presents it."""

    def __init__(self, name: str, tensors: dict[str, Array]) -> None:
        self.name, self._tensors = name, tensors

    def reshape(self, shape: object) -> None:
        """The array that is copied in has its own shape."""

    def copy_from_cpu(self, array: Array) -> None:
        self._tensors[self.name] = np.array(array)

    def copy_to_cpu(self) -> Array:
        return self._tensors[self.name].copy()


class Predictor:
    """PaddleNLP's predictor, and the one of Paddle Inference inside it. Each request gets its own."""

    _predictor_type = "paddle_inference"

    def __init__(self, model: HostedModel) -> None:
        self._model, self._inputs, self._outputs = model, dict[str, Array](), dict[str, Array]()
        self._input_handles = [self.get_input_handle(name) for name in self.get_input_names()]
        self._output_handles = [self.get_output_handle(name) for name in self.get_output_names()]
        self._output_num = len(self._output_handles)

    @property
    def _predictor(self) -> "Predictor":
        return self

    def get_input_names(self) -> list[str]:
        return list(self._model.metadata.inputs)

    def get_output_names(self) -> list[str]:
        return list(self._model.metadata.outputs)

    def get_input_handle(self, name: str) -> Handle:
        return Handle(name, self._inputs)

    def get_output_handle(self, name: str) -> Handle:
        return Handle(name, self._outputs)

    def run(self) -> None:
        self._outputs.update(self._model.predict(self._inputs))

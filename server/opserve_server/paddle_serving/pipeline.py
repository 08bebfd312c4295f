"""The ops of a pipeline service, and its server. They only describe the service: a worker runs it."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from opserve_common.paddle.tensors import NUMERIC_TYPES, read_tensor
from opserve_protos.paddle import pipeline_pb2
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.paddle_serving import host
from opserve_server.paddle_serving.channel import ChannelData, ChannelDataErrcode

# Paddle's name for both ends of a pipeline, and so the key of the request in the first op's `input_dicts`.
_ENDS = "@DAGExecutor"


class LocalServiceHandler:
    """An op's `local_service_conf`, given in code."""

    def __init__(self, model_config: str, fetch_names: Sequence[str] | None = None, **settings: Any) -> None:
        self._conf = {"model_config": model_config, "fetch_list": fetch_names, **settings}


class Op:
    """A request passes through `preprocess`, `process` and `postprocess`."""

    # Set before `init_op`, if the op has a model.
    client: Any
    local_predictor: Any
    model_config: str | None = None
    with_serving = False
    concurrency = 1
    concurrency_idx = 0
    _fetch_names: Sequence[str] = ()

    def __init__(self, name: str | None = None, input_ops: "Op | Sequence[Op] | None" = (), **settings: Any) -> None:
        """`settings` are keys of the op's section in config.yml, and lie over it."""
        self.name = f"Op{next(host.op_numbers)}" if name is None else name
        self.dynamic_shape_info: dict[str, Any] = {}
        self.set_jump_to_ops(settings.pop("jump_to_ops", None))
        if handler := settings.pop("local_service_handler", None):
            settings["local_service_conf"] = handler._conf
        self._settings = {key: value for key, value in settings.items() if value}
        self.set_input_ops(input_ops)

    def set_input_ops(self, ops: "Op | Sequence[Op] | None") -> None:
        self._input_ops = self._as_ops(ops, "input_ops")

    def get_input_ops(self) -> list["Op"]:
        return self._input_ops

    def set_jump_to_ops(self, ops: "Op | Sequence[Op] | None") -> None:
        self._jump_to_ops = self._as_ops(ops, "jump_to_ops")

    def get_jump_to_ops(self) -> list["Op"]:
        return self._jump_to_ops

    def _as_ops(self, given: "Op | Sequence[Op] | None", argument: str) -> list["Op"]:
        ops = [given] if isinstance(given, Op) else list(given or ())
        if not all(isinstance(op, Op) for op in ops):
            raise StartupError(f"the {argument} of op {shown(self.name)} must be instances of Op")
        return ops

    def check_jumping(self, input_data: dict[int, ChannelData]) -> bool:
        """Whether this op's result, which comes under its data id, stands in for those of the `jump_to_ops`."""
        return False

    def init_op(self) -> None:
        """Each worker calls it once, before any request."""

    def preprocess(self, input_dicts: dict[str, Any], data_id: int = 0, log_id: int = 0) -> tuple[Any, bool, Any, str]:
        """Gives the feed or a list of feeds, whether to skip `process`, and an error's number and text."""
        if len(input_dicts) != 1:
            raise ValueError(f"it follows {listed(input_dicts)}, so it needs a preprocess that joins their results")
        return next(iter(input_dicts.values())), False, None, ""

    def process(self, feed_batch: list[Any], typical_logid: int = 0) -> tuple[Any, int, str]:
        return self.client.predict(feed_batch[0], self._fetch_names, batch=True), ChannelDataErrcode.OK.value, ""

    def postprocess(self, input_data: Any, fetch_data: Any, data_id: int = 0, log_id: int = 0) -> tuple[Any, Any, str]:
        """Gives the op's result, and an error's number and text."""
        return fetch_data if isinstance(fetch_data, dict) else {}, None, ""


class RequestOp(Op):
    def __init__(self) -> None:
        super().__init__(_ENDS)

    def unpack_request_package(self, request: pipeline_pb2.Request) -> tuple[dict[str, Any], int | None, Any, str]:
        """Gives the values by name, the log id, and an error's number and text."""
        values: dict[str, Any] = dict(zip(request.key, request.value, strict=True))
        for tensor in request.tensors:
            (name, array), *offsets = read_tensor(tensor.name, tensor)
            values |= {key: np.array(lod, np.int32) for key, lod in offsets}
            if array.dtype.hasobject:
                values[name] = "".join(array.flat)
            else:
                # A narrow type travels in a wider type's field.
                narrow = tensor.elem_type in range(1, len(NUMERIC_TYPES))
                values[name] = array.astype(NUMERIC_TYPES[tensor.elem_type] if narrow else array.dtype)
        return values, request.logid, None, ""


class ResponseOp(Op):
    def __init__(self, input_ops: Sequence[Op]) -> None:
        super().__init__(_ENDS, input_ops)

    def pack_response_package(self, channeldata: ChannelData) -> pipeline_pb2.Response:
        if channeldata.prod_error_code is not None:
            return pipeline_pb2.Response(err_no=channeldata.prod_error_code, err_msg=channeldata.prod_error_info)
        response = pipeline_pb2.Response(err_no=channeldata.error_code, err_msg=channeldata.error_info)
        for name, value in (channeldata.parse() or {}).items():
            if not isinstance(value, str | np.ndarray | list):
                fault = f"the last op gave {shown(name)} as {type(value).__name__}; expected a string or an array"
                return pipeline_pb2.Response(err_no=ChannelDataErrcode.TYPE_ERROR.value, err_msg=fault)
            response.key.append(name)
            with np.printoptions(threshold=sys.maxsize):
                response.value.append(value if isinstance(value, str) else repr(value))
        return response


class PipelineServer:
    def __init__(self, name: str | None = None) -> None:
        self.name = name or "default_service"
        self._response_op: ResponseOp | None = None
        self._config: str | Mapping[str, Any] | None = None

    def set_response_op(self, response_op: ResponseOp) -> None:
        if not isinstance(response_op, ResponseOp) or len(response_op.get_input_ops()) != 1:
            raise StartupError("set_response_op takes a ResponseOp that follows one op")
        self._response_op = response_op

    def prepare_server(self, yml_file: str | None = None, yml_dict: Mapping[str, Any] | None = None) -> None:
        if (yml_file is None) == (yml_dict is None):
            raise StartupError("a pipeline needs either a yml_file or a yml_dict")
        self._config = yml_dict if yml_file is None else str(yml_file)

    def run_server(self) -> NoReturn:
        host.start(self)

"""Passes one request through a pipeline service's ops."""

import copy
import enum
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from opserve_protos.errors import DeadlineExceeded
from opserve_protos.paddle import pipeline_pb2
from opserve_protos.wording import listed, shown
from opserve_server.compat.hosting import users_code
from opserve_server.compat.paddle.ops.remote import RemoteClient
from opserve_server.compat.paddle.service.settings import Plan, PlannedOp
from opserve_server.ops import Context, Setup, StartupError
from opserve_server.paddle_serving import ChannelData, ChannelDataErrcode, ChannelDataType, LocalPredictor, Op

# What each method returns.
_RETURNS = {
    "unpack_request_package": ("values", "log_id", "error number", "error text"),
    "preprocess": ("feed", "is_skip_process", "error number", "error text"),
    "process": ("outputs", "error number", "error text"),
    "postprocess": ("result", "error number", "error text"),
}


class _ReturnedError(Exception):
    """An op returned an error's number, which is then the service's own answer."""

    def __init__(self, number: Any, text: str, is_products: bool) -> None:
        number = number.value if isinstance(number, enum.Enum) else number
        self.fields = (
            {"error_code": ChannelDataErrcode.PRODUCT_ERROR.value, "prod_error_code": number, "prod_error_info": text}
            if is_products
            else {"error_code": number, "error_info": text}
        )


class Dag:
    """Several requests may be in it at once, each in a different op."""

    def __init__(self, plan: Plan, setup: Setup) -> None:
        self._plan, self._data_ids = plan, itertools.count()
        ops = [plan.request_op, *(planned.op for planned in plan.ops), plan.response_op]
        self._locks = {op: threading.Lock() for op in ops}
        self._readers = Counter(earlier for op in ops for earlier in op.get_input_ops())
        for planned in plan.ops:
            if planned.folder or planned.endpoints:
                _give_model(planned, setup)
        for op in ops:
            op.init_op()

    def answer(self, request: pipeline_pb2.Request, ctx: Context) -> bytes:
        """A serialized Response."""
        first, last = self._plan.request_op, self._plan.response_op
        data_id, log_id = next(self._data_ids), request.logid
        try:
            with self._locks[first]:
                values, log_id = _call(first, "unpack_request_package", ctx, request)
            results: dict[Op, Any] = {first: values}
            for planned in self._plan.ops:
                # An op may change what it gets, which another must not see.
                inputs = {
                    op.name: copy.deepcopy(results[op]) if self._readers[op] > 1 else results[op]
                    for op in planned.op.get_input_ops()
                }
                with self._locks[planned.op]:
                    results[planned.op] = _run(planned, inputs, data_id, log_id, ctx)
            result = results[last.get_input_ops()[0]]
            all_arrays = all(isinstance(value, np.ndarray) for value in result.values())
            kind = ChannelDataType.CHANNEL_NPDATA if all_arrays else ChannelDataType.DICT
            data = ChannelData(kind.value, result, data_id, log_id)
        except _ReturnedError as error:
            data = ChannelData(ChannelDataType.ERROR.value, None, data_id, log_id, **error.fields)
        with self._locks[last], users_code(f"{type(last).__name__}.pack_response_package", ctx):
            return last.pack_response_package(data).SerializeToString()


def _give_model(planned: PlannedOp, setup: Setup) -> None:
    op = planned.op
    op.with_serving, op._fetch_names = True, planned.fetch
    if planned.folder:
        op.client = LocalPredictor()
        op.client.load_model_config(planned.folder)
    else:
        # Well before timeout_s, at which the server would take the worker to be stuck.
        timeout_s = planned.timeout_s or setup.settings.timeout_s / 2
        op.client = RemoteClient(planned.endpoints, setup.files.file(planned.client_config), timeout_s)
    if unknown := [name for name in planned.fetch if name not in op.client.fetch_names_]:
        raise StartupError(
            f"the fetch_list of op {shown(op.name)} has {listed(unknown)}, "
            f"but its model gives {listed(op.client.fetch_names_)}"
        )


def _run(planned: PlannedOp, inputs: dict[str, Any], data_id: int, log_id: int, ctx: Context) -> Any:
    op = planned.op
    if ctx.cancelled:
        raise DeadlineExceeded(f"the request's timeout passed before op {shown(op.name)}")
    values, skips = _call(op, "preprocess", ctx, inputs, data_id, log_id)
    if op.with_serving and not skips:
        outputs = [_process(planned, feed, data_id, ctx) for feed in (values if isinstance(values, list) else [values])]
        values = outputs if isinstance(values, list) else outputs[0]
    return _call(op, "postprocess", ctx, inputs, values, data_id, log_id)[0]


def _process(planned: PlannedOp, feed: Any, data_id: int, ctx: Context) -> Any:
    began = time.monotonic()
    [outputs] = _call(planned.op, "process", ctx, [feed], data_id)
    if planned.timeout_s and time.monotonic() - began > planned.timeout_s:
        raise DeadlineExceeded(f"op {shown(planned.op.name)} ran for more than its timeout, {planned.timeout_s:g} s")
    return outputs


def _call(op: Op, method: str, ctx: Context, *arguments: Any) -> list[Any]:
    """What the method returns before its error's number and text. Raises _ReturnedError if it has such a number."""
    function: Callable[..., Any] = getattr(op, method)
    with users_code(f"{type(op).__name__}.{method}", ctx):
        returned, expected = function(*arguments), _RETURNS[method]
        if not isinstance(returned, tuple | list) or len(returned) != len(expected):
            raise TypeError(f"it must return {len(expected)} values: {', '.join(expected)}")
        *values, number, text = returned
        # For `process` 0 means success, and for the others only None does.
        failed = number not in (0, ChannelDataErrcode.OK) if method == "process" else number is not None
        if not failed and method in ("unpack_request_package", "postprocess") and not isinstance(values[0], dict):
            raise TypeError(f"its first value is {type(values[0]).__name__}; expected a dict")
    if failed:
        raise _ReturnedError(number, text, is_products=method != "process")
    return values

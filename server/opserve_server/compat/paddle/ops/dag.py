"""Passes one request through a pipeline service's ops."""

import contextlib
import copy
import enum
import inspect
import itertools
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opserve_protos.errors import DeadlineExceeded, Internal
from opserve_protos.paddle import pipeline_pb2
from opserve_protos.wording import listed, shown
from opserve_server.compat.hosting import users_code
from opserve_server.compat.paddle.ops.remote import RemoteClient
from opserve_server.compat.paddle.service.settings import Plan, PlannedOp
from opserve_server.ops import Context, Setup, StartupError
from opserve_server.paddle_serving import (
    ChannelData,
    ChannelDataErrcode,
    ChannelDataType,
    CustomException,
    LocalPredictor,
    Op,
)

# What each method returns.
_RETURNS = {
    "unpack_request_package": ("values", "log_id", "error number", "error text"),
    "preprocess": ("feed", "is_skip_process", "error number", "error text"),
    "process": ("outputs", "error number", "error text"),
    "postprocess": ("result", "error number", "error text"),
}


class _ReturnedError(BaseException):
    """An op gave an error's number. That is the service's own answer, so `users_code` must let it pass."""

    def __init__(self, number: Any, text: str, is_products: bool) -> None:
        number = number.value if isinstance(number, enum.Enum) else number
        self.fields = (
            {"error_code": ChannelDataErrcode.PRODUCT_ERROR.value, "prod_error_code": number, "prod_error_info": text}
            if is_products
            else {"error_code": number, "error_info": text}
        )


class Dag:
    """Several requests may be in it at once, and as many in an op as its `concurrency`."""

    def __init__(self, read_plan: Callable[[], Plan], setup: Setup) -> None:
        """Each call of `read_plan` runs the script, and so gives ops that share nothing of it with earlier ones."""
        self._plan = first = read_plan()
        self._data_ids, self._reading, self._packing = itertools.count(), threading.Lock(), threading.Lock()
        followers = [*(planned.op for planned in first.ops), first.response_op]
        self._readers = Counter(earlier.name for op in followers for earlier in op.get_input_ops())
        # The worker runs no more requests at once than it has threads.
        count = min(max((planned.concurrency for planned in first.ops), default=1), setup.threads)
        plans = [first, *(first if first.is_thread_op else read_plan() for _ in range(count - 1))]
        self._idle = {planned.op.name: queue.LifoQueue[PlannedOp]() for planned in first.ops}
        first.request_op.init_op()
        for place, plan in enumerate(plans):
            for planned in (each for each in plan.ops if place < each.concurrency):
                if not (place and plan.is_thread_op):
                    _start(planned, place, setup)
                self._idle[planned.op.name].put(planned)
        first.response_op.init_op()

    def answer(self, request: pipeline_pb2.Request, ctx: Context) -> bytes:
        """A serialized Response."""
        last, data_id, log_id = self._plan.response_op, next(self._data_ids), request.logid
        try:
            with self._reading:
                values, log_id = _call(self._plan.request_op, "unpack_request_package", ctx, request)
            data = _as_channel_data(self._pass_through(values, data_id, log_id, ctx), data_id, log_id)
        except _ReturnedError as error:
            data = ChannelData(ChannelDataType.ERROR.value, None, data_id, log_id, **error.fields)
        with self._packing, users_code(f"{type(last).__name__}.pack_response_package", ctx):
            return last.pack_response_package(data).SerializeToString()

    def _pass_through(self, values: dict[str, Any], data_id: int, log_id: int, ctx: Context) -> Any:
        """The last op's result."""
        # By op: the name of the op that made its result, which differs after a jump, and that result.
        results = {self._plan.request_op.name: (self._plan.request_op.name, values)}
        for name, earlier in ((each.op.name, each.op.get_input_ops()) for each in self._plan.ops):
            if name in results or not all(op.name in results for op in earlier):
                continue
            # An op may change what it gets, which another must not see.
            inputs = dict(
                copy.deepcopy(results[op.name]) if self._readers[op.name] > 1 else results[op.name] for op in earlier
            )
            with self._borrowed(name) as planned:
                result, targets = _run(planned, inputs, data_id, log_id, ctx), planned.op.get_jump_to_ops()
                if targets and _jumps(planned.op, _as_channel_data(result, data_id, log_id), ctx):
                    results |= {target.name: (name, copy.deepcopy(result)) for target in targets}
                else:
                    results[name] = name, result
        if (last := self._plan.response_op.get_input_ops()[0].name) not in results:
            raise Internal(f"an op jumped past one that op {shown(last)} needs; add that one to its jump_to_ops")
        return results[last][1]

    @contextlib.contextmanager
    def _borrowed(self, name: str) -> Iterator[PlannedOp]:
        planned = self._idle[name].get()
        try:
            yield planned
        finally:
            self._idle[name].put(planned)


def _start(planned: PlannedOp, place: int, setup: Setup) -> None:
    planned.op.concurrency, planned.op.concurrency_idx = planned.concurrency, place
    if planned.folder or planned.endpoints:
        _give_model(planned, setup)
    planned.op.init_op()


def _give_model(planned: PlannedOp, setup: Setup) -> None:
    op = planned.op
    if planned.folder:
        op.model_config = planned.folder
        op.client = op.local_predictor = LocalPredictor()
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
    op.with_serving, op._fetch_names = True, [*(planned.fetch or op.client.fetch_names_)]


def _run(planned: PlannedOp, inputs: dict[str, Any], data_id: int, log_id: int, ctx: Context) -> Any:
    op = planned.op
    if ctx.cancelled:
        raise DeadlineExceeded(f"the request's timeout passed before op {shown(op.name)}")
    values, skips = _call(op, "preprocess", ctx, inputs, data_id, log_id)
    if op.with_serving and not skips:
        outputs = [_process(planned, feed, data_id, ctx) for feed in (values if isinstance(values, list) else [values])]
        values = outputs if isinstance(values, list) else outputs[0]
    # Before release 0.7, postprocess got no data id.
    ids = [log_id] if list(inspect.signature(op.postprocess).parameters)[2:] == ["log_id"] else [data_id, log_id]
    return _call(op, "postprocess", ctx, inputs, values, *ids)[0]


def _jumps(op: Op, data: ChannelData, ctx: Context) -> bool:
    with users_code(f"{type(op).__name__}.check_jumping", ctx):
        return op.check_jumping({data.id: data}) is True


def _as_channel_data(result: dict[str, Any], data_id: int, log_id: int) -> ChannelData:
    all_arrays = all(isinstance(value, np.ndarray) for value in result.values())
    kind = ChannelDataType.CHANNEL_NPDATA if all_arrays else ChannelDataType.DICT
    return ChannelData(kind.value, result, data_id, log_id)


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
        try:
            returned, expected = function(*arguments), _RETURNS[method]
        except CustomException as fault:
            if not fault.is_for_caller:
                raise
            raise _ReturnedError(fault.code, str(fault), is_products=False) from None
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

"""Runs an ONNX model that takes Triton's ragged batches: requests joined end to end, with inputs that say where."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.format.tensors import dtype_of
from opserve_server.compat.triton.ops.batches import first_batch, merges, rows_of
from opserve_server.compat.triton.ops.tensor_map import TensorMap, stated_signature
from opserve_server.compat.triton.ops.warmup import warm_up
from opserve_server.ops.infer import Infer
from opserve_server.ops.interface import Batching, Context, Demand, Op, Setup, Signature, Tensors


class RaggedInfer(Op):
    runs_model = exact_signature = shares_process = True
    request_parameters = ()

    def __init__(self, setup: Setup) -> None:
        member: Member = setup.options["member"]
        self._config, self._outputs, own = member.config, member.outputs, stated_signature(member)
        self._ragged = {tensor.name for tensor in self._config.input if tensor.allow_ragged_batch}
        self._made = {name: given for given in self._config.batch_input for name in given.target_name}
        # The input whose shape each scattered output takes.
        self._scattered = {
            name: _source(each, member) for each in self._config.batch_output for name in each.target_name
        }
        for name, source in self._scattered.items():
            shape = member.outputs[name].model_shape if name in member.outputs else None
            if shape is None or -1 in shape[len(member.inputs[source].model_shape or ()) :]:
                raise StartupError(
                    f"batch_output has the target_name {shown(name)}; expected an output whose sizes of -1 "
                    f"are all in {shown(source)}"
                )
        # The model sees one whole batch at a time, so to `infer` nothing has rows.
        inputs = {
            spec.name: {"dtype": spec.dtype, "shape": (-1,) if spec.name in self._ragged else spec.shape}
            for spec in own.takes
        }
        for name, given in self._made.items():
            _source(given, member)
            inputs[name] = {"dtype": dtype_of(given.data_type, f"batch_input {shown(name)}")}
        options = {
            "source": setup.options["source"],
            "inputs": {name: config | {"batch_axis": False} for name, config in inputs.items()},
            "outputs": {spec.name: {"dtype": spec.dtype} for spec in own.gives},
            "op_libraries": member.op_libraries,
        }
        self._infer = Infer(replace(setup, options=options, demand=lambda fetch: Demand()))
        self.model_precision = self._infer.model_precision
        for spec in self._infer.signature({}).takes:
            if not spec.optional and spec.name not in inputs:
                raise StartupError(f"the model takes {spec}, but the configuration gives it only {listed(inputs)}")
        self._map = TensorMap(own, member)
        warm_up(member, member.inputs, lambda inputs, ctx: self._run_batch([inputs], ctx)[0])

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return self._map.signature

    def describe_batching(self) -> Batching:
        joins = merges(self._config)
        return Batching(joins, "ragged inputs are joined end to end" if joins else "it has no dynamic_batching")

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        waiting = {place: self._map.inwards(inputs) for place, (inputs, _) in enumerate(requests)}
        results: dict[int, Tensors | Exception] = {}
        while left := list(waiting):
            places = [left[index] for index in first_batch(self._config, list(waiting.values()))]
            outcomes = self._run_batch([waiting.pop(place) for place in places], requests[places[0]][1])
            results |= zip(places, outcomes, strict=True)
        ordered = (results[place] for place in range(len(requests)))
        return [result if isinstance(result, Exception) else self._map.outwards(result) for result in ordered]

    def _run_batch(self, batch: Sequence[Tensors], ctx: Context) -> Sequence[Tensors | Exception]:
        """If the requests fail together, each runs alone, so that only the one at fault fails."""
        try:
            [outputs] = self._infer.run_many([(self._joined(batch), replace(ctx, batch_rows=[]))])
            if isinstance(outputs, Exception):
                raise outputs
            ctx.batch_rows.append(sum(rows_of(self._config, inputs) for inputs in batch))
            columns = {name: self._split(name, outputs[name], batch) for name in self._outputs}
        except Exception as failure:
            return [failure] if len(batch) == 1 else [self._run_batch([inputs], ctx)[0] for inputs in batch]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _joined(self, batch: Sequence[Tensors]) -> Tensors:
        joined = {
            name: np.concatenate([inputs[name] for inputs in batch], axis=None if name in self._ragged else 0)
            for name in batch[0]
        }
        for name, given in self._made.items():
            values = _batch_input(given.kind, _shapes(batch, given.source_input[0]))
            joined[name] = values.astype(dtype_of(given.data_type, name))
        return joined

    def _split(self, name: str, array: Array, batch: Sequence[Tensors]) -> Sequence[Array]:
        if source := self._scattered.get(name):
            stated = self._outputs[name].model_shape or ()
            shapes = [
                [shape[axis] if size == -1 else size for axis, size in enumerate(stated)]
                for shape in _shapes(batch, source)
            ]
            array, sizes = array.ravel(), [math.prod(shape) for shape in shapes]
        else:
            sizes = [rows_of(self._config, inputs) for inputs in batch]
            shapes = [[rows, *array.shape[1:]] for rows in sizes]
        if array.shape[:1] != (sum(sizes),):
            raise Internal(
                f"the model gave output {shown(name)} the shape {list(array.shape)}, but the batch needs "
                f"{sum(sizes)} {'values' if source else 'rows; if it is ragged, name it in batch_output'}"
            )
        pieces = np.split(array, np.cumsum(sizes)[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _source(given: pb.BatchInput | pb.BatchOutput, member: Member) -> str:
    if len(given.source_input) != 1 or given.source_input[0] not in member.inputs:
        raise StartupError(
            f"the source_input of {listed(given.target_name)} is {listed(given.source_input)}; "
            f"expected one of {listed(member.inputs)}"
        )
    return given.source_input[0]


def _shapes(batch: Sequence[Tensors], name: str) -> list[tuple[int, ...]]:
    if name not in batch[0]:
        raise InvalidArgument(f"the request lacks the input {shown(name)}, which is a source_input")
    return [inputs[name].shape for inputs in batch]


def _batch_input(kind: int, shapes: Sequence[tuple[int, ...]]) -> Array:
    """Counts are for each request, and an item's shape is for each row."""
    counts = np.array([math.prod(shape) for shape in shapes])
    match kind:
        case pb.BatchInput.BATCH_ELEMENT_COUNT:
            return counts
        case pb.BatchInput.BATCH_ACCUMULATED_ELEMENT_COUNT:
            return counts.cumsum()
        case pb.BatchInput.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO:
            return np.cumsum([0, *counts])
        case pb.BatchInput.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE:
            return np.zeros(counts.max())
    items = np.repeat([shape[1:] for shape in shapes], [shape[0] for shape in shapes], axis=0)
    return items if kind == pb.BatchInput.BATCH_ITEM_SHAPE else items.ravel()

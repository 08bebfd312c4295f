"""Runs an ONNX model under other names and shapes. A config.pbtxt's models and ensemble steps become this op."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opserve_protos.metadata import TensorSpec
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.ops.tensor_map import TensorMap
from opserve_server.compat.triton.ops.warmup import warm_up
from opserve_server.ops.infer import Infer
from opserve_server.ops.interface import Context, Setup, Signature, Tensors


class MappedInfer(Infer):
    def __init__(self, setup: Setup) -> None:
        member: Member = setup.options["member"]
        options = {
            "source": setup.options["source"],
            "inputs": {name: own.config(own.model_shape) for name, own in member.inputs.items()},
            "outputs": {name: own.config(own.model_shape) for name, own in member.outputs.items()},
            "op_libraries": member.op_libraries,
        }
        super().__init__(
            replace(setup, options=options, demand=lambda fetch: self._map.own_demand(setup.demand(fetch)))
        )
        own, run = super().signature({}), super().run_many
        self._map = TensorMap(own, member)
        self.row_wise &= all(spec.batch_axis for spec in (*self._map.signature.takes, *self._map.signature.gives))
        warm_up(member, [spec.name for spec in own.takes], lambda inputs, ctx: run([(inputs, ctx)])[0])

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return self._map.signature

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        results = super().run_many([(self._map.inwards(inputs), ctx) for inputs, ctx in requests])
        return [result if isinstance(result, Exception) else self._map.outwards(result) for result in results]

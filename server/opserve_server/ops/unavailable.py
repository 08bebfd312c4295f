"""Stands in for a default step that the model's files rule out, so that a caller who wants its outputs learns why."""

from collections.abc import Mapping

from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed
from opserve_server.ops.interface import Context, Op, Setup, Signature, Tensors


class Unavailable(Op):
    """Its options are `outputs`, with the dtype of each, and the `reason`."""

    _built_in = _skippable = _ignores_padding = True

    def __init__(self, setup: Setup) -> None:
        self._outputs: dict[str, str] = setup.options["outputs"]
        self._reason: str = setup.options["reason"]

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        self._outputs = {name: dtype for name, dtype in self._outputs.items() if name not in incoming}
        specs = [TensorSpec(name, dtype, (-1, -1), optional=True) for name, dtype in self._outputs.items()]
        return Signature(gives=specs)

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        if wanted := [name for name in ctx.fetch if name in self._outputs]:
            raise InvalidArgument(f"the model cannot give {listed(wanted)}: {self._reason}")
        return {}

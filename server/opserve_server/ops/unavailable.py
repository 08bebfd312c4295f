"""Stands in for a default step that the model's files rule out, so that a caller who wants its outputs learns why."""

import logging
from collections.abc import Mapping

from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed
from opserve_server.base.errors import StartupError, without_folders
from opserve_server.ops.interface import Context, DefaultStep, Op, Setup, Signature, Tensors


def unavailable(outputs: dict[str, str], fault: StartupError) -> DefaultStep:
    """Nobody asked for the step that would give these, so the model is served without them."""
    reason = without_folders(str(fault))
    logging.getLogger(__name__).warning("the model cannot give %s: %s", ", ".join(outputs), reason)
    return DefaultStep("postprocess", {"outputs": outputs, "reason": reason}, op=f"{__name__}:Unavailable")


class Unavailable(Op):
    """Its options are `outputs`, with the dtype of each, and the `reason`."""

    shares_process = True
    exact_signature = row_wise = skippable = ignores_padding = True
    request_parameters = ()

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

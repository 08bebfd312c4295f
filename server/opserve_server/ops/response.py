"""The `response` op picks what is sent back, and `text_response` offers only floats."""

from collections.abc import Mapping
from dataclasses import dataclass

from opserve_protos import dtypes
from opserve_protos.metadata import TensorSpec
from opserve_protos.validation import check_fetch
from opserve_protos.wording import listed
from opserve_server.base.config.parsing import parse
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Context, Op, Setup, Signature, Tensors


@dataclass(frozen=True, kw_only=True)
class _Options:
    outputs: tuple[str, ...] | None = None


class Response(Op):
    exact_signature = row_wise = is_response = True

    def __init__(self, setup: Setup) -> None:
        # None offers all that reaches this step.
        self.listed_tensors = parse(_Options, setup.options, "").outputs
        self._optional: set[str] = set()

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        self._optional = {name for name, spec in incoming.items() if spec.optional}
        names = incoming if self.listed_tensors is None else self.listed_tensors
        return Signature(gives=[incoming[name] for name in names if name in incoming])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        offered = (
            inputs
            if self.listed_tensors is None
            else {name: inputs[name] for name in self.listed_tensors if name in inputs}
        )
        wanted = [name for name in ctx.fetch if name in offered or name not in self._optional]
        check_fetch(wanted, offered)
        return {name: offered[name] for name in wanted} if ctx.fetch else offered


class TextResponse(Response):
    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        offered = [spec.name for spec in super().signature(incoming).gives]
        kept = [name for name in offered if dtypes.is_float(incoming[name].dtype)]
        if not kept or (self.listed_tensors and kept != offered):
            others = [name for name in offered if name not in kept]
            raise StartupError(f'it offers only floats, and {listed(others)} would be left out; use "response"')
        self.listed_tensors = self.listed_tensors or tuple(kept)
        return super().signature(incoming)

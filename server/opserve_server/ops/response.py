"""The `response` op: picks what is sent back."""

from collections.abc import Mapping
from dataclasses import dataclass

from opserve_protos.metadata import TensorSpec
from opserve_protos.validation import check_fetch
from opserve_server.base.config.parsing import parse
from opserve_server.ops.interface import Context, Op, Setup, Signature, Tensors


@dataclass(frozen=True, kw_only=True)
class _Options:
    outputs: tuple[str, ...] | None = None


class Response(Op):
    _built_in = True

    def __init__(self, setup: Setup) -> None:
        # None offers all that reaches this step.
        self.names = parse(_Options, setup.options, "").outputs
        self._optional: set[str] = set()

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        self._optional = {name for name, spec in incoming.items() if spec.optional}
        names = incoming if self.names is None else self.names
        return Signature(gives=[incoming[name] for name in names if name in incoming])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        offered = inputs if self.names is None else {name: inputs[name] for name in self.names if name in inputs}
        wanted = [name for name in ctx.fetch if name in offered or name not in self._optional]
        check_fetch(wanted, offered)
        return {name: offered[name] for name in wanted} if ctx.fetch else offered

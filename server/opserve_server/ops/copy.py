"""The `copy` op: gives tensors again, so that `rename` can add a second name or a response can echo them."""

from collections.abc import Mapping
from dataclasses import dataclass

from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.parsing import parse
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Context, Op, Setup, Signature, Tensors


@dataclass(frozen=True, kw_only=True)
class _Options:
    inputs: tuple[str, ...] | None = None


class Copy(Op):
    exact_signature = row_wise = True

    def __init__(self, setup: Setup) -> None:
        self._names = parse(_Options, setup.options, "").inputs or ()

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        for name in self._names:
            if name not in incoming:
                raise StartupError(
                    f"it copies {shown(name)}{suggestion(name, incoming)}, but the steps before it give "
                    f'{listed(incoming)}; if callers send it, give it a "dtype" under the reader\'s "inputs"'
                )
        self._names = self._names or tuple(incoming)
        specs = [incoming[name] for name in self._names]
        return Signature(specs, specs)

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        # No step can write to these arrays, so sharing them is as good as copying.
        return {name: inputs[name] for name in self._names if name in inputs}

"""The `reader` op: where a request's tensors enter a pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from opserve_protos import dtypes
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import shown
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import Shape
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Context, Op, Setup, Signature, Tensors


@dataclass(frozen=True, kw_only=True)
class _Input:
    dtype: str | None = None
    shape: Shape | None = None
    batch_axis: bool | None = None
    optional: bool = False


@dataclass(frozen=True, kw_only=True)
class _Options:
    inputs: dict[str, _Input] | None = None


class Reader(Op):
    """Says what callers send. Requests are checked against that before they are queued."""

    exact_signature = row_wise = True

    def __init__(self, setup: Setup) -> None:
        options = dict(setup.options)
        if isinstance(options.get("inputs"), list):
            options["inputs"] = dict.fromkeys(map(str, options["inputs"]))
        inputs = parse(_Options, options, "").inputs
        # None lets callers send whatever the steps need.
        self.listed_tensors = None if inputs is None else list(inputs)
        self._specs = []
        for name, given in (inputs or {}).items():
            if given.dtype:
                spec = TensorSpec(name, given.dtype, given.shape, given.batch_axis, given.optional)
                self._specs.append(replace(spec, nullable=given.optional and dtypes.is_float(given.dtype)))
            elif given != _Input():
                raise StartupError(f'input {shown(name)} needs a "dtype" beside its other keys')

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return Signature(takes=self._specs)

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        return {}

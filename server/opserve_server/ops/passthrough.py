"""The ops that compute nothing, and only say where tensors go: `reader`, `copy`, `response` and `text_response`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from opserve_protos import dtypes
from opserve_protos.metadata import TensorSpec
from opserve_protos.validation import check_fetch
from opserve_protos.wording import listed, shown, suggestion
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
class _ReaderOptions:
    inputs: dict[str, _Input] | None = None


class Reader(Op):
    """Says what callers send. Requests are checked against that before they are queued."""

    shares_process = True
    exact_signature = row_wise = True
    request_parameters = ()
    takes_bytes = True

    def __init__(self, setup: Setup) -> None:
        options = dict(setup.options)
        if isinstance(options.get("inputs"), list):
            options["inputs"] = dict.fromkeys(map(str, options["inputs"]))
        inputs = parse(_ReaderOptions, options, "").inputs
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


@dataclass(frozen=True, kw_only=True)
class _CopyOptions:
    inputs: tuple[str, ...] | None = None


class Copy(Op):
    """Gives tensors again, so that `rename` can add a second name or a response can echo them."""

    shares_process = True
    exact_signature = row_wise = True
    request_parameters = ()
    takes_bytes = True

    def __init__(self, setup: Setup) -> None:
        self._names = parse(_CopyOptions, setup.options, "").inputs or ()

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


@dataclass(frozen=True, kw_only=True)
class _ResponseOptions:
    outputs: tuple[str, ...] | None = None


class Response(Op):
    """Picks what is sent back."""

    shares_process = True
    exact_signature = row_wise = is_response = True
    request_parameters = ()
    takes_bytes = True

    def __init__(self, setup: Setup) -> None:
        # None offers all that reaches this step.
        self.listed_tensors = parse(_ResponseOptions, setup.options, "").outputs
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
    """Offers only floats."""

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        offered = [spec.name for spec in super().signature(incoming).gives]
        kept = [name for name in offered if dtypes.is_float(incoming[name].dtype)]
        if not kept or (self.listed_tensors and kept != offered):
            others = [name for name in offered if name not in kept]
            raise StartupError(f'it offers only floats, and {listed(others)} would be left out; use "response"')
        self.listed_tensors = self.listed_tensors or tuple(kept)
        return super().signature(incoming)

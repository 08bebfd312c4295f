"""The `infer` op: runs an ONNX model."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, ServingError
from opserve_protos.metadata import TensorSpec
from opserve_protos.validation import check_rows
from opserve_protos.wording import counted
from opserve_server.batching.chunks import run_in_chunks
from opserve_server.batching.rows import batch_size, study_rows
from opserve_server.batching.samples import made_up_inputs
from opserve_server.config.parsing import parse
from opserve_server.config.schema import TensorConfig
from opserve_server.ops.base import Context, Op, Setup, Signature, Tensors
from opserve_server.runtime.graph import read_graph
from opserve_server.runtime.input_checks import InputChecks
from opserve_server.runtime.ports import Port
from opserve_server.runtime.session import Session
from opserve_server.runtime.signature import configured, input_specs


@dataclass(frozen=True, kw_only=True)
class _Options:
    source: str
    inputs: dict[str, TensorConfig] = field(default_factory=dict)
    outputs: dict[str, TensorConfig] = field(default_factory=dict)


class Infer(Op):
    _runs_model = True

    def __init__(self, setup: Setup) -> None:
        options = parse(_Options, setup.options, "")
        graph = read_graph(setup._files.model(options.source).onnx_file)
        self._session = Session(graph, setup.device, setup._threads, setup._settings.memory_limit)
        # These two are keyed by the graph's names. Their specs have the names that the pipeline uses.
        self._inputs = input_specs(graph, options.inputs)
        self._checks = InputChecks(graph, self._inputs, options.inputs)
        self._batched = {name for name, spec in self._inputs.items() if spec.batch_axis}
        self._batch_size = batch_size(self._inputs) or -1
        self._rows = study_rows(graph, self._inputs, self._session.run)
        # The first run is the slow one. A sound model may well reject made-up input.
        with contextlib.suppress(ServingError):
            self._session.run(made_up_inputs(self._inputs, max(self._batch_size, 1)))

        declared = [
            replace(spec, batch_axis=self._has_batch_axis(spec, port))
            for port in self._session.outputs
            for spec in port.specs
        ]
        self._outputs = configured(declared, options.outputs, "output", graph)
        self._per_row = {name for name, spec in self._outputs.items() if spec.batch_axis}
        # A model that takes one row at a time cannot mix rows, whatever it does inside.
        one_by_one = self._batch_size == 1 and len(self._per_row) == len(self._outputs)
        self._chunked = self._batch_size > 0 and (self._rows.independent or one_by_one)

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        def offered(spec: TensorSpec) -> TensorSpec:
            any_rows = self._chunked and spec.batch_axis and spec.shape
            return replace(spec, shape=(-1, *spec.shape[1:])) if any_rows and spec.shape else spec

        return Signature([*map(offered, self._inputs.values())], [*map(offered, self._outputs.values())])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        tensors = {name: inputs[spec.name] for name, spec in self._inputs.items() if spec.name in inputs}
        rows = check_rows({self._inputs[name].name: tensors[name] for name in tensors if name in self._batched})
        self._checks.check(tensors)
        outputs = self._run_rows(tensors, rows, ctx)
        return {self._outputs[name].name: array for name, array in outputs.items()}

    def _run_rows(self, tensors: Tensors, rows: int | None, ctx: Context) -> dict[str, Array]:
        run = functools.partial(self._session.run, stop=ctx._stop)
        if self._chunked and rows is not None:
            return run_in_chunks(run, tensors, self._batched, self._per_row, self._batch_size)
        if self._batch_size > 0 and rows not in (None, self._batch_size):
            raise InvalidArgument(
                f"the model takes exactly {counted(self._batch_size, 'row')}, not {rows}, because {self._rows.why}"
            )
        return run(tensors)

    def _has_batch_axis(self, spec: TensorSpec, port: Port) -> bool:
        if not spec.shape or not self._batched or spec is port.keys or port.kind == "sequence":
            return False
        if self._rows.independent:
            return spec.name in self._rows.per_row
        if self._batch_size > 0:
            return spec.shape[0] == self._batch_size
        labels = {port.axis_names[0] for port in self._session.inputs if port.axis_names}
        return port.kind == "maps" or (spec.shape[0] == -1 and port.axis_names[0] in labels - {""})

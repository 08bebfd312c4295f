"""The `infer` op: runs an ONNX model, for several requests at once where that cannot change an answer."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, InvalidArgument, ServingError
from opserve_protos.metadata import TensorSpec
from opserve_protos.validation import check_rows
from opserve_protos.wording import counted
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import ModelSettings, TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import (
    Batching,
    Context,
    DefaultStep,
    ModelInfo,
    Neighbours,
    Op,
    Setup,
    Signature,
    Tensors,
)
from opserve_server.ops.sentence_transformers import transformer_folder
from opserve_server.runtime.batching import costs
from opserve_server.runtime.batching.merging import Merger, Rows, Unsplittable
from opserve_server.runtime.batching.padding import study_padding
from opserve_server.runtime.batching.row_independence import Run, fixed_rows, study_rows, unrelated_first_axes
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.input_checks import InputChecks
from opserve_server.runtime.input_roles import input_roles
from opserve_server.runtime.ports import Port
from opserve_server.runtime.precision import open_at_precision
from opserve_server.runtime.sample_inputs import made_up_inputs
from opserve_server.runtime.session import Placement
from opserve_server.runtime.signature import configured, input_specs
from opserve_server.runtime.weights import stored_precision
from opserve_server.tokenization.architectures import read_architecture

_COMPARED_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class _Options:
    source: str
    inputs: dict[str, TensorConfig] = field(default_factory=dict)
    outputs: dict[str, TensorConfig] = field(default_factory=dict)
    op_libraries: tuple[str, ...] = ()


class Infer(Op):
    shares_process = True
    runs_model = exact_signature = True
    request_parameters = ()

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        return None if model.generates else DefaultStep("model")

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        if "source" in neighbours.step.options:
            return {}
        if not (model := neighbours.settings).source:
            raise StartupError('an infer step needs a "source", since the model has none')
        return {key: value for key, value in asdict(model).items() if key in ("source", "inputs", "outputs")}

    def __init__(self, setup: Setup) -> None:
        options, settings = parse(_Options, setup.options, ""), setup.settings
        model, self._demand = setup.files.model(options.source), setup.demand
        graph = model.graph
        # Inputs and outputs are keyed by the graph's names. Their specs have the names that the pipeline uses.
        self._inputs = input_specs(model, options.inputs)
        self._checks = InputChecks(graph, self._inputs, options.inputs)
        self._fixed_rows = fixed_rows(self._inputs)
        libraries = tuple(map(setup.files.library, options.op_libraries))
        self._session = open_at_precision(
            graph,
            settings.precision,
            Placement(setup.device, setup.threads, settings.memory_limit, setup.scratch_dir, libraries),
            lambda: made_up_inputs(self._inputs, self._fixed_rows or _COMPARED_ROWS),
        )
        self.model_precision = stored_precision(graph) if settings.precision == "fp32" else settings.precision
        self._warm_up_session(graph)

        self._rows = study_rows(graph, self._inputs, self._session.run)
        if not self._rows.independent and not self._fixed_rows:
            for name in unrelated_first_axes(self._session.inputs, self._inputs, self._session.run):
                if options.inputs.get(name, TensorConfig()).batch_axis is None:
                    self._inputs[name] = replace(self._inputs[name], batch_axis=False)
        self._batched = [name for name, spec in self._inputs.items() if spec.batch_axis]
        declared = [
            replace(spec, batch_axis=self._has_batch_axis(spec, port))
            for port in self._session.outputs
            for spec in port.specs
        ]
        self._outputs = configured(declared, options.outputs, "output", model)
        self._graph_names = {spec.name: name for name, spec in self._outputs.items()}
        self._merger = self._make_merger(graph, declared, settings, setup.device)
        self._pulse_s = settings.timeout_s / 10
        self._merges = settings.batching and self._rows.independent and self._fixed_rows != 1
        self.row_wise = self._merges and all(
            spec.batch_axis for spec in (*self._inputs.values(), *self._outputs.values())
        )
        if "positions" in input_roles(self._inputs).values():
            self.first_position_id = read_architecture(transformer_folder(model.folder)).first_position

    def describe_batching(self) -> Batching:
        if not self._merges:
            return Batching(False, "the model takes one row at a time" if self._fixed_rows == 1 else self._rows.why)
        how = "padded under the mask" if self._merger and self._merger.padding else "grouped by shape, never padded"
        return Batching(True, f"{self._rows.why}; rows are {how}")

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        def offered(spec: TensorSpec) -> TensorSpec:
            any_rows = self._merger and spec.batch_axis
            return replace(spec, shape=(-1, *spec.shape[1:])) if any_rows and spec.shape else spec

        return Signature([*map(offered, self._inputs.values())], [*map(offered, self._outputs.values())])

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        results: dict[int, Tensors | Exception] = {}
        checked: dict[int, Rows] = {}
        for place, (inputs, ctx) in enumerate(requests):
            try:
                checked[place] = self._checked(inputs, ctx)
            except ServingError as error:
                results[place] = error
        shared = {place: rows for place, rows in checked.items() if rows.count} if self._merges else {}
        if self._merger and len(shared) > 1:
            # If they fail together, each runs alone below, so that only the one at fault fails.
            with contextlib.suppress(ServingError, MemoryError):
                self._merger.run(list(shared.values()), self._runner([requests[place][1] for place in shared]))
                results |= {place: self._named(rows.outputs) for place, rows in shared.items()}
        for place in checked.keys() - results.keys():
            try:
                results[place] = self._named(self._run_alone(checked[place], requests[place][1]))
            except (ServingError, MemoryError) as error:
                results[place] = error
        return [results[place] for place in range(len(requests))]

    def _warm_up_session(self, graph: Graph) -> None:
        """The first run is the slow one. A sound model may well reject made-up input, but it does not fail on it."""
        try:
            self._session.run(made_up_inputs(self._inputs, self._fixed_rows or 1), wide=False)
        except Internal as error:
            raise StartupError(
                f"{graph.path} fails its first run, on made-up input: {error}. "
                "If it takes only certain sizes, give their `shape` under `inputs`"
            ) from None
        except ServingError:
            pass

    def _checked(self, inputs: Tensors, ctx: Context) -> Rows:
        tensors = {name: inputs[spec.name] for name, spec in self._inputs.items() if spec.name in inputs}
        count = check_rows({self._inputs[name].name: tensors[name] for name in self._batched if name in tensors})
        self._checks.check(tensors)
        if self._fixed_rows and count is not None and (not count if self._merger else count != self._fixed_rows):
            exactly = f"exactly {counted(self._fixed_rows, 'row')}, not {count}, because {self._rows.why}"
            raise InvalidArgument(
                f"the model takes {exactly}" if count else "the request has no rows; send one or more"
            )
        rows = Rows(tensors, count or 0)
        if self._merger and self._merger.padding:
            unseen = self._demand(ctx.fetch).read_under_mask
            rows.may_trim = all(self._outputs[name].name in unseen for name in self._merger.padding.token_axes)
        return rows

    def _run_alone(self, rows: Rows, ctx: Context) -> Mapping[str, Array]:
        run = self._runner([ctx])
        if self._merger and rows.count and (rows.count > 1 or self._fixed_rows > 1 or rows.may_trim):
            try:
                rows.outputs = {}
                self._merger.run([rows], run)
                return rows.outputs
            except Unsplittable:
                if self._fixed_rows:
                    raise
        return run(rows.tensors)

    def _runner(self, contexts: Sequence[Context]) -> Run:
        """The requests of a batch share one stop signal and one record of runs."""
        demands = (self._demand(fetch).unwanted for fetch in {ctx.fetch for ctx in contexts})
        unwanted, first = [self._graph_names[name] for name in frozenset.intersection(*demands)], contexts[0]
        reported_at = time.monotonic()

        def run(tensors: Mapping[str, Array]) -> dict[str, Array]:
            nonlocal reported_at
            first.batch_rows.append(next((len(tensors[name]) for name in self._batched if name in tensors), 1))
            outputs = self._session.run(tensors, first.run_options, unwanted, wide=first.spare_cores)
            # `timeout_s` is for a lack of progress. A report costs a message, so quick runs share one.
            if time.monotonic() - reported_at >= self._pulse_s:
                first.report_progress()
                reported_at = time.monotonic()
            return outputs

        return run

    def _named(self, outputs: Mapping[str, Array]) -> Tensors:
        return {self._outputs[name].name: array for name, array in outputs.items()}

    def _make_merger(
        self, graph: Graph, outputs: Sequence[TensorSpec], settings: ModelSettings, device: str
    ) -> Merger | None:
        if self._rows.independent:
            per_row = self._rows.per_row
        elif self._fixed_rows == 1 and all(spec.batch_axis for spec in outputs):
            # A model that takes one row at a time cannot mix rows, whatever it does inside.
            per_row = frozenset(spec.name for spec in outputs)
        else:
            return None
        pads = settings.batching and not self._fixed_rows
        return Merger(
            batched=self._batched,
            per_row=per_row,
            tokens=next((name for name, role in input_roles(self._inputs).items() if role == "ids"), None),
            padding=study_padding(graph, self._inputs, self._session.run) if pads else None,
            costs=costs.GPU if device != "cpu" else costs.CPU_INT8 if settings.precision == "int8" else costs.CPU,
            max_batch_size=settings.max_batch_size,
            fixed_rows=self._fixed_rows,
        )

    def _has_batch_axis(self, spec: TensorSpec, port: Port) -> bool:
        if not spec.shape or not self._batched or spec is port.keys or port.kind == "sequence":
            return False
        if self._rows.independent:
            return spec.name in self._rows.per_row
        if self._fixed_rows:
            return spec.shape[0] == self._fixed_rows
        labels = {port.axis_names[0] for port in self._session.inputs if port.axis_names}
        return port.kind == "maps" or (spec.shape[0] == -1 and port.axis_names[0] in labels - {""})

"""Runs an op or a pipeline in the caller's own process, where a debugger works."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from opserve_client.feed import feed_to_tensors, fetch_to_names
from opserve_protos.dtypes import FROM_NUMPY
from opserve_protos.errors import ServingError
from opserve_protos.messages import Request, SequenceStep
from opserve_protos.ragged import check_offsets
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import ModelConfig
from opserve_server.compat.formats import FORMATS
from opserve_server.ops import Op, Tensors
from opserve_server.runtime.files import Files
from opserve_server.runtime.private_copy import PrivateCopy
from opserve_server.runtime.session import StopSignal
from opserve_server.serving.validation import check_request
from opserve_server.worker.main import describe_model
from opserve_server.worker.pipeline.builder import build_pipeline


class LocalPipeline:
    """Loads a model as a worker does, or raises StartupError.

    `keys` are those of a model in a configuration file, and a step's "op" may also be a class. The first
    argument is the folder that paths are relative to, or a ModelConfig in place of both.
    """

    def __init__(self, base: Path | str | ModelConfig = ".", /, **keys: Any) -> None:
        ops: dict[str, type[Op]] = {}
        if steps := keys.get("pipeline"):
            keys["pipeline"] = [_with_op_named(step, ops) for step in steps]
        if not isinstance(base, ModelConfig):
            base = parse(ModelConfig, keys, "model", name="model", base_dir=Path(base).absolute())
        self._config, self._copies = base, tempfile.TemporaryDirectory(prefix="opserve-testing-")
        private = PrivateCopy(Path(self._copies.name), filling=True, on_read=lambda path, stamp: None, formats=FORMATS)
        self.pipeline = build_pipeline(base, 1, Files(base.base_dir, private), ops=ops)
        self.metadata = describe_model(self.pipeline, base)
        # The name and the result of each step that the latest call ran, even if it then failed.
        self.steps: list[tuple[str, Tensors]] = []
        self.pipeline.trace = lambda name, tensors: self.steps.append((name, tensors))

    def predict(
        self,
        feed: Any,
        fetch: Any = None,
        parameters: dict[str, Any] | None = None,
        sequence: SequenceStep | None = None,
    ) -> Tensors:
        """Takes what the client's `predict` does, and raises the error that a caller would get."""
        self.steps = []
        inputs = feed_to_tensors(feed, self.metadata)
        request = Request(self.metadata.name, "", inputs, fetch_to_names(fetch), parameters or {}, sequence=sequence)
        message, data = request.to_parts()
        check_request(message, self.metadata, self._config)
        request = Request.from_parts(message, data, "local", None, False)
        check_offsets(request.inputs, self.metadata.inputs)
        [outcome] = self.run_requests([request])
        if isinstance(outcome, ServingError):
            raise outcome
        return outcome

    def run_requests(self, requests: Sequence[Request]) -> Sequence[Tensors | ServingError]:
        """Runs one batch, without the server's validation. `batch_rows` then has the rows in each run of a model."""
        self.steps = []
        outcomes, _, self.batch_rows = self.pipeline.run(requests, StopSignal())
        return outcomes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.pipeline.close()
        self._copies.cleanup()


def run_op(
    op: type[Op] | str, inputs: Mapping[str, Any], parameters: dict[str, Any] | None = None, /, **options: Any
) -> Tensors:
    """What `op`, made with `options`, returns for one request of these arrays or lists."""
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    arrays |= {name: np.array(inputs[name], object) for name, array in arrays.items() if array.dtype.kind in "UT"}
    specs = {name: {"dtype": FROM_NUMPY[array.dtype], "shape": [-1] * array.ndim} for name, array in arrays.items()}
    with LocalPipeline(pipeline=[{"op": "reader", "inputs": specs}, {"op": op, **options}]) as model:
        return model.predict(arrays, parameters=parameters)


def _with_op_named(step: Any, ops: dict[str, type[Op]]) -> Any:
    """A class goes into `ops`, under a name that no other op has. The configuration's parser judges all else."""
    kind = step.get("op") if isinstance(step, dict) else None
    if not (isinstance(kind, type) and issubclass(kind, Op)):
        return step
    ops[name := f"class{len(ops)}:{kind.__name__}"] = kind
    return step | {"op": name}
